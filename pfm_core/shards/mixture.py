"""Interleave sources so that any step's batch is found without replaying the steps before it."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pfm_core import storage
from pfm_core.pieces import Store
from pfm_core.shards.packing import IGNORE, Array, Rows, pack
from pfm_core.shards.stream import BOUNDARY, PADDING, Stream

Phases = Mapping[int, Mapping[str, float]]  # the sources' weights, by the place from which they hold


class _Phase:
    """Each source in turn takes its share of the places that the sources before it left."""

    def __init__(self, shares: Sequence[Fraction], drawn: Sequence[int]) -> None:
        self.rates = [share and share / sum(shares[index:]) for index, share in enumerate(shares)]
        self.drawn = drawn  # from each source, before this phase

    def drawn_before(self, place: int) -> list[int]:
        counts = []
        for rate, earlier in zip(self.rates, self.drawn, strict=True):
            taken = place * rate.numerator // rate.denominator
            counts.append(earlier + taken)
            place -= taken
        return counts

    def locate(self, place: int) -> tuple[int, int]:
        for source, rate in enumerate(self.rates):
            taken, rest = divmod(place * rate.numerator, rate.denominator)
            if rest + rate.numerator >= rate.denominator:
                return source, self.drawn[source] + taken
            place -= taken
        raise AssertionError("the last source with a share takes every place that is left")


class Mixture:
    """`row_groups` is a Parquet file that lists all of them: source, shard, row_group, documents, tokens."""

    def __init__(
        self, store: Store, row_groups: str, phases: Phases, context: int, ends: tuple[int, int], seed: int
    ) -> None:
        self.context, (self.bos_id, self.eos_id) = context, ends
        with storage.open_file(row_groups) as file:
            table = pq.ParquetFile(file, read_dictionary=["source", "shard"]).read(use_threads=False)
        sources = sorted(table["source"].unique().to_pylist())
        rest = table.drop_columns("source")
        self.streams = [Stream(store, s, rest.filter(pc.equal(table["source"], s)), context, seed) for s in sources]

        self._starts = sorted(phases)
        self._phases: list[_Phase] = []
        drawn = [0] * len(sources)
        for start, stop in zip(self._starts, [*self._starts[1:], 0], strict=True):
            weights = (Fraction(phases[start][source]) for source in sources)
            self._phases.append(_Phase([s.tokens * w for s, w in zip(self.streams, weights, strict=True)], drawn))
            drawn = self._phases[-1].drawn_before(stop - start)

    def locate(self, place: int) -> tuple[int, int]:
        """The stream of the mixture's sequence number `place`, and its number in that stream."""
        phase = bisect.bisect_right(self._starts, place) - 1
        return self._phases[phase].locate(place - self._starts[phase])

    def by_lane(self, places: Sequence[int]) -> list[int]:
        """`places` in an order in which each stretch needs the same few row groups, step after step."""
        lanes = np.empty(len(places))
        for stream, chosen, indices in self._by_stream(places):
            lanes[chosen] = stream.lanes(indices)
        return [places[index] for index in lanes.argsort(kind="stable")]

    def rows(self, places: Sequence[int]) -> Rows:
        """A document is read from its start token on, and predicted up to its end token."""
        if not places:
            return pack([], [])
        tokens = np.empty((len(places), self.context + 1), np.int32)
        for stream, chosen, indices in self._by_stream(places):
            tokens[chosen] = stream.sequences(indices)
        read, following = tokens[:, :-1], tokens[:, 1:]
        starts = read <= BOUNDARY
        targets = np.where(following <= BOUNDARY, self.eos_id, following)
        targets[read == PADDING] = IGNORE
        return Rows(np.where(starts, self.bos_id, read), starts, targets)

    def _by_stream(self, places: Sequence[int]) -> Iterator[tuple[Stream, Array, Array]]:
        streams, indices = np.array([self.locate(place) for place in places]).T
        for stream in np.unique(streams):
            chosen = np.flatnonzero(streams == stream)
            yield self.streams[stream], chosen, indices[chosen]
