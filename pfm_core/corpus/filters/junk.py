"""The signals that tell junk in any language."""

import numpy as np
import pyarrow as pa

from pfm_core.corpus import characters
from pfm_core.corpus.characters import GARBLED, LETTER, SPACE, UNSPACED, kind_of
from pfm_tokenizers.utf8 import GOLDEN, Array, buffers, decode, kernel

_BLOCK = 16384  # bytes within which a repeat is noticed
_SLOT_BITS = 18


def measure(documents: pa.Table) -> dict[str, Array]:
    """`letters` and `garbled` are shares of the `visible` characters; `variety` is that of new 8-byte runs."""
    data, bounds = buffers(documents["text"].combine_chunks())
    counts = _count_kinds(data, bounds, characters.tables()[0])
    visible, letters = counts.sum(axis=1) - counts[:, SPACE], counts[:, LETTER:].sum(axis=1)
    return {
        "bytes": np.diff(bounds),
        "visible": visible,
        "letters": letters / np.maximum(visible, 1),
        "unspaced": counts[:, UNSPACED] / np.maximum(letters, 1),
        "garbled": counts[:, GARBLED] / np.maximum(visible, 1),
        "variety": _variety(data, bounds),
    }


@kernel
def _count_kinds(data: Array, bounds: Array, kinds: Array) -> Array:
    counts = np.zeros((len(bounds) - 1, 5), np.int64)
    for row in range(len(counts)):
        at = bounds[row]
        while at < bounds[row + 1]:
            code, at = decode(data, at)
            counts[row, kind_of(code, kinds)] += 1
    return counts


@kernel
def _variety(data: Array, bounds: Array) -> Array:
    variety = np.ones(len(bounds) - 1)
    last_seen = np.zeros(1 << _SLOT_BITS, np.uint32)  # the block in which a run's hash last occurred
    block = 0
    for row in range(len(variety)):
        run, new, total = np.uint64(0), 0, 0
        for at in range(bounds[row], bounds[row + 1]):
            if data[at] == 32 and run & np.uint64(0xFF) == 32:  # padding and indentation are not repetition
                continue
            block += total % _BLOCK == 0
            run = run << np.uint64(8) | np.uint64(data[at])
            slot = run * GOLDEN >> np.uint64(64 - _SLOT_BITS)
            new += last_seen[slot] != block
            last_seen[slot] = block
            total += 1
        if total:
            variety[row] = new / total
    return variety
