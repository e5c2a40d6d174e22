"""Gather and scatter along the middle axis of [outer, length, inner]. False means a bad index."""

import numpy as np

from paceline.engine.kernels.copying import copy_floats, copy_item
from paceline.engine.kernels.memory import Row, arguments, floats, inline, kernel, pointer
from paceline.engine.kernels.simd import LANES, load, splat, store


@inline
def _add_floats(target: int, source: int, count: int) -> None:
    zero, j = splat(0.0, LANES), 0
    while j + LANES <= count:
        store(floats(target), j, LANES, load(floats(target), j, LANES, zero) + load(floats(source), j, LANES, zero))
        j += LANES
    while j < count:
        floats(target)[j] += floats(source)[j]
        j += 1


@kernel
def gather(row: Row) -> bool:
    """out[i, k, j] = x[i, index[i, k, j], j], for items of `size` bytes."""
    out, x, index, size, outer, length, picks, inner = arguments(row, 8)
    at = 0
    for i in range(outer):
        for _ in range(picks):
            for j in range(inner):
                source = pointer(index, np.int64)[at]
                if not 0 <= source < length:
                    return False
                target, origin = out + at * size, x + ((i * length + source) * inner + j) * size
                if size % 16 == 0:
                    copy_floats(target, origin, size >> 2, 4)
                else:
                    copy_item(target, origin, size)
                at += 1
    return True


@kernel
def scatter(row: Row) -> bool:
    """out[i, index[i, k, j], j] = x[i, k, j], or += for items made of float32."""
    out, x, index, size, outer, length, picks, inner, adds = arguments(row, 9)
    at = 0
    for i in range(outer):
        for _ in range(picks):
            for j in range(inner):
                place = pointer(index, np.int64)[at]
                if not 0 <= place < length:
                    return False
                target, source = out + ((i * length + place) * inner + j) * size, x + at * size
                if adds:
                    _add_floats(target, source, size >> 2)
                else:
                    copy_item(target, source, size)
                at += 1
    return True
