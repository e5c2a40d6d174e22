"""Transposing planes of four-byte elements."""

from typing import Any

from paceline.engine.kernels.language import Pointer, Strip, Value, lesser, span
from paceline.engine.kernels.processor import LANES

_LINE = 16  # elements in a cache line


def _transposed(rows: list[Value]) -> list[Value]:
    """Swaps the off-diagonal blocks of each size in turn."""
    count = len(rows)
    for size in (1 << bit for bit in range(count.bit_length() - 1)):
        upper = [count + k - size if k & size else k for k in range(count)]
        lower = [count + k if k & size else k + size for k in range(count)]
        rows = [rows[i & ~size].shuffle(lower if i & size else upper, rows[i | size]) for i in range(count)]
    return rows


def transpose(out: Pointer, x: Pointer, *numbers: Any, side: int) -> None:
    """Square by square, in bands of whole cache lines. Rows and columns are at least `side`: the last squares overlap.

    Takes the length and both strides of each outer dimension, and then of the rows and the columns.
    """
    if len(numbers) > 6:
        length, out_step, x_step, *rest = numbers
        for i in span(0, length):
            transpose(out + i * out_step, x + i * x_step, *rest, side=side)
        return
    rows, out_row, _, columns, _, x_column = numbers
    side = min(side, LANES)
    for band in span(0, rows, _LINE):
        for square_j in span(0, columns, side):
            for square_i in span(band, lesser(band + _LINE, rows), side):
                i, j = lesser(square_i, rows - side), lesser(square_j, columns - side)
                square = _transposed([x[Strip((j + k) * x_column + i, side)] for k in range(side)])
                for k, row in enumerate(square):
                    out[Strip((i + k) * out_row + j, side)] = row
