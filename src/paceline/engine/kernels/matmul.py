"""Matrix products for small networks, with the bias and a ReLU or its gradient fused in."""

from typing import Any

from paceline.engine.codes import Epilogue
from paceline.engine.kernels.memory import Row, arguments, floats, inline, kernel
from paceline.engine.kernels.simd import LANES, REGISTERS, Vector, load, mul_add, splat, store, total, where

_ROWS = 6
_WIDE = LANES * REGISTERS // 8  # six such sums and one row of b fill the registers
_DEPTH = 256  # rows of b in one pass, so that a panel of it stays in the cache


@inline
def _finish(sums: Vector, out: int, gate: int, at: int, count: int, epilogue: int, onto: bool) -> None:
    if onto:
        sums = sums + load(floats(out), at, count, sums)
    if epilogue == Epilogue.RELU:
        sums = where(sums < 0.0, 0.0, sums)
    elif epilogue == Epilogue.GATE:
        sums = where(load(floats(gate), at, count, sums) <= 0.0, 0.0, sums)
    store(floats(out), at, count, sums)


def _panel_kernel(width: int, whole: bool) -> Any:
    """A kernel for `width` columns of the result. Unless `whole`, fewer may be left."""

    @kernel
    def panel(row: Row, j: int, first: int, last: int) -> None:
        out, a, b, bias, gate, m, n, depth, a_row, a_column, b_row, has_bias, epilogue = arguments(row, 13)
        count = width if whole else n - j
        zero = splat(0.0, width)
        start = load(floats(bias), j, count, zero) if has_bias and first == 0 else zero
        if last < depth:
            epilogue = Epilogue.NONE.value
        for i in range(0, m, _ROWS):
            # Past the end of a, its last row is worked out again and dropped.
            left = m - 1 - i
            a0 = floats(a + 4 * i * a_row)
            r1, r2, r3 = min(1, left) * a_row, min(2, left) * a_row, min(3, left) * a_row
            r4, r5 = min(4, left) * a_row, min(5, left) * a_row
            c0 = c1 = c2 = c3 = c4 = c5 = start
            for k in range(first, last):
                y, at = load(floats(b), k * b_row + j, count, zero), k * a_column
                c0, c1, c2 = mul_add(y, a0[at], c0), mul_add(y, a0[at + r1], c1), mul_add(y, a0[at + r2], c2)
                c3, c4, c5 = mul_add(y, a0[at + r3], c3), mul_add(y, a0[at + r4], c4), mul_add(y, a0[at + r5], c5)
            at, onto = i * n + j, first > 0
            _finish(c0, out, gate, at, count, epilogue, onto)
            if left >= 1:
                _finish(c1, out, gate, at + n, count, epilogue, onto)
            if left >= 2:
                _finish(c2, out, gate, at + 2 * n, count, epilogue, onto)
            if left >= 3:
                _finish(c3, out, gate, at + 3 * n, count, epilogue, onto)
            if left >= 4:
                _finish(c4, out, gate, at + 4 * n, count, epilogue, onto)
            if left >= 5:
                _finish(c5, out, gate, at + 5 * n, count, epilogue, onto)

    return panel


_wide_panel = _panel_kernel(_WIDE, whole=True)
_narrow_panel = _panel_kernel(LANES, whole=False)


@kernel
def matmul(row: Row) -> None:
    """out = a @ b + bias, where a has any strides and the rows of b are contiguous."""
    n, depth = arguments(row, 8)[6:]
    for first in range(0, depth, _DEPTH):
        last, j = min(first + _DEPTH, depth), 0
        while j + _WIDE <= n:
            _wide_panel(row, j, first, last)
            j += _WIDE
        while j < n:
            _narrow_panel(row, j, first, last)
            j += LANES


@kernel
def dots(row: Row) -> None:
    """The same for a thin result, where the rows of a and the columns of b are contiguous."""
    out, a, b, bias, m, n, depth, a_row, b_column, has_bias = arguments(row, 10)
    zero = splat(0.0, LANES)
    for j in range(n):
        y = floats(b + 4 * j * b_column)
        for i in range(m):
            x, sums, k = floats(a + 4 * i * a_row), zero, 0
            while k < depth:
                sums = mul_add(load(x, k, depth - k, zero), load(y, k, depth - k, zero), sums)
                k += LANES
            floats(out)[i * n + j] = total(sums) + floats(bias)[j] if has_bias else total(sums)
