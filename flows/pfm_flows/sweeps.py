"""Run variants of a recipe, and score their models on the same held-out text."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import yaml

from pfm_core import storage
from pfm_core.errors import Failure, Mistake, Outage
from pfm_core.pieces import parquet, read_table
from pfm_flows import comparison, flow
from pfm_flows.comparison import Trial, Variant
from pfm_flows.engines import server
from pfm_flows.monitoring import tables
from pfm_flows.pipeline import artifacts, open_pipeline
from pfm_flows.recipe_file import Overrides, assignments, load_recipe
from pfm_flows.runner import Request, Run
from pfm_flows.session import Session, session_for
from pfm_flows.stages.job import Job
from pfm_flows.stages.pretrain import Adopt, Pretrain

MAX_VARIANTS = 1000
_FIXED = {"promote": None, "on_new_data": "retrain"}  # a variant is trained from the start, and never promoted

Axes = Mapping[str, Sequence[Any]] | Sequence[str]  # {"a.b": [1, 2]}, or "a.b=1,2" as on the command line


def sweep(recipe: str, axes: Axes, overrides: Overrides, predict: Overrides) -> dict[str, Any]:
    variants, shared = _variants(axes), assignments(overrides) | _FIXED
    runs = [Run(Request(recipe, shared | variant)) for variant in variants]  # which finds the mistakes of all
    if not all(run.recipe.sources for run in runs):
        raise Mistake("A sweep compares pretrainings, so the recipe needs `sources`.")
    models = [Adopt(run.pipeline.stages["pretrain"].occasion).outcome() for run in runs]
    if len({own.output == "next" for own in models}) > 1:
        raise Mistake("A sweep cannot compare causal models with others, which see the text on both sides of a token.")
    for own in models:
        if own.output not in ("next", "masked", "permuted") or not own.is_neural:
            raise Mistake(
                f"A sweep compares neural language models by their held-out text, which {own.family} cannot score."
            )

    def flops_to_predict(variant: Variant) -> float:
        pipeline = open_pipeline(load_recipe(recipe, shared | variant | assignments(predict)))
        return Pretrain(pipeline.stages["pretrain"].occasion).course(artifacts(pipeline.plan())).flops

    flops_to_predict(variants[-1])
    with session_for(runs[0].recipe) as session, server.connection():
        folder = f"{runs[0].workspace.root}/sweeps/{session.terminal.log.stem}"
        texts = _common_text([_prepare(run, variant, session) for run, variant in zip(runs, variants, strict=True)])
        storage.write(url := f"{folder}/held_out.parquet", parquet(texts))
        trials = [_try(run, variant, session, url) for run, variant in zip(runs, variants, strict=True)]
        storage.remove(url)

    failed = {comparison.label(trial.variant): trial.error for trial in trials if trial.error}
    if not (trials := [trial for trial in trials if not trial.error]):
        raise Failure(f"No variant could be trained. The first failed so: {next(iter(failed.values()))}")
    sizes = pc.binary_length(texts["text"]).to_pylist()
    rows = comparison.table(trials, sizes)
    laws = list(comparison.scaling_laws(trials, sizes, flops_to_predict if predict else None))
    answer = {"variants": rows, "failed": failed, "scaling_laws": laws, "documents": len(sizes), "bytes": sum(sizes)}
    storage.write(f"{folder}/plot.png", comparison.plot(rows, laws))
    storage.write_json(f"{folder}/results.json", answer)
    return answer | {"plot": f"{folder}/plot.png"}


def _variants(axes: Axes) -> list[Variant]:
    """Every combination of the axes' values."""
    values = dict(axes if isinstance(axes, Mapping) else map(_axis, axes))
    if not 1 < (count := math.prod(map(len, values.values()))) <= MAX_VARIANTS:
        raise Mistake(f"A sweep has 2 to {MAX_VARIANTS:,} variants, not {count:,}. Give them as in `--vary seed=0,1`.")
    for key, some in values.items():
        if key.partition(".")[0] in ("name", "workspace", "cluster", *_FIXED):
            raise Mistake(f"--vary {key}: all variants of a sweep share that setting.")
        if len(set(map(comparison.shown, some))) < len(some):
            raise Mistake(f"--vary {key}: a value is listed twice.")
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def _axis(text: str) -> tuple[str, list[Any]]:
    key, equals, values = text.partition("=")
    with suppress(yaml.YAMLError):
        if equals and key.strip():
            return key.strip(), yaml.safe_load(f"[{values}]")
    raise Mistake(f"--vary {text}: write a key and its values, as in `--vary pretrain.model.size=1m,5m`.")


def _prepare(run: Run, variant: Variant, session: Session) -> pa.Table:
    """Make the variant's shards, and return its held-out text."""
    data = Run(Request(run.request.recipe, run.request.overrides, until="shard"))
    if not data.steps["shard"].artifact:
        session.terminal.heading(f"Data for {comparison.label(variant)}")
        flow.execute(data, session)
    return read_table(f"{data.steps['shard'].report()['path']}/held_out.parquet")


def _common_text(samples: Sequence[pa.Table]) -> pa.Table:
    """Only what every variant holds out is sure to have no near-duplicate in any variant's training data."""
    common = samples[0]
    for sample in samples[1:]:
        common = common.filter(pc.is_in(common["normal"], sample["normal"].combine_chunks()))
    if len(common) < 2:
        raise Mistake("The variants have too little held-out text in common. Give them a source that all of them keep.")
    return common


def _try(run: Run, variant: Variant, session: Session, texts: str) -> Trial:
    session.terminal.heading(comparison.label(variant))
    try:
        flow.execute(run, session)
    except Outage:
        raise
    except Failure as error:  # such as a learning rate that diverges
        session.terminal.warn(str(error))
        return Trial(variant, error=str(error).splitlines()[0])
    model = artifacts(run.steps)["pretrain"]
    session.terminal.begin("scoring")
    job = Job(texts.rpartition("/")[0], {}, {}, run.workspace.store, session.cluster, session.terminal, forced=False)
    nats, _ = job.score("pfm_core.inference.held_out:held_out_nats", model.path, texts)
    scores = {name: value for name, value in tables.scores_of(run.steps) if not name.startswith("pretrain.")}
    return Trial(variant, None, model.path, model.stats, scores, nats)
