"""Work on each distinct word of a column once. No tokenizer that we train looks across a word's end."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from pfm_tokenizers.utf8 import Array, buffers

_BEFORE_A_BLANKS_END = [0xC2, 0x9A, 0x80, 0x81]  # the last byte but one of any white space beyond ASCII


def split(texts: pa.Array) -> tuple[pa.Array, Array]:
    """All words, each with the spaces before it, as a dictionary array; and where each text's begin."""
    data, bounds = buffers(texts)
    data, bounds = data[bounds[0] : bounds[-1]], bounds - bounds[0]
    spaces = np.flatnonzero(data[2:] == ord(" ")) + 2
    after_text = (data[spaces - 1] > ord(" ")) & ~np.isin(data[spaces - 2], _BEFORE_A_BLANKS_END)
    is_cut = np.zeros(len(data) + 1, bool)
    is_cut[spaces[after_text]] = is_cut[bounds] = True
    cuts = np.flatnonzero(is_cut)
    words = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), pa.py_buffer(data))
    return words.dictionary_encode(), cuts.searchsorted(bounds)


def encode(plainly: Callable[[pa.Array], pa.Array], texts: pa.Array) -> pa.Array:
    words, firsts = split(texts)
    ids = plainly(words.dictionary).take(words.indices)
    return pa.LargeListArray.from_arrays(ids.offsets.to_numpy()[firsts], ids.values)
