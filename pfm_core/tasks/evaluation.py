"""Score a model on a task file: read the examples, predict them in any number of parts, and measure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.models.origin import read_architecture
from pfm_core.tasks.examples import Examples, read_examples
from pfm_core.tasks.metrics import Metric, paired
from pfm_core.tasks.settings import Asking, Evaluate, TaskFile
from pfm_core.tasks.task import Prediction, Task, column, task_of

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress


def posed_examples(settings: Evaluate) -> Examples:
    examples = task_of(settings).posed(read_examples(settings.data, settings))
    return examples.take(range(len(examples))[: settings.limit])


def check(own: Architecture, examples: Examples, settings: TaskFile) -> None:
    """Raises a `Mistake` if such a model cannot be scored on those examples."""
    (task := task_of(settings)).refuse(own)
    task.answers(own, examples)


def check_judge(own: Architecture) -> None:
    try:
        task_of(Asking(task="reward")).refuse(own)
    except Mistake as error:
        raise Mistake(f"reward: {error}") from None


def predict(model: str, examples: Examples, settings: TaskFile, progress: "Progress | None" = None) -> list[Prediction]:
    """Uses a GPU if there is one."""
    from pfm_core.inference.placement import on_device
    from pfm_core.inference.scoring import quietly

    return task_of(settings).predict(on_device(model), examples, progress or quietly)


@dataclass(frozen=True)
class Result:
    task: Task
    architecture: Architecture
    examples: Examples
    predictions: list[Prediction]

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        return self.task.measure(self.architecture, self.examples, self.predictions)

    def stats(self) -> dict[str, Any]:
        return {
            "examples": len(self.examples),
            "metrics": {name: metric.value for name, metric in self.metrics.items()},
            "intervals": {name: metric.interval() for name, metric in self.metrics.items()},
            "truncated": sum(column(self.predictions, "truncated")),
            **self.task.notes(self.architecture, self.examples, self.predictions),
            "overlap": {},
        }

    def overlap(self, seen: Sequence[bool]) -> dict[str, Any]:
        """Given which examples are in some training data: how many, and the scores of the others."""
        rest = {name: metric.on(np.flatnonzero(np.logical_not(seen))) for name, metric in self.metrics.items()}
        scores = {name: metric.value for name, metric in rest.items() if len(metric.owners)}
        return {"examples": sum(seen), "share": sum(seen) / len(seen), "metrics_without": scores}

    def against(self, other: "Result") -> dict[str, Any]:
        both = {name: (metric, other.metrics[name]) for name, metric in self.metrics.items() if name in other.metrics}
        return {name: {"theirs": pair[1].value, **paired(*pair)} for name, pair in both.items()}

    def rows(self) -> Iterator[dict[str, Any]]:
        answers = self.task.answers(self.architecture, self.examples)
        for row, answer in zip(rows_of(self.task, self.examples, self.predictions), answers, strict=True):
            yield row if answer is None else row | {"answer": answer}


def rows_of(task: Task, examples: Examples, predictions: Sequence[Prediction]) -> Iterator[dict[str, Any]]:
    """Each example's line and inputs, with what the model made of them."""
    roles = [role for role in ("id", *task.kind.roles) if role in examples.columns and role != task.kind.answer]
    for index, (line, prediction) in enumerate(zip(examples.lines, predictions, strict=True)):
        public = {key: value for key, value in prediction.items() if not key.startswith("_")}
        yield {"line": line, **{role: examples[role][index] for role in roles}, **public}


def evaluate(models: Sequence[str], settings: Evaluate, progress: "Progress | None" = None) -> list[Result]:
    """Each model's result, in this process. A rival has none of its own."""
    examples, architectures = posed_examples(settings), list(map(read_architecture, models))
    for own in architectures:
        check(own, examples, settings)
    if settings.reward and not settings.reward_function:
        check_judge(read_architecture(settings.reward))
    task, each = task_of(settings), [predict(model, examples, settings, progress) for model in models]
    each = [task.versus(*each)] if task.rival else each
    return [Result(task, own, examples, predictions) for own, predictions in zip(architectures, each, strict=False)]
