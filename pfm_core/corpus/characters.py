"""What compiled kernels need to walk the UTF-8 of an Arrow column."""

import functools
import unicodedata
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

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


def kernel(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, nogil=True)(function))


def utf8(texts: pa.Array) -> tuple[Array, Array]:
    """A column's bytes, and the offset of each text in them followed by the end of the last."""
    _, offsets, data = texts.cast(pa.large_string()).buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1].copy()
    data = np.frombuffer(data, np.uint8)
    data.flags.writeable = False  # or numba compiles once for each kind of buffer
    return data, bounds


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
def decode(data: Array, at: int) -> tuple[int, int]:
    """The character that starts at byte `at`, and where the next one starts."""
    lead: Any = np.int64(data[at])
    if lead < 0x80:
        return lead, at + 1
    length = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    code = lead & (0x7F >> length)
    for index in range(at + 1, at + length):
        code = code << 6 | data[index] & 0x3F
    return code, at + length


@kernel
def kind_of(code: int, kinds: Array) -> int:
    return int(kinds[min(code, len(kinds) - 1)])
