"""What finished stages and runs leave in the Prefect UI. No document is quoted, as a purge would not reach it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx
from prefect import artifacts

from pfm_core.errors import Failure
from pfm_flows.monitoring import tables
from pfm_flows.monitoring.training import Course, course_of
from pfm_flows.pipeline import Step
from pfm_flows.runner import Run


def artifact_key(*words: str) -> str:
    """The UI keeps a history for each key."""
    return re.sub(r"[^a-z0-9]+", "-", "-".join(words).lower()).strip("-")


def publish_stage(recipe: str, step: Step) -> None:
    """One that has run or failed."""
    stats, name = step.report()["stats"], step.stage.name
    with suppress(httpx.HTTPError, Failure):  # the report has all this too
        if course := course_of(step):
            for artifact in course_artifacts(recipe, name, course):
                create = getattr(artifacts, f"create_{artifact['type']}_artifact")
                create(artifact["data"], artifact["key"], artifact["description"])
        if stats.get("sample"):
            key = artifact_key(recipe, name, "sample")
            artifacts.create_markdown_artifact(tables.fenced(stats["sample"]), key, "What the model writes")


def course_artifacts(recipe: str, stage: str, course: Course) -> Iterator[dict[str, Any]]:
    key, about = ("rounds", "Reward, KL and length") if course.replies else ("loss", "The training loss")
    yield {"type": "image", "data": course.picture, "key": artifact_key(recipe, stage, key), "description": about}
    if course.replies:
        shown = {"data": tables.markdown(course.replies), "description": "Replies, as training went on"}
        yield {"type": "markdown", "key": artifact_key(recipe, stage, "replies"), **shown}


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
