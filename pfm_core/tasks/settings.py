"""Settings that name a task and its file."""

from typing import Self

from pydantic import NonNegativeInt, model_validator

from pfm_core.errors import suggest
from pfm_core.settings import Location, Settings
from pfm_core.tasks import TASKS

Column = NonNegativeInt | str | list[NonNegativeInt | str]


class TaskFile(Settings):
    task: str
    """`classify`, or for an evaluation any of the [tasks](training.md#task-files)."""
    columns: dict[str, Column] = {}
    """Where the file has each of the task's columns, such as `text` and `label`. A name, a
    position from 0, a dotted path, a template such as `"{title}: {body}"`, or a list to join by lines."""
    header: bool | None = None
    """Whether a CSV or TSV file has a header; by default, if a column is given by name."""

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.task not in TASKS:
            raise ValueError(f"there is no task '{self.task}'. {suggest(self.task, TASKS)}")
        for role in self.columns:
            if role not in (roles := TASKS[self.task].roles):
                raise ValueError(f"{self.task} has no column '{role}'. {suggest(role, roles)}")
        return self


class Evaluate(TaskFile):
    data: Location
    """The examples: CSV, TSV, JSON, Parquet or plain text."""
    of: str | None = None
    """`pretrain` or a finetune's name; by default the finetune with this name and task, or else `pretrain`."""
