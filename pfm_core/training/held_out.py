"""The examples on which a finetuning is validated."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pfm_core.inference.scoring import quietly
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.seq2seq import Seq2Seq
from pfm_core.tasks.task import Trainable
from pfm_core.training import ranks
from pfm_core.training.loop import Trainer
from pfm_core.training.settings import Finetune
from pfm_core.training.sharing import shared_out
from pfm_core.training.validation import Validation


def split(examples: Examples, kin: Sequence[Any], count: int, seed: int) -> tuple[Examples, Examples]:
    """Up to `count` examples, and the rest. Kin stay together, unless that would leave nothing to hold out."""
    groups, held = defaultdict(list), list[int]()
    for index, key in enumerate(kin):
        groups[key].append(index)
    members = [each for each in groups.values() if len(each) <= count] or [[index] for index in range(len(kin))]
    for number in np.random.default_rng(seed).permutation(len(members)):
        held += members[number] * (len(held) + len(members[number]) <= count)
    return examples.take(sorted(held)), examples.take(sorted(set(range(len(kin))) - set(held)))


def validation_on(examples: Examples, task: Trainable, trainer: Trainer, settings: Finetune, every: int) -> Validation:
    """Under ZeRO 3 the model runs only `in_step`: if all ranks run it alike. Text is judged by its loss."""
    model, in_step = trainer.objective.model, trainer.arrangement.zero == 3

    def of_each(function: Callable[[Examples], Sequence[Any]]) -> list[Any]:
        with torch.compiler.set_stance("force_eager"):
            return list(function(examples)) if in_step else shared_out(function, examples, trainer.pulse)

    def score() -> float:
        if isinstance(task, Seq2Seq):
            return float(np.concatenate(of_each(lambda some: task.nats(model, some))).mean())
        predictions = of_each(lambda some: task.predict(model, some, quietly))
        found = task.measure(model.architecture, examples, predictions)[metric].value
        return ranks.from_each(found)[0]  # a user's function need not give them all the same

    metric = settings.metric or task.criteria(model.architecture)[0]
    return Validation(metric, score, every, settings.patience)
