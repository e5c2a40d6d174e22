"""Reductions and sorting along the middle axis of a contiguous [outer, length, inner] array."""

import math

import numpy as np

from paceline.engine.codes import Dtype, Op
from paceline.engine.kernels.elementwise import apply_exact
from paceline.engine.kernels.maths import maximum
from paceline.engine.kernels.memory import Pointer, Row, arguments, floats, inline, kernel, pointer
from paceline.engine.kernels.simd import LANES, Vector, largest, load, mul_add, splat, store, total, where

_WIDE = 4 * LANES
_BLOCK = 64  # terms added in float32 before a partial sum is set aside, to bound the rounding error


@inline
def _accumulate(op: int, running: Vector, x: Vector) -> Vector:
    """`MUL` sums squares, and `MIN` keeps the largest negative."""
    if op == Op.ADD:
        return running + x
    if op == Op.MUL:
        return mul_add(x, x, running)
    return maximum(running, x if op == Op.MAX else -x)


@kernel
def reduce_floats(row: Row) -> None:
    out, x, op, outer, length, inner = arguments(row, 6)
    sums = op == Op.ADD or op == Op.MUL
    sign = -1.0 if op == Op.MIN else 1.0
    start = 0.0 if sums else -math.inf
    for i in range(outer):
        source, target = floats(x + 4 * i * length * inner), floats(out + 4 * i * inner)
        if inner == 1:
            set_aside, j = start, 0
            while j + _WIDE <= length:
                wide, end = splat(start, _WIDE), min(length - _WIDE + 1, j + _BLOCK * _WIDE)
                while j < end:
                    wide = _accumulate(op, wide, load(source, j, _WIDE, wide))
                    j += _WIDE
                set_aside = set_aside + total(wide) if sums else apply_exact(Op.MAX, set_aside, largest(wide), 0.0)
            running, padding = splat(start if sums else set_aside, LANES), splat(sign * start, LANES)
            while j < length:
                running = _accumulate(op, running, load(source, j, length - j, padding))
                j += LANES
            target[0] = set_aside + total(running) if sums else sign * largest(running)
        else:
            for j in range(0, inner, _WIDE):
                columns = finished = empty = splat(start, _WIDE)
                for k in range(length):
                    columns = _accumulate(op, columns, load(source, k * inner + j, inner - j, empty))
                    if sums and k % _BLOCK == _BLOCK - 1:
                        finished, columns = finished + columns, empty
                store(target, j, inner - j, finished + columns if sums else columns * sign)


@kernel
def _fold(target: Pointer, source: Pointer, op: int, outer: int, length: int, inner: int) -> None:
    for i in range(outer):
        for j in range(inner):
            result = source[i * length * inner + j]
            for k in range(1, length):
                result = apply_exact(op, result, source[(i * length + k) * inner + j], result)
            target[i * inner + j] = result


@kernel
def reduce_exact(row: Row) -> None:
    out, x, op, outer, length, inner, dtype = arguments(row, 7)
    if dtype == Dtype.INT64:
        _fold(pointer(out, np.int64), pointer(x, np.int64), op, outer, length, inner)
    else:
        _fold(pointer(out, np.float64), pointer(x, np.float64), op, outer, length, inner)


@kernel
def arg_extreme(row: Row) -> None:
    """The first position of the largest or smallest element. As in PyTorch, NaN wins either way."""
    out, x, op, outer, length, inner = arguments(row, 6)
    for i in range(outer):
        for j in range(inner):
            source = floats(x + 4 * (i * length * inner + j))
            best, position = source[0], 0
            for k in range(1, length):
                value = source[k * inner]
                if best == best and not (value <= best if op == Op.MAX else value >= best):
                    best, position = value, k
            pointer(out, np.int64)[i * inner + j] = position


@kernel
def sort(row: Row) -> None:
    """A stable sort of short rows, NaN last: each element goes to the count of those before it."""
    values, indices, x, rows, length = arguments(row, 5)
    zero, never = splat(0.0, LANES), splat(math.nan, LANES)
    for i in range(rows):
        source = floats(x + 4 * i * length)
        target, positions = floats(values + 4 * i * length), pointer(indices + 8 * i * length, np.int64)
        last = length
        for j in range(length - 1, -1, -1):
            value = source[j]
            if value != value:
                rank = last = last - 1
            else:
                before = zero
                for k in range(0, j, LANES):
                    before = where(load(source, k, j - k, never) <= value, before + 1.0, before)
                for k in range(j, length, LANES):
                    before = where(load(source, k, length - k, never) < value, before + 1.0, before)
                rank = np.int64(total(before))
            target[rank], positions[rank] = value, j


@kernel
def all_true(row: Row) -> bool:
    x, count = arguments(row, 2)
    flags, result = pointer(x, np.uint8), True
    for i in range(count):
        result &= flags[i] != 0
    return result
