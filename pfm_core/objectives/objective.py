"""What the trainer asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import Tensor, nn

from pfm_core.models.blueprint import Blueprint, Weights
from pfm_core.models.model import Model

Batch = TypeVar("Batch")


class Objective(nn.Module, ABC, Generic[Batch]):
    """An endless series of examples, and the loss on any few of them."""

    def __init__(self, model: Model, longest: int) -> None:
        """`longest` is the most tokens that an example has."""
        super().__init__()
        self.model, self.longest = model, longest

    def order(self, places: Sequence[int]) -> Sequence[int]:
        """A step's places, in the order in which to cut them into the ranks' shares."""
        return places

    def exported(self, weights: Weights) -> Blueprint:
        """The model to write, given this module's `weights`."""
        return Blueprint(self.model, lambda name: weights(f"model.{name}"))

    @abstractmethod
    def prepare(self, places: Sequence[int]) -> Batch:
        """The examples at `places` in the series, which depend on nothing else. `places` may be empty."""

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, int]:
        """For each term, how many things it sums over."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """For each term, its sum."""

    @abstractmethod
    def tokens_before(self, place: int) -> int:
        """The input tokens in the series up to `place`."""
