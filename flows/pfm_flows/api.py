"""The commands that take a recipe, as functions. Each imports only what it needs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

Path = str | os.PathLike[str]
Overrides = Mapping[str, Any] | Sequence[str]  # {"a.b": value}, or "a.b=value" as on the command line


def run(
    recipe: Path, *, until: str | None = None, only: str | None = None, overrides: Overrides = ()
) -> dict[str, Any]:
    """Run what is out of date, as a Prefect flow. Raises `pfm_core.errors.Failure` if a stage fails."""
    from pfm_flows.flow import Run
    from pfm_flows.recipe_file import load_recipe

    current = Run(load_recipe(recipe, overrides), until, only)
    current.execute()
    return current.result()


def plan(
    recipe: Path, *, until: str | None = None, only: str | None = None, overrides: Overrides = ()
) -> dict[str, Any]:
    """What is cached, what would run and why, and the settings that were chosen."""
    from pfm_flows.pipeline import artifacts, open_pipeline
    from pfm_flows.recipe_file import load_recipe

    steps = open_pipeline(load_recipe(recipe, overrides), until, only).checked_plan()
    done = artifacts(steps)
    stages = {name: step.report() | {"settings": step.stage.forecast(done)} for name, step in steps.items()}
    return {"stages": stages}


def status(recipe: Path, *, overrides: Overrides = ()) -> dict[str, Any]:
    """The state, figures and path of each stage."""
    from pfm_flows.pipeline import open_pipeline
    from pfm_flows.recipe_file import load_recipe

    steps = open_pipeline(load_recipe(recipe, overrides)).plan()
    return {"stages": {name: step.report(past_failure=True) for name, step in steps.items()}}


def export(recipe: Path, stage: str, destination: Path, *, overrides: Overrides = ()) -> None:
    """Write the documents that a data stage kept, or a model's or tokenizer's Hugging Face folder."""
    from pfm_core.errors import Mistake, suggest
    from pfm_flows.pipeline import open_pipeline
    from pfm_flows.recipe_file import load_recipe

    steps = open_pipeline(load_recipe(recipe, overrides)).plan()
    if stage not in steps:
        raise Mistake(f"There is no stage '{stage}'. {suggest(stage, steps)}")
    if not (artifact := steps[stage].artifact):
        raise Mistake(f"{stage} is not up to date: {steps[stage].reason}. Run `pfm run --until {stage}` first.")
    steps[stage].stage.export(artifact, os.fspath(destination))


def why(recipe: Path, document: str, *, overrides: Overrides = ()) -> dict[str, Any]:
    """The signals, verdict and survivor of each document with that id."""
    from pfm_core.corpus.fates import find_fates
    from pfm_core.errors import Mistake
    from pfm_flows.pipeline import artifacts, open_pipeline
    from pfm_flows.recipe_file import load_recipe

    pipeline = open_pipeline(loaded := load_recipe(recipe, overrides))
    done = artifacts(pipeline.plan())
    if "ingest" not in done:
        raise Mistake("ingest is not up to date. Run `pfm run --until dedup` first.")
    stages = {name: done[name].pieces() for name in ("ingest", "filter", "dedup") if name in done}
    thresholds = {source: loaded.filter_of(source).thresholds_in_force for source in loaded.sources}
    if not (fates := find_fates(pipeline.workspace.store, stages, thresholds, document)):
        example = pipeline.workspace.store.column(stages["ingest"][0].documents, "id")[0]
        raise Mistake(f"No document has the id '{document}'. The first one's is '{example}'.")
    return {"documents": fates}
