"""The kernel for element-wise formulas and their reductions, over any number of strided dimensions."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from paceline.engine.codes import Loop, Op
from paceline.engine.kernels import language, maths
from paceline.engine.kernels.language import (
    Number,
    Pointer,
    Value,
    Variable,
    absolute,
    full,
    lesser,
    mul_add,
    span,
    strips,
    task,
    where,
)
from paceline.engine.kernels.processor import LANES

_BLOCK = 64  # vectors in a long sum that are added before a partial sum is set aside, to bound the rounding error


def _huber(x: Value, y: Value, delta: Value) -> Value:
    error = absolute(x - y)
    near = where(delta < error, delta, error)
    return near * mul_add(near, -0.5, error)


FUNCTIONS: dict[Op, Callable[..., Value]] = {
    Op.ADD: lambda x, y: x + y,
    Op.SUB: lambda x, y: x - y,
    Op.MUL: lambda x, y: x * y,
    Op.MIN: maths.minimum,
    Op.MAX: maths.maximum,
    Op.EQ: lambda x, y: where(x == y, 1, 0, x.dtype),
    Op.NE: lambda x, y: where(x != y, 1, 0, x.dtype),
    Op.LT: lambda x, y: where(x < y, 1, 0, x.dtype),
    Op.LE: lambda x, y: where(x <= y, 1, 0, x.dtype),
    Op.WHERE: lambda x, y, z: where(x != 0, y, z),
    Op.DIV: lambda x, y: x / y,
    Op.SQRT: language.sqrt,
    Op.ABS: absolute,
    Op.CLAMP: lambda x, low, high: maths.minimum(maths.maximum(x, low), high),
    Op.MUL_ADD: mul_add,
    Op.LERP: lambda x, y, z: where(absolute(z) < 0.5, mul_add(z, y - x, x), mul_add(z - 1, y - x, y)),  # exact ends
    Op.HUBER: _huber,
    Op.GATE: lambda grad, x, threshold: where(x <= threshold, 0, grad),
    Op.TANH_GRAD: lambda grad, y: grad * (1 - y * y),
    Op.SIGMOID_GRAD: lambda grad, y: grad * (1 - y) * y,
    Op.FLOOR: language.floor,
    Op.TANH: maths.tanh,
    Op.SIGMOID: lambda x: 1 / (maths.exp(-x) + 1),
    Op.EXP: maths.exp,
    Op.POW: language.power,
    Op.EXPM1: maths.expm1,
    Op.LOG: maths.log,
    Op.LOG1P: maths.log1p,
    Op.ERF: maths.erf,
    Op.ERFINV: maths.erfinv,
    Op.SIN: language.sin,
    Op.COS: language.cos,
}


class _Fold(NamedTuple):
    op: Op
    dtype: torch.dtype

    def start(self, lanes: int) -> Value:
        if self.op == Op.ADD:
            return full(-0.0, lanes, self.dtype)  # which LLVM knows to change nothing
        low, high = (-math.inf, math.inf) if self.dtype.is_floating_point else (-(2**63), 2**63 - 1)
        return full(low if self.op == Op.MAX else high, lanes, self.dtype)

    def combine(self, total: Value, x: Value) -> Value:
        return total.accumulate(x) if self.op == Op.ADD else FUNCTIONS[self.op](total, x)

    def narrowed(self, x: Value, lanes: int) -> Value:
        while x.lanes > lanes:
            x = self.combine(*x.halves())
        return x


class _Place(NamedTuple):
    """A point within some of the loops. An input is read as soon as no further loop moves it."""

    views: list[Any]
    entered: int = 0
    """A bit for each dimension."""
    strip: Any = 0


class _Nest:
    def __init__(self, loop: Loop, arguments: tuple[Any, ...]) -> None:
        self._loop, numbers = loop, iter(arguments[len(loop.moves) :])
        self._last, self._outputs = loop.ndim - 1, len(loop.results)
        self._lengths = [next(numbers) for _ in range(loop.ndim)]
        self._strides = [[next(numbers) if moves >> i & 1 else 0 for i in range(self._last)] for moves in loop.moves]
        self._lengths[-1] = loop.columns or self._lengths[-1]
        views: list[Pointer] = [*arguments[: len(loop.moves)]]
        self._folds = {i: _Fold(op, views[i].dtype) for i, (_, op) in enumerate(loop.results) if op}
        if (dim := loop.shared) is not None:
            share = next(numbers)
            first = task() * share
            views = [view + first * self._stride(i, dim) for i, view in enumerate(views)]
            self._lengths[dim] = lesser(share, self._lengths[dim] - first)
        self._write(self._read(_Place(views)), [dim for dim in range(loop.ndim) if dim not in loop.reduced])

    def _stride(self, view: int, dim: int) -> Number:
        return self._strides[view][dim] if dim < self._last else self._loop.moves[view] >> dim

    def _at(self, place: _Place, view: int) -> Any:
        return place.strip if self._loop.moves[view] >> self._last else 0

    def _read(self, place: _Place) -> _Place:
        for i, view in enumerate(place.views):
            if i >= self._outputs and isinstance(view, Pointer) and not self._loop.moves[i] & ~place.entered:
                place.views[i] = view[self._at(place, i)]
        return place

    def _enter(self, place: _Place, dim: int, index: Any) -> _Place:
        views, entered = [*place.views], place.entered | 1 << dim
        if dim == self._last:
            return self._read(_Place(views, entered, index))
        for i, moves in enumerate(self._loop.moves):
            if moves >> dim & 1:
                views[i] += index * self._strides[i][dim]
        return self._read(_Place(views, entered, place.strip))

    def _turns(self, dim: int, length: Number) -> Iterable[Any]:
        if dim < self._last:
            return span(0, length)
        return [0] if self._loop.columns == 1 else strips(length, self._loop.vectors * LANES)

    def _write(self, place: _Place, kept: list[int]) -> None:
        """The dimensions that are kept go outside, so that each total stays in a register until it is whole."""
        if kept:
            for index in self._turns(kept[0], self._lengths[kept[0]]):
                self._write(self._enter(place, kept[0], index), kept[1:])
            return
        for (i, fold), total in zip(self._folds.items(), self._totals(place, self._loop.reduced), strict=True):
            total = fold.narrowed(total, 1)[0] if self._last in self._loop.reduced else total
            place.views[i][self._at(place, i)] = total + 0 if fold.op == Op.ADD else total  # a sum is never -0

    def _totals(self, place: _Place, dims: tuple[int, ...]) -> list[Value]:
        if not dims:
            return self._evaluate(place)
        dim, length = dims[0], self._lengths[dims[0]]

        def part(place: _Place, length: Number) -> list[Value]:
            if dim == self._last:
                return self._along_row(place, length)
            return self._sum(place, (self._totals(self._enter(place, dim, i), dims[1:]) for i in span(0, length)))

        def skip(count: Number) -> _Place:
            views = enumerate(place.views)
            return place._replace(
                views=[x + count * self._stride(i, dim) if isinstance(x, Pointer) else x for i, x in views]
            )

        if dim not in self._loop.long:
            return part(place, length)
        block = _BLOCK * (self._loop.vectors * LANES if dim == self._last else 1)
        return self._sum(place, (part(skip(i), lesser(block, length - i)) for i in span(0, length, block)))

    def _start(self, lanes: int) -> list[Variable]:
        return [Variable(fold.start(lanes)) for fold in self._folds.values()]

    def _add(self, totals: list[Variable], values: list[Value]) -> None:
        for fold, total, x in zip(self._folds.values(), totals, values, strict=True):
            total.value = fold.combine(total.value, x)

    def _sum(self, place: _Place, turns: Iterable[list[Value]]) -> list[Value]:
        totals = self._start(LANES if self._last in self._loop.reduced else getattr(place.strip, "lanes", 0))
        for values in turns:
            self._add(totals, values)
        return [total.value for total in totals]

    def _along_row(self, place: _Place, length: Number) -> list[Value]:
        folds, totals = self._folds.values(), {x: self._start(x) for x in (LANES, self._loop.vectors * LANES)}
        for strip in strips(length, self._loop.vectors * LANES):
            values = self._evaluate(self._enter(place, self._last, strip))
            if strip.filled is not None:
                values = [where(strip.mask(), x, fold.start(0)) for fold, x in zip(folds, values, strict=True)]
            self._add(totals[strip.lanes], values)
        narrow = totals.pop(LANES)
        for wide in totals.values():
            self._add(narrow, [fold.narrowed(x.value, LANES) for fold, x in zip(folds, wide, strict=True)])
        return [total.value for total in narrow]

    def _evaluate(self, place: _Place) -> list[Value]:
        """Stores the element-wise results, and gives what the reductions take."""
        values = place.views[self._outputs :]
        for op, dtype, operands in self._loop.terms:
            if op is None:
                values.append(full(float(operands), 0, dtype))
            else:
                function = functools.partial(Value.to, dtype=dtype) if op == Op.COPY else FUNCTIONS[op]
                values.append(function(*(values[i] for i in operands)))
        for i, (term, op) in enumerate(self._loop.results):
            if not op:
                place.views[i][self._at(place, i)] = values[term]
        return [values[term] for term, op in self._loop.results if op]


def loop(*arguments: Any, plan: Loop) -> None:
    """Takes the views, the lengths, each view's outer strides that aren't 0, and a task's share."""
    _Nest(plan, arguments)
