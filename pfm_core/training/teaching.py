"""More to learn from than the labels: a teacher's predictions, and confident ones for unlabeled examples."""

import math
from dataclasses import replace

from pfm_core.inference.placement import for_inference
from pfm_core.inference.scoring import quietly
from pfm_core.models.architecture import Architecture
from pfm_core.models.folder import load_model
from pfm_core.models.model import Model
from pfm_core.tasks.adaptation import teachers_outputs, trainable
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.seq2seq import Seq2Seq
from pfm_core.tasks.task import Prediction
from pfm_core.training.pulse import Pulse
from pfm_core.training.settings import Finetune
from pfm_core.training.sharing import once, shared_out


def taught(
    teacher: str,
    student: Architecture,
    train: Examples,
    unlabeled: Examples | None,
    settings: Finetune,
    folder: str,
    pulse: Pulse,
) -> tuple[Examples, dict[str, int]]:
    """The examples to train on, and figures about them. `teacher` is the student's first round if none is named."""
    task, asked = trainable(settings), train if settings.teacher else train.take([])
    everything = asked + unlabeled if unlabeled else asked
    predictions = once(f"{folder}/teacher.json", lambda: _predictions(teacher, student, everything, settings, pulse))
    answered = everything.having(**{str(task.kind.answer): list(map(task.answer_of, predictions))})

    least = settings.confidence if settings.confidence is not None else 0 if settings.teacher else 0.9
    sure = [index for index in range(len(asked), len(everything)) if predictions[index].get("confidence", 1) >= least]
    if settings.teacher and not task.takes_advice:  # its answers are examples, as in Kim and Rush, 2016
        train += answered.take(range(len(asked)))
    elif settings.teacher:
        train, answered = train.having(teacher=predictions[: len(asked)]), answered.having(teacher=predictions)
    return train + answered.take(sure), {"pseudo_labelled": len(sure)} if unlabeled else {}


def _predictions(
    teacher: str, student: Architecture, examples: Examples, settings: Finetune, pulse: Pulse
) -> list[Prediction]:
    task, model = trainable(settings), _aligned(load_model(teacher), student, settings)

    def predict(some: Examples) -> list[Prediction]:
        found = task.predict(model, some, quietly)
        if isinstance(task, Seq2Seq):  # how sure it is of each token, on average
            nats = task.nats(model, some.having(target=list(map(task.answer_of, found))))
            return [each | {"confidence": math.exp(-theirs.mean())} for each, theirs in zip(found, nats, strict=True)]
        return found

    return shared_out(predict, examples, pulse)


def _aligned(teacher: Model, student: Architecture, settings: Finetune) -> Model:
    """With the student's labels, in the student's order."""
    if outputs := teachers_outputs(teacher.architecture, student, settings):
        for parameter in teacher.head.parameters():
            parameter.data = parameter.data[outputs]
        teacher.architecture = replace(teacher.architecture, labels=student.labels, task=student.task)
    return for_inference(teacher)
