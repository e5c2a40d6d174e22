"""Matrix products, with the bias and a ReLU, or the gradient of a ReLU or tanh, fused in.

Each works in tasks, which write separate blocks of the result. An element's value doesn't depend on its block.
"""

import functools
from typing import Any

import numpy as np

from paceline.engine.codes import TILE_ROWS, Epilogue
from paceline.engine.kernels.memory import Row, arguments, floats, inline, kernel, pointer, scratch
from paceline.engine.kernels.simd import LANES, TILE_COLUMNS, Vector, load, mul_add, splat, store, total, where

_DEPTH = 256  # rows of b in one pass, so that a panel of it stays in the cache
_PANEL_BYTES = 4 * _DEPTH * TILE_COLUMNS
_DOUBLE, _QUADRUPLE = 2 * LANES, 4 * LANES


@inline
def _finish(sums: Vector, out: int, gate: int, at: int, count: int, epilogue: int, onto: bool) -> Vector:
    if onto:
        sums = sums + load(floats(out), at, count, sums)
    if epilogue == Epilogue.RELU:
        return where(sums < 0.0, 0.0, sums)
    if epilogue == Epilogue.NONE:
        return sums
    y = load(floats(gate), at, count, sums)
    return where(y <= 0.0, 0.0, sums) if epilogue == Epilogue.GATE else sums * (1.0 - y * y)


@functools.cache
def _panel_kernel(height: int, width: int) -> Any:
    """A kernel for `width` columns of the result, `height` rows at a time. The narrowest may find fewer left."""

    @kernel
    def panel(row: Row, b: int, b_row: int, top: int, bottom: int, j: int, first: int, last: int) -> None:
        out, a, _, bias, gate, out_rows, a_rows, a_columns, _, n, depth, _, has_bias, _, _, epilogue = arguments(
            row, 16
        )
        count = width if width > LANES else n - j
        zero, target, mask = splat(0.0, width), out + 4 * j, gate + 4 * j
        onto = first > 0
        has_bias = has_bias and not onto
        if last < depth:
            epilogue = Epilogue.NONE.value
        for i in range(top, bottom, height):
            # The tables end by repeating their last row, which is then worked out and stored more than once.
            starts, ends = pointer(a_rows + 8 * i, np.int64), pointer(out_rows + 8 * i, np.int64)
            a0, a1, a2 = floats(a + 4 * starts[0]), floats(a + 4 * starts[1]), floats(a + 4 * starts[2])
            a3, a4, a5 = floats(a + 4 * starts[3]), floats(a + 4 * starts[4]), floats(a + 4 * starts[5])
            c0 = c1 = c2 = c3 = c4 = c5 = load(floats(bias), j, count, zero) if has_bias else zero
            for k in range(first, last):
                y, at = load(floats(b), (k - first) * b_row, count, zero), pointer(a_columns, np.int64)[k]
                c0, c1, c2 = mul_add(y, a0[at], c0), mul_add(y, a1[at], c1), mul_add(y, a2[at], c2)
                c3, c4, c5 = mul_add(y, a3[at], c3), mul_add(y, a4[at], c4), mul_add(y, a5[at], c5)
            e0, e1, e2, e3, e4, e5 = ends[0], ends[1], ends[2], ends[3], ends[4], ends[5]
            if onto or epilogue != Epilogue.NONE:
                c0 = _finish(c0, target, mask, e0, count, epilogue, onto)
                c1 = _finish(c1, target, mask, e1, count, epilogue, onto)
                c2 = _finish(c2, target, mask, e2, count, epilogue, onto)
                c3 = _finish(c3, target, mask, e3, count, epilogue, onto)
                c4 = _finish(c4, target, mask, e4, count, epilogue, onto)
                c5 = _finish(c5, target, mask, e5, count, epilogue, onto)
            store(floats(target), e0, count, c0)
            store(floats(target), e1, count, c1)
            if height > 2:  # otherwise these sums are compiled away
                store(floats(target), e2, count, c2)
                store(floats(target), e3, count, c3)
                store(floats(target), e4, count, c4)
                store(floats(target), e5, count, c5)

    return panel


_wide_panel = _panel_kernel(TILE_ROWS, TILE_COLUMNS)
_medium_panel = _panel_kernel(TILE_ROWS, _DOUBLE)
_narrow_panel = _panel_kernel(TILE_ROWS, LANES)
_flat_panel = _panel_kernel(2, _QUADRUPLE)


