"""One of several answers: the likeliest after the prompt, or with a finetuned head the one that it rates best."""

import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.tasks import inputs, likelihood
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, mean
from pfm_core.tasks.shots import with_shots
from pfm_core.tasks.task import Lesson, Prediction, Trainable, column, head_logits, softmax

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model

# The ways to name a choice: for each, the names of all. Of two that fit a whole file, the first holds.
_NAMES: dict[str, Callable[[list[str]], list[str]]] = {
    "a number from 0": lambda choices: [str(number) for number in range(len(choices))],
    "a letter": lambda choices: list(string.ascii_lowercase[: len(choices)]),
    "a choice's text": lambda choices: [choice.strip().casefold() for choice in choices],
    "a number from 1": lambda choices: [str(number + 1) for number in range(len(choices))],
}


class Choice(Trainable):
    outputs = ("next", "sequence", "labels")
    advice = "It cannot choose as it is: finetune it with `task: choice` first."

    def settled(self, examples: Examples) -> Examples:
        """The answers become numbers from 0."""
        answers = [answer.casefold() for answer in examples["answer"]]
        found = {
            way: [
                names.index(answer) if answer in names else -1
                for answer, names in zip(answers, map(naming, examples["choices"]), strict=True)
            ]
            for way, naming in _NAMES.items()
        }
        if -1 in (best := found[way := min(found, key=lambda way: found[way].count(-1))]):
            index = best.index(-1)
            count, answer = len(examples["choices"][index]), examples["answer"][index]
            raise examples.mistake(index, f"the answer '{answer:.40}' is not {way} for one of the {count} choices.")
        if -1 not in (by_text := found["a choice's text"]) and by_text != best:
            raise Mistake(
                f"{examples.file}: each answer may be {way} or a choice's text. Name the choices another way."
            )
        return examples.having(answer=best)

    def posed(self, examples: Examples) -> Examples:
        return with_shots(
            examples, self.settings, lambda shots: list(map(list.__getitem__, shots["choices"], shots["answer"]))
        )

    def refuse(self, own: Architecture) -> None:
        super().refuse(own)
        likelihood.refuse_counts(own)
        if len(own.labels) > 1:
            raise Mistake(f"This {own.family} is a classifier. {self.advice}")
        if own.labels and self.settings.shots:
            raise Mistake("shots: a model that is finetuned for `choice` takes none.")

    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        return own.for_output("labels", ("fit",), task="choice")

    def criteria(self, own: Architecture) -> Sequence[str]:
        return ["accuracy"]

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        if not model.architecture.labels:
            return likelihood.endings(model, examples, examples["choices"])
        encoded, lessons = iter(model.encode([choice for each in examples["choices"] for choice in each])), []
        for prompt, choices in zip(model.encode(examples["prompt"]), examples["choices"], strict=True):
            pairs = [inputs.fitted(model, prompt, next(encoded)) for _ in choices]
            lessons.append(Lesson([inputs.framed(model, *pair) for pair, _ in pairs], any(cut for _, cut in pairs)))
        return lessons

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        rows = zip(self.lessons(model, examples), examples["answer"], examples.get("teacher"), strict=True)
        return [
            replace(lesson, answers=[answer], advice=taught and [taught["scores"]]) for lesson, answer, taught in rows
        ]

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        run, predictions = head_logits if model.architecture.labels else likelihood.log_chances, []
        for lesson, found in run(model, self.lessons(model, examples), progress):
            scores = np.array([each[:, 0].sum(dtype=float) for each in found])
            chosen = {"prediction": int(scores.argmax()), "confidence": float(softmax(scores).max())}
            predictions.append(chosen | {"scores": scores.tolist(), "truncated": lesson.truncated})
        return predictions

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        """`accuracy_norm` divides each log-likelihood by the choice's characters."""
        answers, rows = (
            np.array(examples["answer"]),
            zip(column(predictions, "scores"), examples["choices"], strict=True),
        )
        normed = [np.divide(scores, list(map(len, choices))).argmax() for scores, choices in rows]
        metrics = {"accuracy": mean(answers == column(predictions))}
        return metrics if own.labels else metrics | {"accuracy_norm": mean(answers == normed)}
