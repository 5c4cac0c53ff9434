"""What the Prefect UI and the report show of a training run, whether it is finished or not."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pfm_core import storage
from pfm_core.tasks import ONLINE
from pfm_core.training.history import logged_steps
from pfm_flows.monitoring import plots, tables
from pfm_flows.pipeline import Step
from pfm_flows.stages.finetune import Finetune
from pfm_flows.summary import printable

_ROUNDS = 6  # whose replies are shown


@dataclass(frozen=True)
class Course:
    picture: str  # a data URL
    replies: tables.Rows


def course_of(step: Step) -> Course | None:
    """Of a model that is finished; or else of reinforcement learning, as far as it has got."""
    if not step.artifact:
        return rounds_so_far(step) if step.state == "failed" else None
    if "loss" not in step.artifact.stats:
        return None
    records = logged_steps(step.artifact.path) if "kl" in step.artifact.stats else []
    return _course(storage.read(f"{step.artifact.path}/{plots.CURVES}"), records)


def rounds_so_far(step: Step) -> Course | None:
    is_online = isinstance(step.stage, Finetune) and step.stage.own.task in ONLINE
    records = logged_steps(step.attempt) if is_online and step.attempt else []
    return _course(plots.curves(records), records) if records else None


def _course(picture: bytes, records: Sequence[Mapping[str, Any]]) -> Course:
    rounds = [each for each in records if "samples" in each]
    places = sorted({(len(rounds) - 1) * n // (_ROUNDS - 1) for n in range(_ROUNDS)} if rounds else ())
    replies = [
        {"Step": f"{each['step']:,}", "Prompt": printable(sample["prompt"]), "Reply": printable(sample["reply"])}
        | {"Reward": f"{sample['reward']:.3g}"}
        for each in map(rounds.__getitem__, places)
        for sample in each["samples"]
    ]
    return Course(f"data:image/png;base64,{base64.b64encode(picture).decode()}", replies)
