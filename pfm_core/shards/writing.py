"""Tokenize a piece into a shard. A shard holds no special tokens, so it serves any context or objective."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pfm_core.corpus import splits
from pfm_core.pieces import Piece, Store
from pfm_tokenizers import Tokenizer

ROW_GROUP_TOKENS = 1 << 18


def write_shard(store: Store, piece: Piece, tokenizer: Tokenizer) -> dict[str, Any]:
    """Store a piece's training documents as tokens, and a sample of its held-out ones as text."""
    documents = splits.kept_documents(store, piece)
    train, held_out = splits.of_split(documents, "train"), splits.of_split(documents, "held_out")
    receipt: dict[str, Any] = {
        "held_out": len(held_out),
        "withheld": len(documents) - len(train) - len(held_out),
        "bytes": pc.sum(pc.binary_length(train["text"])).as_py() or 0,
        "row_groups": [],
    }
    if len(sample := splits.held_out_sample([held_out])):
        receipt |= {"sample": store.put("held_out", sample), "least_hash": sample["normal"][0].as_py()}
    if not len(train):
        return receipt

    tokens = tokenizer.encode_column(train["text"].combine_chunks())
    content, row_groups = token_parquet(train.select(["id", "normal"]), tokens, tokenizer.vocab_size)
    return receipt | {"row_groups": row_groups, "shard": store.put_bytes("shards", content)}


def token_parquet(documents: pa.Table, tokens: pa.Array, vocab_size: int) -> tuple[bytes, list[list[int]]]:
    """The documents' columns with their tokens, and how many documents and tokens each row group has."""
    starts = tokens.offsets.to_numpy()
    cuts = [0, *np.flatnonzero(np.diff(starts[:-1] // ROW_GROUP_TOKENS)) + 1, len(documents)]
    narrow = pa.list_(pa.uint16() if vocab_size <= 1 << 16 else pa.uint32())
    table = documents.append_column("tokens", tokens.cast(narrow))

    sink, row_groups = pa.BufferOutputStream(), []
    encoding = {"tokens.list.element": "BYTE_STREAM_SPLIT"}
    with pq.ParquetWriter(
        sink, table.schema, compression="zstd", use_dictionary=False, column_encoding=encoding
    ) as writer:
        for start, stop in itertools.pairwise(cuts):
            writer.write_table(table[start:stop], row_group_size=stop - start)
            row_groups.append([int(stop - start), int(starts[stop] - starts[start])])
    return sink.getvalue().to_pybytes(), row_groups
