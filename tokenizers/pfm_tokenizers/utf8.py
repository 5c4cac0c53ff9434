"""What compiled kernels need to walk the UTF-8 of an Arrow column."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it spreads a number over the high bits


def kernel(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, nogil=True)(function))


def buffers(texts: pa.Array) -> tuple[Array, Array]:
    """A column's bytes, and the offset of each text in them followed by the end of the last."""
    texts = texts.cast(pa.large_string())
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1].copy()
    data = np.frombuffer(data, np.uint8)
    data.flags.writeable = False  # or numba compiles once for each kind of buffer
    return data, bounds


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
