"""The shards in chunks of whole documents."""

import itertools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pfm_core import storage
from pfm_core.pieces import Store
from pfm_core.shards.packing import Array

CHUNK_TOKENS = 1 << 21


@dataclass(frozen=True)
class Chunk:
    store: Store
    row_groups: list[tuple[str, int]]  # with their shards

    def read(self) -> tuple[Array, Array, Array]:
        """All tokens, each one's document, and each document's length."""
        tables = []
        for shard, groups in itertools.groupby(self.row_groups, lambda pair: pair[0]):
            with storage.open_file(self.store.url(shard)) as file:
                tables.append(pq.ParquetFile(file).read_row_groups([each for _, each in groups], ["tokens"], False))
        documents = pa.concat_tables(tables)["tokens"].combine_chunks()
        lengths = documents.value_lengths().to_numpy()
        return documents.flatten().to_numpy().astype(np.int32), np.repeat(np.arange(len(lengths)), lengths), lengths


def chunks_of(store: Store, listing: pa.Table) -> list[Chunk]:
    numbers = (listing["tokens"].to_numpy().cumsum() - listing["tokens"].to_numpy()) // CHUNK_TOKENS
    rows = zip(numbers.tolist(), listing["shard"].to_pylist(), listing["row_group"].to_pylist(), strict=True)
    return [Chunk(store, [row[1:] for row in some]) for _, some in itertools.groupby(rows, lambda row: row[0])]


def partitioned(rows: Array, keys: Array, partitions: int) -> list[Array]:
    homes = (keys % partitions).astype(np.uint16)  # which numpy sorts by radix
    return np.split(rows[homes.argsort(kind="stable")], np.bincount(homes, minlength=partitions).cumsum()[:-1])
