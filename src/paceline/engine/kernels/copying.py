"""Moving elements between layouts and dtypes."""

import numpy as np

from paceline.engine.codes import Dtype
from paceline.engine.kernels.memory import Pointer, Row, arguments, copy_bytes, floats, inline, kernel, pointer
from paceline.engine.kernels.simd import LANES, load, splat, store, transpose_square

_LINE = 16  # floats in a cache line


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


@inline
def copy_floats(target: int, source: int, count: int, step: int) -> None:
    """With a `step` of 0, repeats the first."""
    first, j = splat(floats(source)[0], LANES), 0
    while j < count:
        store(floats(target), j, count - j, load(floats(source), j, count - j, first) if step else first)
        j += LANES


@inline
def _transpose(out: int, x: int, rows: int, columns: int, out_row: int, x_column: int) -> None:
    """Square by square, in bands of whole cache lines. Both sides are at least `LANES`: the last squares overlap."""
    for band in range(0, rows, _LINE):
        for square_j in range(0, columns, LANES):
            for square_i in range(band, min(band + _LINE, rows), LANES):
                i, j = min(square_i, rows - LANES), min(square_j, columns - LANES)
                target, source = floats(out + i * out_row + 4 * j), floats(x + j * x_column + 4 * i)
                transpose_square(target, out_row >> 2, source, x_column >> 2)


@inline
def _copy_strided(target: int, source: int, size: int, count: int, target_step: int, source_step: int) -> None:
    for j in range(count):
        copy_bytes(target + j * target_step, source + j * source_step, size)


@kernel
def _copy_plane(row: Row, out: int, x: int) -> None:
    size, _, _, rows, columns, _, _, out_row, out_step, _, _, x_row, x_step = arguments(row, 15)[2:]
    if size == out_step == x_row == 4 and x_step > 4 and min(rows, columns) >= LANES:
        return _transpose(out, x, rows, columns, out_row, x_step)
    for i in range(rows):
        target, source = out + i * out_row, x + i * x_row
        if size == out_step == 4 and (x_step == 4 or x_step == 0):
            copy_floats(target, source, columns, x_step)
        elif size == out_step == x_step:
            copy_bytes(target, source, columns * size)
        elif size == 4:
            _copy_strided(target, source, 4, columns, out_step, x_step)
        elif size == 1:
            _copy_strided(target, source, 1, columns, out_step, x_step)
        else:
            for j in range(columns):
                copy_item(target + j * out_step, source + j * x_step, size)


@kernel
def copy(row: Row) -> None:
    """A strided copy over four dimensions. Steps are in bytes."""
    out, x, _, blocks, planes, _, _, out_block, out_plane, _, _, x_block, x_plane = arguments(row, 13)
    for block in range(blocks):
        for plane in range(planes):
            _copy_plane(row, out + block * out_block + plane * out_plane, x + block * x_block + plane * x_plane)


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
        elif to == Dtype.INT64:
            _cast(pointer(out, np.int64), floats(x), count)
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
