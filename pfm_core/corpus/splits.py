"""Samples of a deduplicated corpus: training text for the tokenizer, held-out text for scoring."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.pieces import Piece, Store

HELD_OUT_DOCUMENTS = 1024
_HELD_OUT_BYTES = 512 << 10
_HELD_OUT_CHARACTERS = 8192  # of each document, so that one book doesn't decide the score
_SAMPLE = pa.schema([("id", pa.string()), ("text", pa.large_string()), ("normal", pa.uint64())])
_PASSAGE = 2048  # characters


def kept_documents(store: Store, piece: Piece) -> pa.Table:
    """A piece's kept documents (id, text, split, normal), shuffled by their hash."""
    assert piece.verdicts, "splits are decided by dedup"
    documents, verdicts = store.get(piece.documents, ["id", "text"]), store.get(piece.verdicts)
    table = documents.append_column("split", verdicts["split"]).append_column("normal", verdicts["normal"])
    return table.filter(table["split"].is_valid()).sort_by("normal")


def of_split(documents: pa.Table, split: str) -> pa.Table:
    return documents.filter(pc.equal(documents["split"], split))


def training_passages(store: Store, piece: Piece, share: float) -> list[str]:
    """About `share` of a piece's training text, in passages from anywhere in its documents."""
    texts = of_split(kept_documents(store, piece), "train")["text"].to_pylist()
    if share >= 1:
        return list(texts)
    passages = [text[start : start + _PASSAGE] for text in texts for start in range(0, len(text), _PASSAGE)]
    chosen = np.random.default_rng(0).permutation(len(passages))[: int(share * len(passages)) + 1]
    return [passages[index] for index in chosen]


def held_out_sample(tables: Iterable[pa.Table]) -> pa.Table:
    """The held-out documents with the smallest hashes, up to a fixed amount of text."""
    table = pa.concat_tables([_SAMPLE.empty_table(), *(table.select(_SAMPLE.names) for table in tables)])
    table = table.sort_by("normal").slice(0, HELD_OUT_DOCUMENTS)
    table = table.set_column(1, "text", pc.utf8_slice_codeunits(table["text"], 0, _HELD_OUT_CHARACTERS))
    return table.filter(pc.less_equal(pc.cumulative_sum(pc.binary_length(table["text"])), _HELD_OUT_BYTES))
