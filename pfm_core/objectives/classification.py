"""Predict a text's label from its pooled states."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pfm_core.models.model import Model
from pfm_core.objectives.prediction import Prediction
from pfm_core.shards.packing import Array, Rows, pack


class Classification(Prediction):
    """The series is epoch after epoch of the examples, each in its own order."""

    def __init__(self, model: Model, texts: Sequence[str], labels: Sequence[str], seed: int) -> None:
        inputs = model.inputs(texts)
        super().__init__(model, max(map(len, inputs)))
        self.inputs, self.lengths = inputs, np.array([len(ids) for ids in inputs])
        numbers = {label: number for number, label in enumerate(model.architecture.labels)}
        self.targets = [[numbers[label]] for label in labels]
        self.seed = seed
        self._epoch: Callable[[int], tuple[Array, Array]] = functools.lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[Array, Array]:
        """An epoch's order, and the tokens before each place in it."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.inputs))
        return order, np.concatenate([[0], self.lengths[order].cumsum()])

    def prepare(self, places: Sequence[int]) -> Rows:
        chosen = [self._epoch(place // len(self.inputs))[0][place % len(self.inputs)] for place in places]
        chosen.sort(key=lambda index: self.lengths[index])  # like lengths together leave less padding
        return pack([self.inputs[index] for index in chosen], [self.targets[index] for index in chosen])

    def tokens_before(self, place: int) -> int:
        epoch, place = divmod(place, len(self.inputs))
        before = self._epoch(epoch)[1]
        return int(epoch * before[-1] + before[place])
