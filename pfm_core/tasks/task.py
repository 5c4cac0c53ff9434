"""What a task does. Its module imports torch only to predict, as `pfm plan` checks the examples with it."""

import itertools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Array, Reading
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric
from pfm_core.tasks.settings import Asking, TaskFile

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model

T = TypeVar("T")

# As JSON: the `prediction`, whether the input was `truncated`, perhaps a `confidence`, and what else the task notes.
# Keys that begin with an underscore are for the task's own use.
Prediction = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Lesson:
    """An example as a model gets it."""

    readings: Sequence[Reading]
    truncated: bool = False
    answers: Any = None  # for a task's head: a target for each of its decisions
    advice: Any = None  # a teacher's logits for each of them, or NaN


class Task(ABC):
    outputs: Collection[str]  # of the models that it scores
    advice = ""  # for any other model
    rival = False  # whether the model in `against` is part of its scores

    def __init__(self, settings: Asking) -> None:
        self.settings, self.kind = settings, TASKS[settings.task]

    def settled(self, examples: Examples) -> Examples:
        """A file's examples, once all that takes the whole file is checked and decided."""
        return examples

    def posed(self, examples: Examples) -> Examples:
        """With all that a part of them needs to be predicted as it would be among the rest."""
        return examples

    def refuse(self, own: Architecture) -> None:
        """Raises a `Mistake` unless such a model can be scored."""
        if own.output not in self.outputs:
            raise Mistake(f"This {own.family} is {own.description}. {self.advice}")

    def versus(self, ours: list[Prediction], theirs: list[Prediction]) -> list[Prediction]:
        """For a task with a `rival`: the predictions to measure, given both models'."""
        raise NotImplementedError

    def answers(self, own: Architecture, examples: Examples) -> list[Any]:
        """What the model should predict. Raises a `Mistake` if it cannot."""
        return examples.get(self.kind.answer or "")

    def texts(self, examples: Examples) -> list[list[str]]:
        """Each example's inputs, to be looked for in training data."""
        columns = [examples[role] for role in self.kind.roles if role != self.kind.answer and role in examples.columns]
        rows = (
            [each if isinstance(each, list) else [each] for each in row if each] for row in zip(*columns, strict=True)
        )
        return [[text for each in row for text in each] for row in rows]

    @abstractmethod
    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        """Needs no weights, and no answers."""

    @abstractmethod
    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]: ...

    @abstractmethod
    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]: ...

    def notes(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Any]:
        """What else to report."""
        return {}


class Trainable(Task):
    takes_advice = True  # whether its decisions are the same for any tokenizer, so that a teacher's logits fit them

    def criteria(self, own: Architecture) -> Sequence[str]:
        """The metrics by which such a model's best checkpoint can be chosen. The first is the default."""
        return self.kind.metrics

    @abstractmethod
    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        """With the head that finetuning on those examples gives it."""

    @abstractmethod
    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        """With their answers, and with the advice in the column `teacher`, which holds a teacher's predictions."""

    def kin(self, examples: Examples) -> Sequence[Any]:
        """Examples with equal values here are held out together, or trained on together."""
        return range(len(examples))

    def answer_of(self, prediction: Prediction) -> Any:
        """What makes an example of a prediction."""
        return prediction["prediction"]


def task_of(settings: TaskFile) -> Task:
    if not isinstance(settings, Asking):
        settings = Asking.model_construct(**{name: getattr(settings, name) for name in TaskFile.model_fields})
    task: Task = pkgutil.resolve_name(f"{__package__}.{TASKS[settings.task].task}")(settings)
    return task


def readings_of(lessons: Sequence[Lesson]) -> list[Reading]:
    return [reading for lesson in lessons for reading in lesson.readings]


def by_lesson(lessons: Sequence[Lesson], results: Sequence[T]) -> Iterator[tuple[Lesson, list[T]]]:
    """Given a result for each reading."""
    rest = iter(results)
    return ((lesson, list(itertools.islice(rest, len(lesson.readings)))) for lesson in lessons)


def head_logits(
    model: "Model", lessons: Sequence[Lesson], progress: "Progress"
) -> Iterator[tuple[Lesson, list[Array]]]:
    from pfm_core.inference import scoring

    return by_lesson(lessons, scoring.head_logits(model, readings_of(lessons), progress))


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def column(predictions: Sequence[Prediction], key: str = "prediction") -> list[Any]:
    return [each[key] for each in predictions]
