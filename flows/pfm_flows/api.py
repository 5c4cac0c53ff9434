"""The commands that take a recipe, as functions. Each imports only what it needs."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pfm_core.errors import Mistake, Rejection, suggest

if TYPE_CHECKING:
    from pfm_flows.pipeline import Pipeline

Path = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]  # {"a.b": value}, or "a.b=value" as on the command line
Answer = dict[str, Any]


def _pipeline(recipe: Path, overrides: Overrides, until: str | None = None, only: str | None = None) -> "Pipeline":
    from pfm_flows.pipeline import open_pipeline
    from pfm_flows.recipe_file import load_recipe

    return open_pipeline(load_recipe(recipe, overrides), until, only)


def run(recipe: Path, *, until: str | None = None, only: str | None = None, overrides: Overrides = ()) -> Answer:
    """Run what is out of date, as a Prefect flow. Raises `pfm_core.errors.Failure` if a stage fails."""
    from pfm_flows.flow import execute
    from pfm_flows.runner import Request, Run

    execute(current := Run(Request(os.fspath(recipe), overrides, until, only)))
    return current.result()


def plan(recipe: Path, *, until: str | None = None, only: str | None = None, overrides: Overrides = ()) -> Answer:
    """What is cached, what would run and why, and the settings that were chosen."""
    from pfm_flows.pipeline import artifacts

    steps = _pipeline(recipe, overrides, until, only).checked_plan()
    done = artifacts(steps)
    return {"stages": {name: step.report() | {"settings": step.stage.forecast(done)} for name, step in steps.items()}}


def status(recipe: Path, *, overrides: Overrides = ()) -> Answer:
    """The state, figures and path of each stage, and what is in production."""
    pipeline = _pipeline(recipe, overrides)
    stages = {name: step.report(past_failure=True) for name, step in pipeline.plan().items()}
    return {"stages": stages, "production": pipeline.production.report()}


def export(
    recipe: Path,
    stage: str,
    destination: Path,
    *,
    format: str | None = None,
    quantize: str | None = None,
    overrides: Overrides = (),
) -> None:
    """Write the documents that a data stage kept, or a model's or tokenizer's Hugging Face folder.

    The `format` `peft` is a LoRA finetune's adapter alone. `gguf` is a file for llama.cpp, in `f16` or `q8_0`.
    """
    from pfm_flows.exports import exporter
    from pfm_flows.production import Production
    from pfm_flows.recipe_file import load_recipe
    from pfm_flows.stages.stage import export_folder

    special = exporter(destination := os.fspath(destination), format, quantize)
    alias, _, finetune = stage.partition(".")
    if alias == "production":
        (special or export_folder)(Production.of_recipe(load_recipe(recipe, overrides)).model(finetune), destination)
        return
    steps = _pipeline(recipe, overrides).plan()
    if stage not in steps:
        raise Mistake(f"There is no stage '{stage}'. {suggest(stage, [*steps, 'production'])}")
    if not (artifact := steps[stage].artifact):
        raise Mistake(f"{stage} is not up to date: {steps[stage].reason}. Run `pfm run --until {stage}` first.")
    (special or steps[stage].stage.export)(artifact, destination)


def why(recipe: Path, document: str, *, overrides: Overrides = ()) -> Answer:
    """The signals, verdict and survivor of each document with that id, and the steps and models that it reached."""
    from pfm_core.corpus.fates import find_fates
    from pfm_flows import lineage

    pipeline = _pipeline(recipe, overrides)
    workspace, done = pipeline.workspace, pipeline.curation()
    if not done:
        raise Mistake("ingest has not run yet. Run `pfm run --until dedup` first.")
    stages = {name: artifact.pieces() for name, artifact in done.items()}
    filters = done["filter"].identity["settings"] if "filter" in done else {}
    thresholds = {source: settings["thresholds"] for source, settings in filters.items()}
    if not (fates := find_fates(workspace.store, stages, thresholds, document)):
        example = workspace.store.column(stages["ingest"][0].documents, "id")[0]
        raise Mistake(f"No document has the id '{document}'. The first one's is '{example}'.")
    rows = lineage.rows_named(workspace, document)
    for fate in fates:
        fate["models"] = lineage.models_that_saw(workspace, rows.get(fate.pop("normal"), {}))
    return {"documents": fates}


def trace(recipe: Path, step: int, *, production: bool = False, overrides: Overrides = ()) -> Answer:
    """The documents in a step of the recipe's pretraining, finished or not, or of the one in `production`."""
    from pfm_flows import lineage

    pipeline = _pipeline(recipe, overrides)
    folder = pipeline.production.model("").path if production else pipeline.plan()["pretrain"].report()["path"]
    if not folder and (last := pipeline.workspace.last_used(pipeline.recipe.name, "pretrain")):
        folder = last.path  # new files have arrived since
    return lineage.trace(pipeline.workspace, folder, step)


