"""Interleave sources so that any step's batch is found without replaying the steps before it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow.parquet as pq

from pfm_core import storage
from pfm_core.pieces import Store
from pfm_core.shards.packing import Array
from pfm_core.shards.stream import Stream

Phases = Mapping[int, Mapping[str, float]]  # the sources' weights, by the place from which they hold

_WHOLE = 1 << 31  # rates are fractions of this, so that places are worked out exactly, in 64 bits


def _rates(shares: Sequence[float]) -> list[int]:
    """Each source in turn takes its share of the places that the sources before it left."""
    return [round(share and _WHOLE * share / sum(shares[index:])) for index, share in enumerate(shares)]


def _taken(places: Array, rates: Array) -> Array:
    """How many of so many places a source takes."""
    high, low = np.divmod(places, _WHOLE)
    return np.asarray(high * rates + low * rates // _WHOLE)


class Mixture:
    """`row_groups` is a Parquet file that lists all of them: source, shard, row_group, documents, tokens."""

    def __init__(self, store: Store, row_groups: str, phases: Phases, context: int, seed: int) -> None:
        self.context = context
        with storage.open_file(row_groups) as file:
            table = pq.ParquetFile(file, read_dictionary=["source", "shard"]).read(use_threads=False)
        column = table["source"].combine_chunks()
        sources = sorted((name, code) for code, name in enumerate(column.dictionary.to_pylist()))
        lengths = (table["tokens"].to_numpy() + table["documents"].to_numpy()).astype(np.int32)
        self.streams = []
        for name, code in sources:
            rows = np.flatnonzero(column.indices.to_numpy() == code)
            self.streams.append(Stream(store, name, table, rows, lengths[rows], context, seed))

        self._starts = np.array(sorted(phases))
        shares = ([stream.tokens * phases[start][stream.source] for stream in self.streams] for start in sorted(phases))
        self._rates = np.array([_rates(each) for each in shares]).T  # [source, phase]
        self._drawn = np.zeros_like(self._rates)  # before each phase
        left = np.diff(self._starts)
        for rates, drawn in zip(self._rates, self._drawn, strict=True):
            drawn[1:] = (taken := _taken(left, rates[:-1])).cumsum()
            left -= taken

    def locate(self, places: Sequence[int]) -> Iterator[tuple[Stream, Array, Array]]:
        """Each stream that has some of the sequences at `places`, with which of them, and their numbers in it."""
        chosen, phases = np.arange(len(places)), np.searchsorted(self._starts, places, side="right") - 1
        left = places - self._starts[phases]
        for stream, rates, drawn in zip(self.streams, self._rates, self._drawn, strict=True):
            taken = _taken(left, rates[phases])
            if (ours := _taken(left + 1, rates[phases]) > taken).any():
                yield stream, chosen[ours], (drawn[phases] + taken)[ours]
            chosen, phases, left = chosen[~ours], phases[~ours], (left - taken)[~ours]

    def drawn(self, places: Array) -> Array:
        """[streams, places]: how many sequences each stream has given before each place."""
        phases = np.searchsorted(self._starts, places, side="right") - 1
        left, counts = places - self._starts[phases], self._drawn[:, phases]
        for rates, drawn in zip(self._rates, counts, strict=True):
            drawn += (taken := _taken(left, rates[phases]))
            left = left - taken
        return np.asarray(counts)

    def by_lane(self, places: Sequence[int]) -> list[int]:
        """`places` in an order in which each stretch needs the same few row groups, step after step."""
        lanes = np.empty(len(places))
        for stream, chosen, indices in self.locate(places):
            lanes[chosen] = stream.lanes(indices)
        return list(np.take(places, lanes.argsort(kind="stable")).tolist())

    def tokens(self, places: Sequence[int]) -> Array:
        """[places, context + 1]: each sequence and the token that follows it, with `BOUNDARY` and `PADDING`."""
        tokens = np.empty((len(places), self.context + 1), np.int32)
        for stream, chosen, indices in self.locate(places) if places else ():
            tokens[chosen] = stream.sequences(indices)
        return tokens
