"""Pretraining, as each rank runs it."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from pfm_core.bits import bits_per_byte
from pfm_core.inference.generation import generate
from pfm_core.inference.scoring import batch_tokens, spelling, surprise
from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.folder import open_model
from pfm_core.models.model import Model
from pfm_core.models.origin import read_tokenizer
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.objectives.series import Series, Texts
from pfm_core.objectives.settings import Objective
from pfm_core.pieces import Store, read_table
from pfm_core.shards.mixture import Mixture, Phases
from pfm_core.training import ranks
from pfm_core.training.defaults import scaled_to
from pfm_core.training.loop import Trainer
from pfm_core.training.pulse import Pulse
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement


def pretrain(
    *,
    start: str,
    architecture: Architecture | None,
    objective: Objective,
    store: Store,
    row_groups: str,
    held_out: str,
    phases: Phases,
    context: int,
    seed: int,
    schedule: Schedule,
    placement: Placement,
    folder: str,
    pulse: Pulse,
    parent: str | None = None,
    foreign: bool = False,
) -> tuple[dict[str, str], dict[str, Any]]:
    """Train the model in `start`, or a new one of `architecture` with the tokenizer in `start`.

    A `foreign` model was not made with this schedule's rates. `row_groups` and `held_out` are Parquet files.
    """
    new = architecture and Blueprint.new(architecture, read_tokenizer(start), seed)
    with nullcontext(new) if new else open_model(start, objective.adapt, seed) as blueprint:
        model, schedule = blueprint.model, scaled_to(schedule, blueprint) if foreign else schedule
        series = Series(Mixture(store, row_groups, phases, context, seed), model.tokenizer, objective, seed)
        loss = Pretraining.of(model, series)
        trainer = Trainer(loss, blueprint.weights, schedule, placement, folder, pulse, parent)
        files, stats = trainer.train()

    in_step = trainer.arrangement.zero == 3  # where the model runs only if all ranks run it alike
    texts = read_table(held_out)["text"].to_pylist()
    with torch.compiler.set_stance("force_eager"):
        if model.architecture.output != "next":
            return files, stats | {"held_out": held_out_losses(loss.eval(), texts)}
        stats["bits_per_byte"] = _score(model.eval(), texts, in_step)
        if dist.get_rank() == 0 and not in_step:
            stats["sample"] = generate(model, "", max_tokens=64, temperature=0.7, seed=seed)
    return files, stats


def _score(model: Model, texts: list[str], in_step: bool) -> float | None:
    ours = texts if in_step else texts[dist.get_rank() :: dist.get_world_size()]
    nats = float((surprise(model, ours)[0] + spelling(model, ours)).sum())
    nats = nats if in_step else sum(ranks.from_each(nats))
    return bits_per_byte(nats, len("".join(texts).encode())) if any(texts) else None


@torch.no_grad()
def held_out_losses(objective: Pretraining, texts: list[str]) -> dict[str, float]:
    """The mean of each term, under the same noise for any seed."""
    sequences = Texts(texts, objective.series.tokenizer, objective.series.sequences.context)
    series, size = (
        replace(objective.series, sequences=sequences, seed=0),
        max(1, batch_tokens(objective.model) // sequences.context),
    )
    sums, counts = Counter[str](), Counter[str]()
    for start in range(0, sequences.count, size):
        rows = series.rows(range(start, min(start + size, sequences.count)))
        sums.update({term: float(total) for term, total in objective(rows).items()})
        counts.update(objective.counts(rows))
    return {term: sums[term] / count for term, count in counts.items() if count}
