"""Remove the lines or paragraphs that an earlier document has too.

occurrences (per group) -> later (per partition) -> remove (per group)
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.corpus.dedup import Group, partitioned
from pfm_core.corpus.filters.verdicts import store_verdicts
from pfm_core.corpus.lines import Lines
from pfm_core.pieces import Piece
from pfm_tokenizers.utf8 import Array

REASON = "all_repeated"


def _read(group: Group, separator: str) -> Iterator[tuple[int, Piece, pa.Table, Lines, pa.Table]]:
    first = group.first
    for piece, _ in group.pieces:
        documents, verdicts = group.store.get(piece.documents), group.store.get(str(piece.verdicts))
        yield first, piece, documents, Lines.of(documents["text"].combine_chunks(), separator), verdicts
        first += piece.rows


def occurrences(group: Group, separator: str, min_length: int, partitions: int) -> list[Array]:
    """(hash, document) rows for each partition."""
    rows = []
    for first, _, _, lines, verdicts in _read(group, separator):
        counted = verdicts["reason"].is_null().to_numpy()[lines.document] & (lines.length >= min_length)
        counted &= lines.words > 0
        rows.append(np.column_stack([lines.hash[counted].view(np.int64), first + lines.document[counted]]))
    return partitioned(np.concatenate(rows), partitions)


def later(firsts: Array, *parts: Array) -> list[Array]:
    """The rows of all but each hash's first document, for each of the groups that begin at `firsts`."""
    rows = np.concatenate(parts)
    rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
    rows = rows[rows[:, 1] != rows[np.searchsorted(rows[:, 0], rows[:, 0]), 1]]
    rows = rows[np.argsort(rows[:, 1])]
    return np.split(rows, np.searchsorted(rows[:, 1], firsts[1:]))


def remove(group: Group, separator: str, *parts: Array) -> list[dict[str, Any]]:
    """Store each piece without those rows. A document with nothing left is dropped, and keeps its text."""
    doomed = np.concatenate(parts).sum(axis=1)  # one number for a hash and a document
    receipts = []
    for first, piece, documents, lines, verdicts in _read(group, separator):
        removed = np.isin(lines.hash.view(np.int64) + first + lines.document, doomed)
        emptied = (lines.total(removed) > 0) & (lines.total(~removed & (lines.words > 0)) == 0)
        texts = lines.join(~removed | emptied[lines.document])
        if "normal" not in documents.column_names:  # by which a purge knows the edited text
            documents = documents.append_column("normal", verdicts["normal"])
        edited = group.store.put_documents(documents.set_column(1, "text", texts)) if removed.any() else piece.documents
        for name, value in (("reason", REASON), ("split", None)):
            column = pc.if_else(emptied, pa.scalar(value, pa.string()), verdicts[name])
            verdicts = verdicts.set_column(verdicts.column_names.index(name), name, column)
        receipt = store_verdicts(group.store, verdicts, np.asarray(pc.binary_length(texts)))
        receipts.append(receipt | {"documents": edited, "removed": int(removed.sum())})
    return receipts
