"""One label for each text."""

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from pfm_core.errors import Mistake
from pfm_core.tasks.task import Examples, Task

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model
    from pfm_core.objectives.objective import Objective


def _objective(model: "Model", examples: Examples, seed: int) -> "Objective[Any]":
    from pfm_core.objectives.classification import Classification

    return Classification(model, examples.columns["text"], examples.columns["label"], seed)


def _check(examples: Examples, train: Examples) -> None:
    if len(known := set(train.columns["label"])) < 2:
        raise Mistake(f"{train.file} has only the label '{known.pop()}', and a classifier needs two.")
    _refuse_unknown_labels(examples, known)


def _refuse_unknown_labels(examples: Examples, known: Collection[str]) -> None:
    for line, label in zip(examples.lines, examples.columns["label"], strict=True):
        if label not in known:
            raise Mistake(
                f"{examples.file}:{line}: the model was not trained on the label '{label}'. "
                f"Its labels: {', '.join(sorted(known)[:20])}."
            )


def _score(model: "Model", examples: Examples, progress: "Progress") -> dict[str, Any]:
    from sklearn.metrics import accuracy_score, f1_score

    from pfm_core.inference.scoring import classify

    labels = model.architecture.labels
    _refuse_unknown_labels(examples, labels)
    truth, predicted = examples.columns["label"], classify(model, examples.columns["text"], progress)
    scored = labels[1:] if len(labels) == 2 else None  # of two labels, the latter is the positive one
    metrics = {
        "accuracy": float(accuracy_score(truth, predicted)),
        "f1": float(f1_score(truth, predicted, labels=scored, average="macro", zero_division=0)),
    }
    return {"metrics": metrics, "majority_accuracy": max(Counter(truth).values()) / len(truth)}


CLASSIFY = Task(
    name="classify",
    roles=("text", "label"),
    metrics=("accuracy", "f1"),
    outputs=["labels"],
    advice="It is not a classifier: finetune it with `task: classify` first.",
    score=_score,
    objective=_objective,
    adapt=lambda own, train: own.for_labels(tuple(sorted(set(train.columns["label"])))),
    check=_check,
)
