"""Settings that name a task and its file."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from pfm_core.errors import suggest
from pfm_core.models.settings import one_of
from pfm_core.settings import Count, Function, Listed, Location, Settings
from pfm_core.tasks import TASKS
from pfm_core.tasks.columns import Column
from pfm_core.tasks.layouts import LAYOUTS

_OPTIONS = {option for kind in TASKS.values() for option in kind.options}


def _pattern(given: str) -> str:
    try:
        re.compile(given)
    except re.error as error:
        raise ValueError(f"'{given}' is no regular expression: {error}") from None
    return given


class TaskFile(Settings):
    task: str
    """One of the [tasks](tasks.md)."""
    columns: dict[str, Column] = {}
    """Where the file has each of the task's columns, such as `text` and `label`. A name, a
    position from 0, a dotted path, a template such as `"{title}: {body}"`, or a list."""
    layout: Annotated[str, one_of(LAYOUTS)] | None = None
    """A [known layout](tasks.md#layouts), such as `squad`. `columns` changes parts of it."""
    map: Function | None = None
    """`file.py:name` of a function from a record to an example, or to a list of them."""
    header: bool | None = None
    """Whether a CSV or TSV file has a header; by default, unless all columns are given by position."""
    labels: Location | None = None
    """A file with the answers to `train` or `data`, one on each line, if they are kept apart."""
    multi_label: bool = False
    """Whether a cell of `label` holds any number of labels, between commas, semicolons or bars."""

    def without_labels(self) -> Self:
        """For another file in the same layout."""
        return self.model_copy(update={"labels": None})

    def deciding(self, **selection: Any) -> dict[str, Any]:
        """For a cache key: the settings that are not at their default, but none that says where a file lies."""
        own = self.model_dump(exclude_defaults=True, **selection)
        own.pop("labels", None)
        return own | ({"map": self.map.rpartition(":")[2]} if self.map else {})

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if not (kind := TASKS.get(self.task)):
            raise ValueError(f"there is no task '{self.task}'. {suggest(self.task, TASKS)}")
        for role in self.columns.keys() - kind.roles.keys():
            raise ValueError(f"{self.task} has no column '{role}'. {suggest(role, kind.roles)}")
        for option in sorted(_OPTIONS - set(kind.options)):
            if getattr(self, option, None):
                takers = ", ".join(name for name, each in TASKS.items() if option in each.options)
                raise ValueError(f"{self.task} has no setting `{option}`, which is for {takers}")
        if self.layout and self.task not in (tasks := LAYOUTS[self.layout].tasks):
            raise ValueError(f"the layout {self.layout} is for the task {tasks[0]}, not {self.task}")
        if self.labels and not kind.answer:
            raise ValueError(f"{self.task} has no answers to take from `labels`")
        return self


class Asking(TaskFile):
    shots: NonNegativeInt = 0
    """Solved examples before each prompt, the same for all."""
    shots_from: Location | None = None
    """A file in the same layout to draw them from; by default `data`, but no example is shown its own answer."""
    max_tokens: Count | None = None
    """The most tokens to write: by default 256, but at most half of a decoder's context."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Listed] = []
    """Texts at which writing ends. With `shots`, by default an empty line."""
    extract: Annotated[str, AfterValidator(_pattern)] | None = None
    """A regular expression, whose last match or its group is the answer."""
    samples: PositiveInt | None = None
    """Replies to each prompt, of which the commonest answer counts."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """By default 0 for one sample, and 0.7 for more."""
    stride: Count | None = None
    """Tokens by which the window slides over a long text; by default half the context."""
    seed: NonNegativeInt = 0
    """Seeds the choice of shots, and the samples."""

    @model_validator(mode="after")
    def _check_shots(self) -> Self:
        if self.shots_from and not self.shots:
            raise ValueError("`shots_from` needs `shots`, the number of examples to show")
        return self


class Evaluate(Asking):
    data: Location
    """The examples."""
    limit: Count | None = None
    """Scores only so many examples from the start of the file."""
    of: str | None = None
    """`pretrain` or a finetune's name; by default the finetune with this name and task, or else `pretrain`."""
    against: str | None = None
    """Another model of the recipe, to compare with by a paired test."""
    workers: PositiveInt | None = None
    """Processes that share the examples; by default one for each GPU, or else one."""
