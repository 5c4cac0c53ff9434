"""Settings that name a task and its file."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, ValidationInfo, model_validator

from pfm_core.errors import suggest
from pfm_core.models.settings import one_of
from pfm_core.settings import Count, Function, Listed, Location, Settings, locate, model_name
from pfm_core.tasks import TASKS
from pfm_core.tasks.columns import Column
from pfm_core.tasks.layouts import LAYOUTS

_OPTIONS = {option for kind in TASKS.values() for option in kind.options}
_FUNCTION = re.compile(r"(.+\.py):(\w+)")


def _pattern(given: str) -> str:
    try:
        re.compile(given)
    except re.error as error:
        raise ValueError(f"'{given}' is no regular expression: {error}") from None
    return given


def _reward(given: str, info: ValidationInfo) -> str:
    """A bare name is never a folder's, so that exporting a finetune under its name changes no recipe."""
    if found := _FUNCTION.fullmatch(given):
        return f"{locate(found[1], info)}:{found[2]}"
    if given.endswith(".py"):
        raise ValueError(f"name the function too, as in {given}:reward")
    return model_name(given, info) if "/" in given else given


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
    max_length: Count | None = None
    """The most tokens of a conversation that are read; by default the model's context."""
    max_tokens: Count | None = None
    """The most tokens to write: by default 256, but at most half of a decoder's context."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Listed] = []
    """Texts at which writing ends. With `shots`, by default an empty line."""
    extract: Annotated[str, AfterValidator(_pattern)] | None = None
    """A regular expression, whose last match or its group is the answer."""
    reward: Annotated[str, Field(min_length=1), AfterValidator(_reward)] | None = None
    """What [judges replies](chat.md#rewards): a finetune's name, a model's folder or hub name, or `file.py:name` of a
    function. By default, whether they give the `answer`."""
    beta: Annotated[float, Field(ge=0)] | None = None
    """The weight of the KL to the first model: by default 0.1 for `dpo`, 0.05 for `ppo` and 0.04 for `grpo`."""

    @property
    def beta_in_force(self) -> float:
        return {"ppo": 0.05, "grpo": 0.04}.get(self.task, 0.1) if self.beta is None else self.beta

    @property
    def reward_function(self) -> tuple[str, str] | None:
        """Its file and its name."""
        found = _FUNCTION.fullmatch(self.reward or "")
        return (found[1], found[2]) if found else None

    def without_labels(self) -> Self:
        """For another file in the same layout."""
        return self.model_copy(update={"labels": None})

    def deciding(self, **selection: Any) -> dict[str, Any]:
        """For a cache key: the settings that are not at their default, but none that says where a file lies."""
        own = self.model_dump(exclude_defaults=True, **selection)
        own.pop("labels", None)
        if "/" in own.get("reward", ""):
            own["reward"] = (self.reward_function or ("", "a model from outside"))[1]
        return own | ({"map": self.map.rpartition(":")[2]} if self.map else {})

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if not (kind := TASKS.get(self.task)):
            raise ValueError(f"there is no task '{self.task}'. {suggest(self.task, TASKS)}")
        for role in self.columns.keys() - kind.roles.keys() - ({"messages"} if kind.usual else set()):
            raise ValueError(f"{self.task} has no column '{role}'. {suggest(role, kind.roles)}")
        if self.columns.keys() >= {"messages", "prompt"}:
            raise ValueError("the columns `messages` and `prompt` are the same. Give one")
        if self.task == "dpo" and self.beta == 0:
            raise ValueError("with a `beta` of 0, dpo would learn nothing")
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
    samples: PositiveInt | None = None
    """Replies to each prompt, of which the commonest answer counts."""
    temperature: Annotated[float, Field(ge=0)] | None = None
    """By default 0 for one sample, and 0.7 for more."""
    beams: PositiveInt | None = Field(None, le=64)
    """For an encoder-decoder's beam search; by default it takes the likeliest token each time."""
    chat: bool | None = None
    """Whether to ask in the model's chat template; by default, if pfm has finetuned it to chat."""
    stride: Count | None = None
    """Tokens by which the window slides over a long text; by default half the context."""
    seed: NonNegativeInt = 0
    """Seeds the choice of shots, and the samples."""

    @model_validator(mode="after")
    def _check_shots(self) -> Self:
        if self.shots_from and not self.shots:
            raise ValueError("`shots_from` needs `shots`, the number of examples to show")
        if self.samples and self.task != "generate":
            raise ValueError(f"{self.task} is scored on one reply to each prompt. Leave out `samples`")
        return self


class Evaluate(Asking):
    data: Location
    """The examples."""
    limit: Count | None = None
    """Scores only so many examples from the start of the file."""
    of: str | None = None
    """`pretrain` or a finetune's name; by default the finetune with this name and task, or else `pretrain`."""
    against: str | None = None
    """Another model of the recipe, to compare with by a paired test. `win-rate` needs one."""
    workers: PositiveInt | None = None
    """Processes that share the examples; by default one for each GPU, or else one."""

    @model_validator(mode="after")
    def _check_rival(self) -> Self:
        if self.task == "win-rate" and not self.against:
            raise ValueError("win-rate needs `against`, the model whose replies are to be beaten")
        return self
