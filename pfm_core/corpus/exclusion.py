"""Find the documents that a takedown names, and their duplicates.

The signatures of the named documents are the *marks*. Whatever matches a mark is excluded, so an exclusion holds for
later copies too, and goes on working once the text is erased.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.corpus import dedup
from pfm_core.corpus.dedup import Array
from pfm_core.corpus.filters import urls
from pfm_core.corpus.filters.verdicts import store_verdicts
from pfm_core.pieces import Piece, Store

REASON = "excluded"


def store_names(store: Store, ids: Sequence[str], addresses: Sequence[str]) -> list[str]:
    """The tables of excluded ids, and of URLs and domains."""
    return [
        store.put("lists", pa.table({"entry": pa.array(sorted(ids), pa.string())})),
        urls.store_list(store, addresses),
    ]


def find_marks(store: Store, documents: str, signatures: str, names: Sequence[str], url_fields: list[str]) -> list[str]:
    """The table of marks for a piece's named documents, if it has any."""
    ids, addresses = (store.column(name, "entry") for name in names)
    named = np.asarray(pc.is_in(store.column(documents, "id"), ids))
    if len(addresses):
        table = store.get(documents, ["fields"])
        for field in url_fields:
            named = named | urls.measure(table, store, field, names[1], None)["blocked"]
    if not named.any():
        return []
    marks = (
        store.get(signatures, ["bytes", "words", "normal", "exact", "minhash"])
        .filter(named)
        .filter(pc.field("bytes") > 0)
    )
    return [store.put("marks", marks, use_dictionary=False)] if len(marks) else []


def join_marks(store: Store, tables: Sequence[str]) -> str:
    return store.put("marks", pa.concat_tables(map(store.get, tables)), use_dictionary=False)


@functools.lru_cache(2)
def _index(store: Store, name: str, threshold: float) -> tuple[dict[str, Array], Array, Array]:
    """The marks, with the sorted bands of the long ones, and whose each is."""
    marks = dedup.signature_arrays(store.get(name))
    long = np.flatnonzero(marks["words"] >= dedup.MIN_WORDS)
    long = long[np.unique(marks["exact"][long, 0], return_index=True)[1]]
    bands = dedup.bands(marks["minhash"][long], threshold)
    order = bands.ravel().argsort()
    return marks, bands.ravel()[order], long[order // bands.shape[1]]


def matching(store: Store, signatures: pa.Table, name: str, threshold: float) -> Array:
    """Whether each document equals a mark, or is a near-duplicate of one."""
    (marks, bands, owners), ours = _index(store, name, threshold), dedup.signature_arrays(signatures)
    found = np.isin(ours["exact"].view("V16")[:, 0], marks["exact"].view("V16")[:, 0])
    long = np.flatnonzero(ours["words"] >= dedup.MIN_WORDS)
    for band in dedup.bands(ours["minhash"][long], threshold).T:
        rows, at, stop = long, np.searchsorted(bands, band), np.searchsorted(bands, band, side="right")
        while (undecided := (at < stop) & ~found[rows]).any():
            rows, at, stop = rows[undecided], at[undecided] + 1, stop[undecided]
            found[rows] = dedup.alike(ours["minhash"][rows], marks["minhash"][owners[at - 1]], threshold)
    return found


def exclude(store: Store, piece: Piece, signatures: str, marks: str, threshold: float) -> dict[str, Any]:
    """Store the piece's verdicts with the excluded documents dropped. An erased one has no text left."""
    assert piece.verdicts, "dedup follows filter"
    table, reasons = store.get(signatures), store.column(piece.verdicts, "reason")
    sizes = table["bytes"].to_numpy()
    found = (matching(store, table, marks, threshold) | (sizes == 0)) & np.asarray(reasons.is_null())
    return store_verdicts(store, pa.table({"reason": pc.if_else(found, REASON, reasons)}), sizes)
