"""Find the documents that share an n-gram with an evaluation task (Brown et al., 2020, appendix C)."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.corpus.filters.verdicts import store_verdicts
from pfm_core.corpus.readers import Options, Span, Text, Unreadable, read_span
from pfm_core.corpus.signatures import gram_hashes
from pfm_core.corpus.splits import kept_documents, of_split
from pfm_core.errors import Mistake
from pfm_core.files import File
from pfm_core.pieces import Piece, Store
from pfm_tokenizers.utf8 import Array

_SHORTEST = 8  # words; a shorter text turns up by chance
_SIEVE_BITS = 26


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)
    elif isinstance(value, str | Text):
        yield value if isinstance(value, str) else value.text


def index_task(store: Store, file: File, n: int) -> str:
    """Store the n-grams of every string in a task's file, whatever its layout."""
    strings: list[str] = []
    for position, record in read_span(Span(file), Options(header=False)):
        if isinstance(record, Unreadable):
            raise Mistake(f"dedup.decontaminate: {file.url}:{position or 1}: {record.cause}.")
        strings += _strings(record)
    return index_examples(store, [strings], n)


def index_examples(store: Store, examples: Sequence[Sequence[str]], n: int) -> str:
    """Store the n-grams of each example's strings, with the example that owns them. A shorter string is one n-gram."""
    texts, grams = pa.array([string for each in examples for string in each], pa.large_string()), []
    owners = np.repeat(np.arange(len(examples)), list(map(len, examples)))
    words = np.minimum(np.bincount(gram_hashes(texts, 1)[1], minlength=len(texts)), n)
    for length in range(min(_SHORTEST, n), n + 1):
        hashes, rows = gram_hashes(texts.filter(words == length), length)
        found = pa.table({"n": np.full(len(hashes), length), "hash": hashes, "owner": owners[words == length][rows]})
        grams.append(found.group_by(found.column_names, use_threads=False).aggregate([]))
    return store.put("grams", pa.concat_tables(grams), use_dictionary=False)


@functools.lru_cache(1)
def _load(store: Store, tasks: tuple[str, ...]) -> tuple[list[int], list[Array], Array]:
    """The lengths in use, each task's hashes, and a sieve that rules out most other hashes at a glance."""
    tables = [store.get(task) for task in tasks]
    hashes = [np.sort(table["hash"].to_numpy()) for table in tables]
    sieve = np.zeros(1 << _SIEVE_BITS, bool)
    sieve[np.concatenate(hashes) >> np.uint64(64 - _SIEVE_BITS)] = True
    return sorted({n for table in tables for n in table["n"].unique().to_pylist()}), hashes, sieve


def _sieved(texts: pa.Array, n: int, sieve: Array) -> tuple[Array, Array]:
    grams, rows = gram_hashes(texts, n)
    likely = sieve[grams >> np.uint64(64 - _SIEVE_BITS)]
    return grams[likely], rows[likely]


def overlapping(store: Store, piece: Piece, task: str) -> list[int]:
    """The examples that share an n-gram with the piece's training documents."""
    (lengths, _, sieve), index = _load(store, (task,)), store.get(task)
    texts = of_split(kept_documents(store, piece), "train")["text"].combine_chunks()
    grams = np.concatenate([np.zeros(0, np.uint64), *(_sieved(texts, n, sieve)[0] for n in lengths)])
    return list(index["owner"].filter(pc.is_in(index["hash"], pa.array(grams))).unique().to_pylist())


def decontaminate(store: Store, piece: Piece, tasks: Sequence[str]) -> dict[str, Any]:
    """Store the piece's verdicts with the contaminated documents dropped, and count each task's `hits`."""
    assert piece.verdicts, "dedup follows filter"
    lengths, hashes, sieve = _load(store, tuple(tasks))
    texts, reasons = store.column(piece.documents, "text"), store.column(piece.verdicts, "reason")
    kept = np.flatnonzero(reasons.is_null())
    hits = np.zeros((len(tasks), piece.rows), bool)
    for n in lengths:
        grams, rows = _sieved(texts.take(kept), n, sieve)
        for task, theirs in zip(hits, hashes, strict=True):
            shared = np.searchsorted(theirs, grams) < np.searchsorted(theirs, grams, side="right")
            task[kept[rows[shared]]] = True
    verdicts = pa.array(np.where(hits.any(axis=0), "contaminated", np.asarray(reasons)), pa.string())
    sizes = np.asarray(pc.binary_length(texts))
    return store_verdicts(store, pa.table({"reason": verdicts}), sizes) | {"hits": hits.sum(axis=1).tolist()}
