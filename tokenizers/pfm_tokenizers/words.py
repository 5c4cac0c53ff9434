"""Encode a column of text by encoding each distinct word once."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

# A word is a run of spaces and what follows it, which is also where SentencePiece cuts.
WORD = " *[^ ]+| +"


def encode_by_word(texts: pa.Array, encode: Callable[[list[str]], pa.Array]) -> pa.Array:
    """What `encode` gives for each whole text, provided that no token spans two `WORD`s."""
    texts = texts.cast(pa.large_string())
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    space = np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]] == ord(" ")

    cut = np.zeros(len(space) + 1, bool)
    cut[1:-1] = space[1:] & ~space[:-1]
    cut[bounds - bounds[0]] = True
    cuts = np.flatnonzero(cut) + bounds[0]
    words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), data).dictionary_encode()

    ids = encode(words.dictionary.to_pylist()).take(words.indices)
    return pa.LargeListArray.from_arrays(ids.offsets.take(np.searchsorted(cuts, bounds)), ids.values)
