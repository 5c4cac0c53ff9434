"""What a task consists of. Its file imports torch only inside functions, as recipes load every task."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model
    from pfm_core.objectives.objective import Objective


@dataclass(frozen=True)
class Examples:
    """A task file's examples, column by column."""

    file: str
    lines: list[int | str]
    columns: dict[str, list[str]]

    def __len__(self) -> int:
        return len(self.lines)


@dataclass(frozen=True)
class Task:
    name: str
    roles: tuple[str, ...]  # the columns of an example
    metrics: tuple[str, ...]
    outputs: Collection[str]  # of the models that it scores
    score: "Callable[[Model, Examples, Progress], dict[str, Any]]"  # gives at least `metrics`
    advice: str = ""  # for any other model
    objective: "Callable[[Model, Examples, int], Objective[Any]] | None" = None  # if it can be finetuned
    adapt: Callable[[Architecture, Examples], Architecture] = lambda own, train: own  # to be finetuned
    check: Callable[[Examples, Examples], None] = lambda examples, train: None  # against the training set
    parse: Callable[[str], list[str] | None] | None = None  # a line of its usual files, or None to skip it

    def refuse(self, architecture: Architecture) -> None:
        """Raises a `Mistake` unless such a model can be scored."""
        if architecture.output not in self.outputs:
            raise Mistake(f"This {architecture.family} is {architecture.description}. {self.advice}")
        if architecture.network == "ngram" and self.name != "perplexity":
            raise Mistake("An n-gram model has no vectors, and so only a perplexity.")
