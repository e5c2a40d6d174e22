"""Matrix products, with the bias and a ReLU, or the gradient of a ReLU or tanh, fused in.

Each works in tasks, which write separate blocks of the result. An element's value doesn't depend on its block.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from paceline.engine.codes import LOOK_AHEAD, Op
from paceline.engine.kernels.elementwise import FUNCTIONS
from paceline.engine.kernels.language import (
    Number,
    Pointer,
    Strip,
    Value,
    Variable,
    full,
    lesser,
    mul_add,
    scratch,
    span,
    strips,
    task,
    when,
    where,
)
from paceline.engine.kernels.processor import LANES

_GATES = (Op.GATE, Op.TANH_GRAD)


def _panels(start: Value, end: Value, width: int, spare: int | None) -> Iterator[list[Strip]]:
    """Whole panels of `width` columns, unless there are none, and then the `spare` columns of the last task."""
    if width:
        for j in span(start, end - (width - 1), width):
            yield [Strip(j + i, LANES) for i in range(0, width, LANES)]
    if spare:
        with when((end - start) % (width or spare + 1) != 0):
            counts = {i: spare - i for i in range(0, spare, LANES)}
            yield [Strip(end - spare + i, LANES, count if count < LANES else None) for i, count in counts.items()]


def _packed(b: Pointer, b_row: Value, depth: Number, panel: list[Strip], most: int) -> tuple[Pointer, int, list[Strip]]:
    """A copy of a panel. Rows that lie apart would evict each other from the cache."""
    width = len(panel) * LANES
    packed, places = scratch(most * width), [Strip(i, LANES) for i in range(0, width, LANES)]
    for k in span(0, depth):
        (b + ((k + LOOK_AHEAD) * b_row + panel[0].start)).prefetch()
        for place, strip in zip(places, panel, strict=True):
            (packed + k * width)[place] = (b + k * b_row)[strip]
    return packed, width, places


def _activated(x: Value, op: Op, gate: Pointer, strip: Strip) -> Value:
    if op == Op.MAX:
        return where(x < 0, 0, x)
    return FUNCTIONS[op](x, gate[strip], *[0] * (op == Op.GATE))


def matmul(
    out: Pointer,
    a: Pointer,
    b: Pointer,
    bias: Pointer,
    gate: Pointer,
    out_rows: Pointer,
    a_rows: Pointer,
    a_columns: Pointer,
    *numbers: Value,
    height: int,
    width: int,
    spare: int,
    has_bias: bool,
    is_deep: bool,
    pass_depth: int,
    packs: bool,
    prefetches: Literal["rows", "columns", None],
    activation: Op | None = None,
) -> None:
    """out = a @ b + bias for each matrix of a batch, where the rows of out and of b are contiguous.

    a[i, k] lies at `a_rows[i] + a_columns[k]`, and out[i] at `out_rows[i]`. So a may be the windows of an image.
    The tables end by repeating their last row, which is then worked out and stored more than once.
    """
    count, m, n, depth, b_row, out_step, a_step, b_step, task_matrices, task_rows, task_columns, across, down = numbers
    start, top = task() % across * task_columns, task() // across % down * task_rows
    earliest = task() // (across * down) * task_matrices

    def passes() -> Iterable[tuple[Number, Number]]:
        return ((k, lesser(k + pass_depth, depth)) for k in span(0, depth, pass_depth)) if is_deep else [(0, depth)]

    def tile(matrix: Value, i: Value, panel: list[Strip], first: Number, last: Number, *factor: Number) -> None:
        source, step, places = factor
        rows = [a + (matrix * a_step + a_rows[i + r]) for r in range(height)]
        biases = [bias[strip] if has_bias else full(0, LANES) for strip in panel]
        biases = [where(first == 0, x, 0) for x in biases] if is_deep else biases
        sums = [[*map(Variable, biases)] for _ in rows]
        if prefetches:
            later = a + (matrix * a_step + a_rows[i + LOOK_AHEAD - 1])
            for target, r in itertools.product([out, gate] if activation in _GATES else [out], range(height)):
                (target + (matrix * out_step + out_rows[i + r] + panel[0].start)).prefetch()
        for k in span(first, last):
            at = a_columns[k]
            if prefetches == "rows":  # first in the loop: further down, LLVM would spill the sums around it
                (later + at).prefetch(cache_level=2)
            elif prefetches == "columns":
                (rows[-1] + a_columns[k + LOOK_AHEAD]).prefetch()
            line = [(source + (k - first) * step)[place] for place in places]
            for row, totals in zip(rows, sums, strict=True):
                x = full(row[at], LANES)
                for y, total in zip(line, totals, strict=True):
                    total.value = mul_add(y, x, total.value)
        ends = [matrix * out_step + out_rows[i + r] for r in range(height)]
        cells = [
            (end, *cell) for end, totals in zip(ends, sums, strict=True) for cell in zip(panel, totals, strict=True)
        ]
        if is_deep:
            with when(first > 0):
                for end, strip, total in cells:
                    total.value += (out + end)[strip]
        if activation:
            with when(last == depth):
                for end, strip, total in cells:
                    total.value = _activated(total.value, activation, gate + end, strip)
        for end, strip, total in cells:
            (out + end)[strip] = total.value

    for matrix in span(earliest, lesser(earliest + task_matrices, count)):
        for first, last in passes():
            source = b + (matrix * b_step + first * b_row)
            for panel in _panels(start, lesser(start + task_columns, n), width, spare):
                factor = _packed(source, b_row, last - first, panel, pass_depth) if packs else (source, b_row, panel)
                for i in span(top, lesser(top + task_rows, m), height):
                    tile(matrix, i, panel, first, last, *factor)


def dots(out: Pointer, a: Pointer, b: Pointer, bias: Pointer, *numbers: Value) -> None:
    """out = a @ b + bias for a few rows of a, where those and the columns of b are contiguous."""
    m, n, depth, a_row, b_column, out_row, out_column, bias_row, bias_column, task_columns = numbers
    for j in span(task() * task_columns, lesser((task() + 1) * task_columns, n), 4):
        columns = [lesser(j + i, n - 1) for i in range(4)]  # those past the end repeat the last one
        for i in span(0, m):
            sums = [Variable(full(0, LANES)) for _ in columns]
            for strip in strips(depth):
                x = (a + i * a_row)[strip]
                for column, total in zip(columns, sums, strict=True):
                    total.value = mul_add(x, (b + column * b_column)[strip], total.value)
            totals = _totals([total.value for total in sums])
            for lane, column in enumerate(columns):
                out[i * out_row + column * out_column] = totals[lane] + bias[i * bias_row + column * bias_column]


def _totals(vectors: list[Value]) -> Value:
    """The sum of each vector, in one lane each. Pairs share their additions."""
    count = len(vectors)

    def paired(x: Value, y: Value) -> Value:
        return x.shuffle(range(0, 2 * count, 2), y) + x.shuffle(range(1, 2 * count, 2), y)

    while vectors[0].lanes > count:
        vectors = [low + high for low, high in map(Value.halves, vectors)]
    while len(vectors) > 1:
        vectors = [*map(paired, vectors[::2], vectors[1::2])]
    return vectors[0]
