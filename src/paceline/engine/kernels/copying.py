"""Moving elements between layouts and dtypes."""

import numpy as np

from paceline.engine.codes import Dtype
from paceline.engine.kernels.memory import Pointer, Row, arguments, copy_bytes, floats, inline, kernel, pointer
from paceline.engine.kernels.simd import LANES, load, splat, store, transpose_square


@inline
def copy_item(target: int, source: int, size: int) -> None:
    if size == 4:
        copy_bytes(target, source, 4)
    elif size == 8:
        copy_bytes(target, source, 8)
    elif size == 1:
        copy_bytes(target, source, 1)
    else:
        copy_bytes(target, source, size)


@kernel
def copy(row: Row) -> None:
    """A strided copy over three dimensions. Steps are in bytes."""
    out, x, size, planes, rows, columns, out_plane, out_row, out_step, x_plane, x_row, x_step = arguments(row, 12)
    for plane in range(planes):
        for i in range(rows):
            target, source = out + plane * out_plane + i * out_row, x + plane * x_plane + i * x_row
            if size == 4 and out_step == 4 and (x_step == 4 or x_step == 0):
                first = splat(floats(source)[0], LANES)
                j = 0
                while j < columns:
                    vector = load(floats(source), j, columns - j, first) if x_step else first
                    store(floats(target), j, columns - j, vector)
                    j += LANES
            elif out_step == size and x_step == size:
                copy_bytes(target, source, columns * size)
            else:
                for j in range(columns):
                    copy_item(target + j * out_step, source + j * x_step, size)


@kernel
def transpose(row: Row) -> None:
    """out[j, i] = x[i, j] for float32, with both sides at least `LANES`. Steps are in elements."""
    out, x, rows, columns, out_step, x_step = arguments(row, 6)
    for block_i in range(0, rows, LANES):
        for block_j in range(0, columns, LANES):
            i, j = min(block_i, rows - LANES), min(block_j, columns - LANES)  # the last blocks overlap
            target, source = floats(out + 4 * (j * out_step + i)), floats(x + 4 * (i * x_step + j))
            transpose_square(target, out_step, source, x_step)


@kernel
def _cast(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@kernel
def convert(row: Row) -> None:
    """The conversions that `lowering.algebra.convert` composes all others from."""
    out, x, count, to, origin = arguments(row, 5)
    if origin == Dtype.FLOAT32:
        if to == Dtype.BOOL:
            for i in range(count):
                pointer(out, np.uint8)[i] = floats(x)[i] != 0
        else:
            _cast(pointer(out, np.float64), floats(x), count)
    elif to == Dtype.FLOAT32:
        if origin == Dtype.FLOAT64:
            _cast(floats(out), pointer(x, np.float64), count)
        elif origin == Dtype.INT64:
            _cast(floats(out), pointer(x, np.int64), count)
        else:
            _cast(floats(out), pointer(x, np.uint8), count)
    elif to == Dtype.FLOAT64:
        _cast(pointer(out, np.float64), pointer(x, np.int64), count)
    elif origin == Dtype.FLOAT64:
        _cast(pointer(out, np.int64), pointer(x, np.float64), count)
    elif origin == Dtype.INT32:
        _cast(pointer(out, np.int64), pointer(x, np.int32), count)
    elif origin == Dtype.INT16:
        _cast(pointer(out, np.int64), pointer(x, np.int16), count)
    elif origin == Dtype.INT8:
        _cast(pointer(out, np.int64), pointer(x, np.int8), count)
    else:
        _cast(pointer(out, np.int64), pointer(x, np.uint8), count)