def preview(
    recipe: Path, stage: str | None = None, *, step: int = 1, examples: int = 3, overrides: Overrides = ()
) -> Answer:
    """Some examples of a `step` of the pretraining and of each task, or of one `stage`, with what is scored.

    It first makes the shards, or for tasks alone the tokenizer, if need be.
    """
    from pfm_flows.examples import examples_of
    from pfm_flows.pipeline import artifacts
    from pfm_flows.stages.pretrain import Pretrain
    from pfm_flows.task_examples import task_examples

    pipeline = _pipeline(recipe, overrides)
    chosen, first = pipeline.named(stage) if stage else list(pipeline.stages), pipeline.stages["pretrain"]
    tasks = [name for name in chosen if name.startswith(("finetune.", "evaluate."))]
    if not isinstance(first, Pretrain):
        if not tasks:
            raise Mistake(
                "There is nothing to preview: without `sources`, only finetunes and evaluations have examples."
            )
        return {"tasks": task_examples(first, {}, tasks, examples)}
    if not tasks and "pretrain" not in chosen:
        raise Mistake(f"{stage} has no examples. Choose pretrain, a finetune or an evaluation.")
    first.check_tokenizer(first.course({}))
    if (needed := "shard" if "pretrain" in chosen else "tokenizer") not in (done := artifacts(pipeline.plan())):
        run(recipe, until=needed, overrides=overrides)
        done = artifacts(_pipeline(recipe, overrides).plan())
    answer = examples_of(first, done, step, examples) if "pretrain" in chosen else {}
    return answer | {"tasks": task_examples(first, done, tasks, examples)}


def promote(
    recipe: Path, *, rollback: bool = False, to: int | None = None, force: bool = False, overrides: Overrides = ()
) -> Answer:
    """Point the `production` alias at the recipe's models, back at those before, or `to` a version."""
    from pfm_flows.pipeline import artifacts
    from pfm_flows.production import Production, is_model
    from pfm_flows.recipe_file import load_recipe

    if rollback and to is not None:
        raise Mistake("Give --rollback or --to, not both.")
    steps = {} if rollback or to is not None else _pipeline(recipe, overrides).plan()
    for name, step in steps.items():
        if not step.artifact and (is_model(name) or (name == "promote" and not force)):
            raise Mistake(f"{name} is not up to date: {step.reason}. Run `pfm run` first.")
        if step.artifact and name == "promote" and not force and (faults := step.artifact.stats["faults"]):
            raise Rejection(f"The model was rejected: {'; '.join(faults)}. --force promotes it all the same.")

    with Production.of_recipe(load_recipe(recipe, overrides)).changing() as production:
        if rollback:
            production.roll_back()
        elif to is not None:
            production.go_to(to)
        else:
            production.promote(artifacts(steps), by="hand")
    return releases(recipe, overrides=overrides)


def releases(recipe: Path, *, overrides: Overrides = ()) -> Answer:
    """What is in production, and all that has been."""
    from pfm_flows.production import Production
    from pfm_flows.recipe_file import load_recipe

    production = Production.of_recipe(load_recipe(recipe, overrides))
    return {"production": production.report(), "releases": list(map(production.describe, production.releases))}


def sweep(
    recipe: Path,
    vary: Mapping[str, Sequence[Any]] | Sequence[str],
    *,
    predict: Overrides = (),
    overrides: Overrides = (),
) -> Answer:
    """Run each combination of the values in `vary`, and compare the models."""
    from pfm_flows import sweeps

    return sweeps.sweep(os.fspath(recipe), vary, overrides, predict)


def purge(recipe: Path, *, dry_run: bool = False, overrides: Overrides = ()) -> Answer:
    """Erase the documents in `exclude` from the workspace, and name the models that saw them."""
    from pfm_flows.recipe_file import load_recipe
    from pfm_flows.upkeep import purging

    return purging.purge(load_recipe(recipe, overrides), dry_run)


def gc(recipe: Path, *, remove: bool = False, overrides: Overrides = ()) -> Answer:
    """What can be freed in the workspace. With `remove`, free it."""
    from pfm_flows.recipe_file import load_recipe
    from pfm_flows.upkeep import garbage

    return garbage.collect(load_recipe(recipe, overrides), remove)


def doctor(recipe: Path | None = None, *, overrides: Overrides = ()) -> Answer:
    """Check this machine, and the recipe's storage and cluster."""
    from pfm_flows.recipe_file import load_recipe
    from pfm_flows.upkeep.doctor import examine

    return {"checks": examine(load_recipe(recipe, overrides) if recipe else None)}
