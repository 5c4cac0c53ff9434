"""What the compiled loops over rows of vectors need."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from pfm_core.shards.packing import Array

Function = TypeVar("Function", bound=Callable[..., Any])

LINE = 16  # numbers in a line of the CPU's cache


def aligned(values: Array) -> Array:
    """A copy that begins at a line of the cache, which halves the time of a loop over random rows."""
    room = np.empty(values.size + LINE, np.float32)
    copy = room[-room.ctypes.data // 4 % LINE :][: values.size].reshape(values.shape)
    copy[:] = values
    return copy


def loose_kernel(function: Function) -> Function:
    """It may reorder sums, and so use the vector units. It must take no views, whose counts the threads would share."""
    return cast(Function, numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")(function))


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Ask for `matrix[row, column]` ahead of its use. Rows are taken at random, so most of their cost is the wait."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(matrix)(context, builder, arguments[0])
        pointer = cgutils.get_item_pointer(context, builder, matrix, array, arguments[1:])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), *map(cgutils.int32_t, (1, 3, 1))])

    return numba.void(matrix, numba.intp, numba.intp), generate
