"""Finetuning, as each rank runs it."""

from typing import Any

from pfm_core.models.folder import load_model
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import read_examples
from pfm_core.training.loop import OnStep, train
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Finetune


def finetune(
    *, start: str, settings: Finetune, seed: int, schedule: Schedule, folder: str, on_step: OnStep
) -> tuple[dict[str, str], dict[str, Any]]:
    examples = read_examples(settings.train, settings)
    objective = TASKS[settings.task].objective
    assert objective, "the settings admit only tasks that have one"
    files, stats = train(objective(load_model(start), examples, seed), schedule, settings, folder, on_step)
    return files, {"examples": len(examples), **stats}
