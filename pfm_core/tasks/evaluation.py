"""Score a model on a task file."""

from typing import Any

import torch

from pfm_core.inference.scoring import Progress, quietly, surprise
from pfm_core.models.folder import load_model
from pfm_core.models.transformer import Transformer
from pfm_core.pieces import read_table
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import Evaluate


def evaluate(model: str, settings: Evaluate, progress: Progress = quietly) -> dict[str, Any]:
    """`examples`, `metrics`, and whatever else the task reports. Uses a GPU if there is one."""
    examples = read_examples(settings.data, settings)
    return {"examples": len(examples), **TASKS[settings.task].score(_on_device(model), examples, progress)}


def held_out_nats(model: str, table: str, progress: Progress = quietly) -> tuple[list[float], list[int]]:
    """The negative log-likelihood and the bytes of each text in a Parquet file."""
    texts = read_table(table, ["text"])["text"].to_pylist()
    return surprise(_on_device(model), texts, progress)[0].tolist(), [len(text.encode()) for text in texts]


def _on_device(model: str) -> Transformer:
    return load_model(model).to("cuda" if torch.cuda.is_available() else "cpu")