@kernel
def _block(row: Row, b: int, b_row: int, top: int, bottom: int, j: int, end: int, first: int, last: int) -> None:
    packed, zero = scratch(_PANEL_BYTES), splat(0.0, TILE_COLUMNS)
    while j < end:
        panel = b + 4 * (first * b_row + j)
        if bottom - top <= 2 and j + _QUADRUPLE <= end:
            _flat_panel(row, panel, b_row, top, bottom, j, first, last)
            j += _QUADRUPLE
        elif j + TILE_COLUMNS <= end:
            step = b_row
            if b_row > 64 and bottom - top > 2 * TILE_ROWS:  # rows so far apart would evict each other from the cache
                for k in range(last - first):
                    line = load(floats(panel), k * b_row, TILE_COLUMNS, zero)
                    store(floats(packed), k * TILE_COLUMNS, TILE_COLUMNS, line)
                panel, step = packed, TILE_COLUMNS
            _wide_panel(row, panel, step, top, bottom, j, first, last)
            j += TILE_COLUMNS
        elif j + _DOUBLE <= end:
            _medium_panel(row, panel, b_row, top, bottom, j, first, last)
            j += _DOUBLE
        else:
            _narrow_panel(row, panel, b_row, top, bottom, j, first, last)
            j += LANES


@kernel
def matmul(row: Row, task: int) -> None:
    """out = a @ b + bias, where the rows of out and of b are contiguous.

    a[i, k] lies at `a_rows[i] + a_columns[k]`, and out[i] at `out_rows[i]`. So a may be the windows of an image.
    """
    _, _, b, _, _, _, _, _, m, n, depth, b_row, _, task_rows, task_columns = arguments(row, 15)
    down, across = divmod(task, (n + task_columns - 1) // task_columns) if task else (0, 0)
    top, start = down * task_rows, across * task_columns
    bottom, end = min(top + task_rows, m), min(start + task_columns, n)
    spare = (bottom - top) % TILE_ROWS
    middle = bottom - spare if spare <= 2 else bottom
    for first in range(0, depth, _DEPTH):
        last = min(first + _DEPTH, depth)
        if top < middle:
            _block(row, b, b_row, top, middle, start, end, first, last)
        if middle < bottom:
            _block(row, b, b_row, middle, bottom, start, end, first, last)


@inline
def _four_dots(x: int, columns: tuple[int, ...], k: int, count: int, sums: tuple[Vector, ...]) -> tuple[Vector, ...]:
    zero = splat(0.0, LANES)
    shared = load(floats(x), k, count, zero)
    return (
        mul_add(shared, load(floats(columns[0]), k, count, zero), sums[0]),
        mul_add(shared, load(floats(columns[1]), k, count, zero), sums[1]),
        mul_add(shared, load(floats(columns[2]), k, count, zero), sums[2]),
        mul_add(shared, load(floats(columns[3]), k, count, zero), sums[3]),
    )


@kernel
def dots(row: Row, task: int) -> None:
    """out = a @ b + bias for a few rows of a, where those and the columns of b are contiguous."""
    out, a, b, bias, m, n, depth, a_row, b_column, out_row, out_column, bias_row, bias_column, task_columns = arguments(
        row, 14
    )
    zero, whole = splat(0.0, LANES), depth - depth % LANES
    for j in range(task * task_columns, min((task + 1) * task_columns, n), 4):
        left = n - 1 - j  # columns past the end repeat the last one
        j1, j2, j3 = j + min(1, left), j + min(2, left), j + min(3, left)
        columns = b + 4 * j * b_column, b + 4 * j1 * b_column, b + 4 * j2 * b_column, b + 4 * j3 * b_column
        for i in range(m):
            x, sums = a + 4 * i * a_row, (zero, zero, zero, zero)
            for k in range(0, whole, LANES):
                sums = _four_dots(x, columns, k, LANES, sums)
            s0, s1, s2, s3 = _four_dots(x, columns, whole, depth - whole, sums) if whole < depth else sums
            target, addend = floats(out + 4 * i * out_row), floats(bias + 4 * i * bias_row)
            target[j * out_column] = total(s0) + addend[j * bias_column]
            target[j1 * out_column] = total(s1) + addend[j1 * bias_column]
            target[j2 * out_column] = total(s2) + addend[j2 * bias_column]
            target[j3 * out_column] = total(s3) + addend[j3 * bias_column]
