"""Interleave sources so that any step's batch is found without replaying the steps before it."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.pieces import Store
from pfm_core.shards.packing import Rows
from pfm_core.shards.stream import Stream


class Mixture:
    """`row_groups` lists every row group of the shards: source, shard, row_group, documents, tokens."""

    def __init__(
        self,
        store: Store,
        row_groups: pa.Table,
        weights: Mapping[str, float],
        context: int,
        ends: tuple[int, int],
        seed: int,
    ) -> None:
        self.context = context
        self.streams, shares = [], []
        for source, weight in sorted(weights.items()):
            if len(groups := row_groups.filter(pc.equal(row_groups["source"], source))):
                self.streams.append(Stream(store, source, groups, context, ends, seed))
                shares.append(self.streams[-1].epoch_size * Fraction(weight))
        # Each source takes its share of the places that the sources before it left.
        self.rates = [share / sum(shares[index:]) for index, share in enumerate(shares)]

    def locate(self, place: int) -> tuple[Stream, int]:
        """The source of the mixture's sequence number `place`, and its number in that source."""
        for stream, rate in zip(self.streams, self.rates, strict=True):
            taken = place * rate.numerator // rate.denominator
            if (place + 1) * rate.numerator // rate.denominator > taken:
                return stream, taken
            place -= taken
        raise AssertionError("the last source takes every place that is left")

    def rows(self, places: Sequence[int]) -> Rows:
        return Rows.join([stream.sequence(index) for stream, index in map(self.locate, places)])
