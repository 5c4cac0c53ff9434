"""Score a model on a task file."""

from typing import Any

import torch

from pfm_core.inference.scoring import Progress, quietly
from pfm_core.models.folder import load_model
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import Evaluate


def evaluate(model: str, settings: Evaluate, progress: Progress = quietly) -> dict[str, Any]:
    """`examples`, `metrics`, and whatever else the task reports. Uses a GPU if there is one."""
    examples = read_examples(settings.data, settings)
    loaded = load_model(model).to("cuda" if torch.cuda.is_available() else "cpu")
    return {"examples": len(examples), **TASKS[settings.task].score(loaded, examples, progress)}
