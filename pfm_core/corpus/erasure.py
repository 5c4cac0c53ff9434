"""Erase documents from stored tables, in place.

A document keeps its id, its row and its number of tokens, so that verdicts and the record of who saw it stay right.
Across tables it is known by its id and its `normal` hash, which an edit of the text leaves as it was.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core import storage
from pfm_core.corpus.exclusion import matching
from pfm_core.pieces import Store, parquet, read_table
from pfm_core.shards.writing import token_parquet

Keys = list[tuple[str, int]]


def marked_keys(store: Store, documents: str, signatures: str, marks: str, threshold: float) -> Keys:
    table = store.get(signatures)
    if not (found := matching(store, table, marks, threshold)).any():
        return []
    ids = store.column(documents, "id").filter(found).to_pylist()
    return list(zip(ids, table["normal"].filter(found).to_pylist(), strict=True))


def store_keys(store: Store, keys: Keys) -> str:
    return store.put("lists", pa.table({"key": _joined(*zip(*keys, strict=True))}))


def _joined(ids: Any, normal: Any) -> pa.Array:
    return pc.binary_join_element_wise(pa.array(ids, pa.string()), pa.array(normal, pa.uint64()).cast(pa.string()), " ")


def _among(store: Store, keys: str, ids: pa.ChunkedArray, normal: pa.ChunkedArray) -> Any:
    return np.asarray(pc.is_in(_joined(ids.combine_chunks(), normal.combine_chunks()), store.column(keys, "key")))


def erase_documents(store: Store, documents: str, signatures: str, keys: str) -> None:
    found = _among(store, keys, store.get(documents, ["id"])["id"], store.get(signatures, ["normal"])["normal"])
    if found.any():
        table = store.get(documents)
        for name, blank in (("text", ""), ("fields", None)):
            column = pc.if_else(found, pa.scalar(blank, pa.large_string()), table[name])
            table = table.set_column(table.column_names.index(name), name, column)
        storage.write(store.url(documents), parquet(table, use_dictionary=False))


def marked_rows(store: Store, shard: str, keys: str) -> list[int]:
    return list(np.flatnonzero(_among(store, keys, *store.get(shard, ["id", "normal"]).columns)).tolist())


def erase_tokens(store: Store, shard: str, rows: list[int]) -> None:
    table = store.get(shard)
    tokens = table["tokens"].combine_chunks()
    values = np.where(np.isin(tokens.value_parent_indices(), rows), 0, tokens.values.to_numpy())
    blanked = pa.ListArray.from_arrays(tokens.offsets, values)
    storage.write(store.url(shard), token_parquet(table.drop_columns("tokens"), blanked, 2 ** (8 * values.itemsize))[0])


def erase_held_out(store: Store, url: str, keys: str) -> None:
    table = read_table(url)
    if (found := _among(store, keys, table["id"], table["normal"])).any():
        storage.write(url, parquet(table.filter(~found)))
