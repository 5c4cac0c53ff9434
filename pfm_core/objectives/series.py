"""A pretraining's examples, each a function of its place in the series. It needs no torch."""

import functools
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pfm_core.objectives.examples.lexicon import Lexicon
from pfm_core.objectives.examples.passages import Passages
from pfm_core.objectives.settings import Objective
from pfm_core.shards.packing import Array, Rows
from pfm_core.shards.stream import BOUNDARY, PADDING
from pfm_tokenizers import Tokenizer


class Sequences(Protocol):
    """As a `Mixture` gives them."""

    context: int

    def tokens(self, places: Sequence[int]) -> Array: ...

    def by_lane(self, places: Sequence[int]) -> Sequence[int]: ...


class Texts:
    """A few texts, end to end. There is only padding after the last of their `count` sequences."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer, context: int) -> None:
        ids = [token for text in texts for token in (BOUNDARY, *tokenizer.encode(text))]
        self.context, self.count, self._ids = context, -(-len(ids) // context), np.array([*ids, PADDING], np.int32)

    def tokens(self, places: Sequence[int]) -> Array:
        indices = np.array(places, int)[:, None] * self.context + np.arange(self.context + 1)
        return np.asarray(self._ids.take(indices, mode="clip"))

    def by_lane(self, places: Sequence[int]) -> Sequence[int]:
        return places


@dataclass(frozen=True)
class Series:
    sequences: Sequences
    tokenizer: Tokenizer
    settings: Objective  # settled
    seed: int

    def rows(self, places: Sequence[int]) -> Rows:
        """A row for each of `places`, or if there are none a row of padding."""
        rows: Rows = pkgutil.resolve_name(f"{__package__}.examples.{self.settings.method.examples}")(self, places)
        return rows

    def passages(self, places: Sequence[int]) -> Passages:
        return Passages.of(self.sequences.tokens(places)[:, :-1], places, self.seed)

    @functools.cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(self.tokenizer)
