"""Labels for a text or a pair: one, or any number."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Array
from pfm_core.tasks import inputs
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.labels import labels_for, numbered
from pfm_core.tasks.metrics import Metric, mean, of_columns
from pfm_core.tasks.task import Lesson, Prediction, Trainable, column, head_logits, softmax

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model


def _sets(labels: Iterable[str | list[str]], split: bool) -> list[list[str]]:
    parts = (each if isinstance(each, list) else re.split("[,;|]", each) if split else [each] for each in labels)
    return [sorted(set(filter(None, map(str.strip, each)))) for each in parts]


class Classify(Trainable):
    outputs = ("labels",)
    advice = "It is not a classifier: finetune it with `task: classify` first."

    def settled(self, examples: Examples) -> Examples:
        labels = examples["label"]
        if self.settings.multi_label or any(isinstance(each, list) for each in labels):
            return examples.having(label=_sets(labels, self.settings.multi_label))
        if "" in labels:
            raise examples.mistake(labels.index(""), "the label is empty. If a text can have none, set `multi_label`.")
        return examples

    def refuse(self, own: Architecture) -> None:
        super().refuse(own)
        if len(own.labels) < 2 and not own.multi_label:
            raise Mistake(f"This {own.family} gives a number, not a label. Its task is {own.task or 'regress'}.")

    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        several = isinstance(train["label"][0], list)
        labels = labels_for(own, "labels", train["label"] if several else [train["label"]])
        if len(labels) < 2 - several:
            raise Mistake(f"{train.file} has only the label '{''.join(labels)}', and a classifier needs two.")
        return own.for_output("labels", labels, task="classify", multi_label=several)

    def criteria(self, own: Architecture) -> Sequence[str]:
        return ("micro_f1", "f1", "accuracy") if own.multi_label else ("accuracy", "f1", "mcc")

    def answers(self, own: Architecture, examples: Examples) -> list[Any]:
        found = self._numbered(own, examples)
        return [[own.labels[number] for number in each] if own.multi_label else own.labels[each[0]] for each in found]

    def _numbered(self, own: Architecture, examples: Examples) -> list[list[int]]:
        if not own.multi_label and isinstance(examples["label"][0], list):
            raise Mistake(f"{examples.file} has lists of labels, but the model gives each text one.")
        given = _sets(examples["label"], split=True) if own.multi_label else [[each] for each in examples["label"]]
        return [sorted(each) for each in numbered(own, examples, given)]

    def _targets(self, own: Architecture, found: Sequence[Sequence[int]]) -> Array:
        if not own.multi_label:
            return np.array(found)[:, 0]
        flags = np.zeros((len(found), len(own.labels)), np.float32)
        for row, numbers in zip(flags, found, strict=True):
            row[list(numbers)] = 1
        return flags

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return inputs.whole_texts(model, examples)

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        targets = self._targets(model.architecture, self._numbered(model.architecture, examples))
        rows = zip(self.lessons(model, examples), targets, examples.get("teacher"), strict=True)
        return [
            replace(lesson, answers=target[None], advice=taught and [taught["_logits"]])
            for lesson, target, taught in rows
        ]

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        own, lessons = model.architecture, self.lessons(model, examples)
        logits = np.array([np.concatenate(found).mean(0) for _, found in head_logits(model, lessons, progress)])
        if own.multi_label:
            chances = (1 + np.tanh(logits / 2)) / 2
            labels: list[Any] = [[own.labels[number] for number in np.flatnonzero(row > 0)] for row in logits]
            confidences = np.maximum(chances, 1 - chances).min(1)
        else:
            labels, confidences = [own.labels[number] for number in logits.argmax(1)], softmax(logits).max(1)
        return [
            {"prediction": label, "confidence": confidence, "truncated": lesson.truncated, "_logits": row}
            for label, confidence, lesson, row in zip(
                labels, confidences.tolist(), lessons, logits.tolist(), strict=True
            )
        ]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        from sklearn.metrics import f1_score, matthews_corrcoef

        given = self._numbered(own, examples), self._numbered(own, examples.having(label=column(predictions)))
        truth, found = (self._targets(own, each).astype(int) for each in given)

        def f1(*both: Array, **options: Any) -> Metric:
            return of_columns(functools.partial(f1_score, zero_division=0, **options), *both, costly=True)

        if own.multi_label:
            used = np.flatnonzero((truth | found).any(0)).tolist() or [0]
            both = [np.pad(each, ((0, 0), (0, 1))) for each in (truth, found)]  # one column would be two classes
            scores = {"micro_f1": f1(*both, average="micro"), "f1": f1(*both, average="macro", labels=used)}
            return scores | {"accuracy": mean((truth == found).all(1))}
        positive = [1] if len(own.labels) == 2 else None
        mcc = of_columns(lambda *both: all(map(np.ptp, both)) and matthews_corrcoef(*both), truth, found, costly=True)
        return {"accuracy": mean(truth == found), "f1": f1(truth, found, average="macro", labels=positive), "mcc": mcc}

    def notes(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Any]:
        if own.multi_label:
            return {}
        return {"majority_accuracy": max(Counter(self.answers(own, examples)).values()) / len(examples)}
