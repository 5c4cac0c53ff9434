"""Finetuning, as each rank runs it."""

from typing import Any

from pfm_core.models.folder import open_model
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import read_examples
from pfm_core.training.defaults import scaled_to
from pfm_core.training.loop import Trainer
from pfm_core.training.pulse import Pulse
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Finetune


def finetune(
    *, start: str, placement: Finetune, seed: int, schedule: Schedule, folder: str, pulse: Pulse
) -> tuple[dict[str, str], dict[str, Any]]:
    examples = read_examples(placement.train, placement)
    task = TASKS[placement.task]
    assert task.objective, "the settings admit only tasks that have one"
    with open_model(start, lambda own: task.adapt(own, examples), seed) as blueprint:
        objective = task.objective(blueprint.model, examples, seed)
        schedule = scaled_to(schedule, blueprint)
        files, stats = Trainer(objective, blueprint.weights, schedule, placement, folder, pulse).train()
    return files, {"examples": len(examples), **stats}
