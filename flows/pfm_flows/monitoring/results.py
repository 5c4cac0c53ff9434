"""What finished stages and runs leave in the Prefect UI. No document is quoted, as a purge would not reach it."""

import base64
import re
from contextlib import suppress

import httpx
from prefect import artifacts

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_flows.monitoring import plots, tables
from pfm_flows.pipeline import Step
from pfm_flows.runner import Run


def artifact_key(*words: str) -> str:
    """The UI keeps a history for each key."""
    return re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower()).strip("-")


def publish_stage(recipe: str, step: Step) -> None:
    assert step.artifact, "it has run"
    stats, name = step.artifact.stats, step.stage.name
    with suppress(httpx.HTTPError, Failure):  # the report has all this too
        if "loss" in stats:
            picture = base64.b64encode(storage.read(f"{step.artifact.path}/{plots.LOSS}")).decode()
            key, description = artifact_key(recipe, name, "loss"), f"The loss fell to {stats['loss']:.3f}"
            artifacts.create_image_artifact(f"data:image/png;base64,{picture}", key, description)
        if stats.get("sample"):
            key = artifact_key(recipe, name, "sample")
            artifacts.create_markdown_artifact(tables.fenced(stats["sample"]), key, "What the model writes")


def publish_run(run: Run) -> None:
    parts = {
        "stages": ("Why each stage ran", tables.stages(run.steps)),
        "funnel": ("The documents of each source, stage by stage", tables.funnel(run.steps)),
        "scores": ("The scores, against production's", tables.scores(run.steps)),
    }
    with suppress(httpx.HTTPError):
        for name, (description, rows) in parts.items():
            if rows:
                artifacts.create_markdown_artifact(
                    tables.markdown(rows), artifact_key(run.recipe.name, name), description
                )
