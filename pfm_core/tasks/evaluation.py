"""Score a model on a task file."""

from typing import Any

import torch

from pfm_core.inference.masks import pseudo_surprise
from pfm_core.inference.scoring import Progress, quietly, spelling, surprise
from pfm_core.models.folder import load_model
from pfm_core.models.model import Model
from pfm_core.models.origin import read_architecture
from pfm_core.pieces import read_table
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import Evaluate

_STRIDE = 7  # a masked model has every so many tokens hidden at once, which is near its usual share


def evaluate(model: str, settings: Evaluate, progress: Progress = quietly) -> dict[str, Any]:
    """`examples`, `metrics`, and whatever else the task reports. Uses a GPU if there is one."""
    task, examples = TASKS[settings.task], read_examples(settings.data, settings)
    task.refuse(read_architecture(model))
    return {"examples": len(examples), **task.score(on_device(model), examples, progress)}


def held_out_nats(model: str, table: str, progress: Progress = quietly) -> tuple[list[float], list[int]]:
    """The negative log-likelihood and the bytes of each text in a Parquet file."""
    texts = read_table(table, ["text"])["text"].to_pylist()
    loaded = on_device(model)
    is_causal = loaded.architecture.output == "next"
    nats = surprise(loaded, texts, progress) if is_causal else pseudo_surprise(loaded, texts, progress, _STRIDE)
    return (nats[0] + spelling(loaded, texts)).tolist(), [len(text.encode()) for text in texts]


def on_device(model: str) -> Model:
    return load_model(model).to("cuda" if torch.cuda.is_available() else "cpu")
