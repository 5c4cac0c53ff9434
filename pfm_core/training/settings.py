"""Settings of the training stages."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from pfm_core.models.settings import Shape
from pfm_core.settings import Count, Location, ModelName, Settings
from pfm_core.tasks import TASKS
from pfm_core.tasks.settings import TaskFile


def _steps_or_time(given: Any) -> int | timedelta:
    if isinstance(given, timedelta):
        return given
    match = re.fullmatch(r"(\d+)|(\d+\.?\d*) *(s|m|min|h)", str(given).strip())
    if not match or not float(match[1] or match[2]):
        raise ValueError(f"'{given}' is neither a number of steps nor a time such as 30s, 10m or 2h")
    if match[1]:
        return int(match[1])
    return timedelta(seconds=float(match[2]) * {"s": 1, "m": 60, "h": 3600}[match[3][0]])


class Placement(Settings):
    """How training runs, which doesn't change what it computes, and so is in no cache key."""

    workers: PositiveInt | None = None
    """Training processes: by default, pretraining gets one per GPU and finetuning gets one."""
    zero: Literal[0, 1, 2, 3] | None = None
    """The ZeRO stage: by default 0 for one worker and 1 for more. bf16 needs at least 1, and gets it."""
    micro_batch: PositiveInt | None = None
    """Sequences or examples that a worker runs at once."""
    precision: Literal["fp32", "bf16"] | None = None
    """By default bf16 on GPUs that have it, and otherwise fp32."""
    checkpoint_every: Annotated[int | timedelta, BeforeValidator(_steps_or_time)] = timedelta(minutes=5)
    """Steps, or a time such as `10m`."""
    log_every: PositiveInt = 1
    """Steps between lines of `metrics.jsonl`."""


class Training(Placement):
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """AdamW's peak rate; by default it follows from the model's width."""
    weight_decay: float = Field(0.1, ge=0)
    """On matrices only."""


class Pretrain(Training):
    origin: ModelName | None = Field(None, alias="from")
    """A folder or hub name to start from, with its tokenizer. Without `sources`, it is used as it is."""
    model: Shape = Shape()
    """The shape of a new model. With `from`, only `context` applies."""
    tokens: Count | None = None
    """Input tokens to train on: by default 20 per parameter, but at most four passes over any source."""
    batch_tokens: Count | None = None
    """Tokens in a step, rounded down to whole sequences; by default it grows with `tokens`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.origin and (fixed := sorted(self.model.model_fields_set - {"context"})):
            raise ValueError(f"`from` fixes the model's shape; leave out model.{fixed[0]}")
        if self.batch_tokens and self.batch_tokens < (self.model.context or 0):
            raise ValueError(f"batch_tokens ({self.batch_tokens}) is less than the context ({self.model.context})")
        return self


class Finetune(Training, TaskFile):
    train: Location
    """The training examples: CSV, TSV, JSON or Parquet."""
    origin: str = Field("pretrain", alias="from")
    """`pretrain`, or another finetune's name."""
    epochs: float = Field(2, gt=0)
    """Passes over the examples."""
    batch_size: Count = 32
    """Examples in a step."""

    @model_validator(mode="after")
    def _check_trainable(self) -> Self:
        if self.task in TASKS and not TASKS[self.task].objective:
            raise ValueError(f"{self.task} is a task to evaluate on, not one to finetune for")
        return self
