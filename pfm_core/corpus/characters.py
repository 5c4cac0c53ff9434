"""The kinds of characters, as tables for compiled kernels."""

import functools
import unicodedata

import numpy as np

from pfm_tokenizers.utf8 import Array, kernel

# LETTER includes digits and combining marks. An UNSPACED letter is of a script without spaces between words.
OTHER, SPACE, GARBLED, LETTER, UNSPACED = range(5)
_TABLE_SIZE = 0x20001  # the last entry stands for all later characters, which are mostly Han
_UNSPACED = [
    (0x0E00, 0x0FFF),  # Thai, Lao, Tibetan
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x3040, 0x30FF),  # kana
    (0x3400, 0xA4CF),  # Han, Yi
    (0xA980, 0xA9DF),  # Javanese
    (0xF900, 0xFAFF),  # Han
    (0x20000, 0x20000),
]


@functools.cache
def tables() -> tuple[Array, Array]:
    """Each character's kind, and its lower case."""
    characters = list(map(chr, range(_TABLE_SIZE)))
    categories = np.array(list(map(unicodedata.category, characters)))
    kinds = np.full(_TABLE_SIZE, OTHER, np.uint8)
    kinds[np.isin(categories.astype("U1"), ["L", "M", "N"])] = LETTER
    for first, last in _UNSPACED:
        script = kinds[first : last + 1]
        script[script == LETTER] = UNSPACED
    kinds[categories == "Cc"] = kinds[0xFFFD] = GARBLED
    kinds[list(map(str.isspace, characters))] = kinds[[0x200B, 0xFEFF]] = SPACE
    return kinds, np.array([ord(character.lower()[0]) for character in characters], np.uint32)


@kernel
def kind_of(code: int, kinds: Array) -> int:
    return int(kinds[min(code, len(kinds) - 1)])
