"""A number for a text or a pair."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.tasks import inputs
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, correlations, mean
from pfm_core.tasks.task import Lesson, Prediction, Trainable, column, head_logits

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model


class Regress(Trainable):
    outputs = ("labels",)
    advice = "It gives no number: finetune it with `task: regress` first."

    def refuse(self, own: Architecture) -> None:
        super().refuse(own)
        if len(own.labels) > 1 or own.multi_label:
            raise Mistake(f"This {own.family} is a classifier. {self.advice}")

    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        if len(set(train["label"])) < 2:
            raise Mistake(f"{train.file} has only the label {train['label'][0]:g}, so there is nothing to learn.")
        return own.for_output("labels", ("score",), task="regress")

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return inputs.whole_texts(model, examples)

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        rows = zip(self.lessons(model, examples), examples["label"], examples.get("teacher"), strict=True)
        return [
            replace(lesson, answers=[[label]], advice=taught and [[taught["prediction"]]])
            for lesson, label, taught in rows
        ]

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        found = head_logits(model, self.lessons(model, examples), progress)
        return [{"prediction": float(np.mean(values)), "truncated": lesson.truncated} for lesson, values in found]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        found, truth = np.array(column(predictions)), np.array(examples["label"])
        return correlations(found, truth) | {"mse": mean((found - truth) ** 2)}
