"""What the objectives of finetuning share."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pfm_core.models.additions import folded
from pfm_core.models.blueprint import Blueprint, Weights
from pfm_core.models.model import Model
from pfm_core.objectives.objective import Batch, Objective
from pfm_core.shards.packing import Array
from pfm_core.tasks.task import Lesson


class Tuning(Objective[Batch]):
    """The series is epoch after epoch of the lessons, each in its own order."""

    def __init__(self, model: Model, lessons: Sequence[Lesson], seed: int) -> None:
        self.lengths = np.array([sum(map(len, lesson.readings)) for lesson in lessons])
        super().__init__(model, int(self.lengths.max()))
        self.lessons, self.seed = lessons, seed
        self._epoch: Callable[[int], tuple[Array, Array]] = functools.lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[Array, Array]:
        """An epoch's order, and the tokens before each place in it."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.lessons))
        return order, np.concatenate([[0], self.lengths[order].cumsum()])

    def indices(self, places: Sequence[int]) -> list[int]:
        """Of the lessons at those places."""
        return [int(self._epoch(place // len(self.lessons))[0][place % len(self.lessons)]) for place in places]

    def tokens_before(self, place: int) -> int:
        epoch, place = divmod(place, len(self.lessons))
        before = self._epoch(epoch)[1]
        return int(epoch * before[-1] + before[place])

    def exported(self, weights: Weights) -> Blueprint:
        return folded(self.model, super().exported(weights).weights)
