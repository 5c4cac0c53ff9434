"""Counts of words, and of pairs of them."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from pfm_core.counting.chunks import Chunk, partitioned
from pfm_core.shards.packing import Array

PAIR = np.dtype([("first", np.int32), ("second", np.int32), ("count", np.float32)])


def word_counts(chunk: Chunk, vocab_size: int) -> Array:
    return np.bincount(chunk.read()[0], minlength=vocab_size)


def summed(parts: Sequence[Array]) -> Array:
    """Each distinct pair once."""
    pairs = np.concatenate(parts)
    return _distinct(pairs["first"], pairs["second"], pairs["count"])


def _distinct(firsts: Array, seconds: Array, counts: Array) -> Array:
    shape = [int(each.max(initial=0)) + 1 for each in (firsts, seconds)]
    matrix = sparse.coo_array((counts.astype(float), (firsts, seconds)), shape).tocsr().tocoo()
    return np.rec.fromarrays([*matrix.coords, matrix.data], PAIR).view(PAIR, np.ndarray)


def _spread(pairs: Array, partitions: int) -> list[Array]:
    return partitioned(pairs, pairs["first"] + pairs["second"], partitions)


def neighbours(chunk: Chunk, partitions: int) -> list[Array]:
    """How often each word directly follows each other."""
    ids, documents, _ = chunk.read()
    together = documents[1:] == documents[:-1]
    return _spread(_distinct(ids[:-1][together], ids[1:][together], np.ones(together.sum())), partitions)


def co_occurrences(chunk: Chunk, window: int, unknown_id: int, partitions: int) -> list[Array]:
    """Two known words count 1 / d for each time that they stand d apart. The smaller id comes first."""
    ids, documents, _ = chunk.read()
    ids, documents, found = ids[ids != unknown_id], documents[ids != unknown_id], []
    for distance in range(1, window + 1):
        together = documents[distance:] == documents[:-distance]
        left, right = ids[:-distance][together], ids[distance:][together]
        found.append((np.minimum(left, right), np.maximum(left, right), np.full(len(left), 1 / distance, np.float32)))
    return _spread(_distinct(*map(np.concatenate, zip(*found, strict=True))), partitions)
