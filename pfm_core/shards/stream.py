"""One source's shards as an endless, shuffled, randomly accessible series of sequences."""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from pfm_core import storage
from pfm_core.pieces import Store
from pfm_core.shards.packing import IGNORE, Array, Rows

WINDOW = 64  # row groups that are read and shuffled together


class Stream:
    """Row groups are dealt into windows once. Each epoch reorders the windows, and within a window the
    documents and then the sequences cut from them. An epoch holds every token exactly once."""

    def __init__(
        self, store: Store, source: str, groups: pa.Table, context: int, ends: tuple[int, int], seed: int
    ) -> None:
        self.store, self.context = store, context
        self.bos_id, self.eos_id = ends
        self.seed = [seed, xxhash.xxh32_intdigest(source.encode())]
        self.groups = groups.take(self._random(0).permutation(len(groups)))
        lengths = self.groups["tokens"].to_numpy() + self.groups["documents"].to_numpy()
        self.tokens = int(lengths.sum())
        self.sizes = -(-np.add.reduceat(lengths, np.arange(0, len(groups), WINDOW)) // context)  # in sequences
        self.epoch_size = int(self.sizes.sum())
        self._epoch: Callable[[int], tuple[Array, Array]] = functools.lru_cache(2)(self._order_windows)
        self._window: Callable[[int, int], tuple[Rows, Array]] = functools.lru_cache(1)(self._pack_window)

    def sequence(self, index: int) -> Rows:
        epoch, index = divmod(index, self.epoch_size)
        windows, starts = self._epoch(epoch)
        place = np.searchsorted(starts, index, side="right") - 1
        rows, order = self._window(epoch, int(windows[place]))
        return rows.take(order[[index - starts[place]]])

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([*self.seed, *purpose])

    def _order_windows(self, epoch: int) -> tuple[Array, Array]:
        windows = self._random(1, epoch).permutation(len(self.sizes))
        return windows, np.cumsum(self.sizes[windows]) - self.sizes[windows]

    def _pack_window(self, epoch: int, window: int) -> tuple[Rows, Array]:
        columns = []
        for group in self.groups.slice(window * WINDOW, WINDOW).to_pylist():
            with storage.open_file(self.store.url(group["shard"])) as file:
                table = pq.ParquetFile(file).read_row_group(group["row_group"], ["tokens"], use_threads=False)
            columns += table["tokens"].chunks
        random = self._random(2, epoch, window)
        documents = pa.concat_arrays(columns)
        documents = documents.take(random.permutation(len(documents)))

        # A document is read from its start token on, and predicted up to its end token.
        tokens, bounds = documents.values.to_numpy().astype(np.int32), documents.offsets.to_numpy()
        ids, targets = np.insert(tokens, bounds[:-1], self.bos_id), np.insert(tokens, bounds[1:], self.eos_id)
        starts = np.insert(np.zeros(len(tokens), bool), bounds[:-1], True)

        def cut(values: Array, padding: int) -> Array:
            return np.pad(values, (0, -len(values) % self.context), constant_values=padding).reshape(-1, self.context)

        rows = Rows(cut(ids, self.eos_id), cut(starts, True), cut(targets, IGNORE))
        return rows, random.permutation(len(rows.ids))
