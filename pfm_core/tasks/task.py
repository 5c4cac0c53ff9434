"""What a task consists of. Its file imports torch only inside functions, as recipes load every task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.transformer import Transformer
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
    score: "Callable[[Transformer, Examples, Progress], dict[str, Any]]"  # gives at least `metrics`
    objective: "Callable[[Transformer, Examples, int], Objective[Any]] | None" = None  # if it can be finetuned
    check: Callable[[Examples, Examples], None] = lambda examples, train: None  # against the training set
