"""One source's shards as an endless, shuffled, randomly accessible series of sequences."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from pfm_core import storage
from pfm_core.pieces import Store
from pfm_core.shards.packing import Array
from pfm_tokenizers.utf8 import kernel

WINDOW_TOKENS = 1 << 24
LANES = 64
BOUNDARY, PADDING = -1, -2  # among the tokens: before each document, and after the end of an epoch
_READERS = 8  # an object store answers slowly, but many at once


@dataclass(frozen=True)
class Window:
    first: int  # the place of its first token in the epoch
    order: Array  # of its sequences
    tokens: Array  # filled in as they are needed; the rest takes no memory
    loaded: set[int]


class Stream:
    """An epoch is the source's row groups end to end, in an order of its own, each with its documents shuffled.

    That is cut into sequences, and served a window at a time. A window is a row of lanes, and gives a random
    sequence from each lane in turn. So a batch comes from all over the source, and yet a rank that keeps to
    a few lanes reads only those.
    """

    def __init__(
        self, store: Store, source: str, listing: pa.Table, rows: Array, lengths: Array, context: int, seed: int
    ) -> None:
        """The source's row groups are these `rows` of `listing`. Their `lengths` count each document's boundary."""
        self.store, self.source, self.listing, self.rows, self.lengths = store, source, listing, rows, lengths
        self.context, self.seed = context, [seed, xxhash.xxh32_intdigest(source.encode())]
        self.tokens = int(self.lengths.sum())
        self.epoch_size = -(-self.tokens // context)  # in sequences
        self.window_size = max(1, WINDOW_TOKENS // (LANES * context)) * LANES
        self.epoch: Callable[[int], tuple[Array, Array]] = functools.lru_cache(2)(self._order_groups)
        self._window: Callable[[int, int], Window] = functools.lru_cache(2)(self._open_window)

    def lanes(self, indices: Array) -> Array:
        """How far across its window each sequence lies, from 0 to 1."""
        across = np.empty(len(indices))
        for _, window, chosen, sequences in self._find(indices):
            across[chosen] = sequences / len(window.order)
        return across

    def sequences(self, indices: Array) -> Array:
        """[indices, context + 1]: each sequence's tokens, and the one that follows."""
        rows = np.empty((len(indices), self.context + 1), np.int32)
        for epoch, window, chosen, sequences in self._find(indices):
            self._load(epoch, window, sequences * self.context)
            every = np.lib.stride_tricks.sliding_window_view(window.tokens, self.context + 1)
            rows[chosen] = every[sequences * self.context]
        return rows

    def positions(self, indices: Array) -> Array:
        """[2, indices]: each sequence's epoch, and the place of its first token there."""
        found = np.empty((2, len(indices)), np.int64)
        for epoch, window, chosen, sequences in self._find(indices):
            found[0, chosen], found[1, chosen] = epoch, window.first + sequences * self.context
        return found

    def indices(self, epoch: int, sequences: Array) -> Array:
        """When the stream serves these `sequences` of an epoch, counted from its first token."""
        firsts, turns = sequences - sequences % self.window_size, np.empty_like(sequences)
        for first in np.unique(firsts).tolist():
            turns[firsts == first] = self._window(epoch, first).order.argsort()[sequences[firsts == first] - first]
        return np.asarray(epoch * self.epoch_size + firsts + turns)

    def documents(self, group: int, columns: list[str]) -> pa.Table:
        shard, number = (self.listing[column][self.rows[group]].as_py() for column in ("shard", "row_group"))
        with storage.open_file(self.store.url(shard)) as file:
            return pq.ParquetFile(file).read_row_group(number, columns, use_threads=False)

    def shuffled(self, epoch: int, group: int, documents: int) -> Array:
        return self._random(3, epoch, group).permutation(documents)

    def _find(self, indices: Array) -> Iterator[tuple[int, Window, Array, Array]]:
        """Each window that `indices` reach into, with its epoch, which of them, and their sequences in it."""
        epochs, in_epoch = np.divmod(indices, self.epoch_size)
        turns = in_epoch % self.window_size
        for first in np.unique(indices - turns).tolist():
            chosen = np.flatnonzero(indices - turns == first)
            epoch = int(epochs[chosen[0]])
            window = self._window(epoch, first % self.epoch_size)
            yield epoch, window, chosen, window.order[turns[chosen]]

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([*self.seed, *purpose])

    def _order_groups(self, epoch: int) -> tuple[Array, Array]:
        """The epoch's row groups, and where each begins among its tokens."""
        order, starts = np.arange(len(self.lengths), dtype=np.int32), np.zeros(len(self.lengths) + 1, np.int64)
        self._random(1, epoch).shuffle(order)
        self.lengths[order].cumsum(out=starts[1:])
        return order, starts

    def _open_window(self, epoch: int, first: int) -> Window:
        size = min(self.window_size, self.epoch_size - first)
        lanes = np.arange(size + -size % LANES).reshape(LANES, -1)
        order = self._random(2, epoch, first).permuted(lanes, axis=1).T.ravel()
        tokens = np.empty(size * self.context + 1, np.int32)
        tokens[self.tokens - first * self.context :] = PADDING
        return Window(first * self.context, order[order < size], tokens, set())

    def _load(self, epoch: int, window: Window, offsets: Array) -> None:
        """Read the row groups under the sequences at `offsets`, unless the window has them."""
        order, starts = self.epoch(epoch)
        firsts, lasts = np.searchsorted(starts[:-1], window.first + offsets + [[0], [self.context]], side="right") - 1
        spans = set(zip(firsts.tolist(), lasts.tolist(), strict=True))
        missing = {place for first, last in spans for place in range(first, last + 1)} - window.loaded

        def load(place: int) -> None:
            at = starts[place] - window.first
            tokens = self._read(epoch, int(order[place]))[max(-at, 0) : len(window.tokens) - at]
            window.tokens[max(at, 0) :][: len(tokens)] = tokens
            window.loaded.add(place)

        if missing:
            with ThreadPoolExecutor(_READERS) as pool:
                list(pool.map(load, missing))

    def _read(self, epoch: int, group: int) -> Array:
        documents = self.documents(group, ["tokens"])["tokens"].combine_chunks()
        order = self.shuffled(epoch, group, len(documents))
        return np.asarray(_end_to_end(documents.values.to_numpy(), documents.offsets.to_numpy(), order))


@kernel
def _end_to_end(tokens: Array, offsets: Array, order: Array) -> Array:
    joined, at = np.empty(len(tokens) + len(order), np.int32), 0
    for document in order:
        joined[at] = BOUNDARY
        for token in tokens[offsets[document] : offsets[document + 1]]:
            joined[at := at + 1] = token
        at += 1
    return joined
