"""Array expressions that turn into kernel calls, so that lowering rules read like their formulas.

An expression is lazy: its instructions wait in its buffer until a program takes them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from paceline.engine.codes import DTYPES, Kernel, Op
from paceline.engine.program import (
    Buffer,
    Instruction,
    Sizes,
    Unsupported,
    View,
    dense_like,
    dense_strides,
    expanded_strides,
    memory_order,
    merge_dimensions,
    remembered,
)

Operand = Any  # an Array or a Python number

_SHORT = 8  # a loop of fewer turns costs more to enter than to run


class Array(View):
    __slots__ = ()

    def __add__(self, other: Operand) -> "Array":
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> "Array":
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> "Array":
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> "Array":
        return self if type(other) is int and other == 1 else apply(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> "Array":
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> "Array":
        return apply(Op.DIV, other, self)

    def __neg__(self) -> "Array":
        return self * -1

    def __lt__(self, other: Operand) -> "Array":
        return apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> "Array":
        return apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> "Array":
        return apply(Op.LT, other, self)

    def __ge__(self, other: Operand) -> "Array":
        return apply(Op.LE, other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def to(self, dtype: torch.dtype) -> "Array":
        return convert(self, dtype)

    def contiguous(self) -> "Array":
        return self if self.is_contiguous else self.clone()

    def clone(self, strides: Sizes | None = None) -> "Array":
        result = Array.empty(self.shape, self.dtype, strides)
        result.buffer.pending.append(copy(result, self))
        return result

    def reshape(self, shape: Sequence[int]) -> "Array":
        return self.contiguous().viewed_as(shape)

    def flatten(self, dim: int) -> "Array":
        """Joins `dim` with the next, without a copy if their strides allow it."""
        (outer, inner), (jump, step) = self.shape[dim : dim + 2], self.strides[dim : dim + 2]
        if min(outer, inner) > 1 and jump != inner * step:
            return self.clone().flatten(dim)
        shape, strides = [*self.shape], [*self.strides]
        shape[dim : dim + 2], strides[dim : dim + 2] = [outer * inner], [step if inner > 1 else jump]
        return self.strided(shape, strides)

    def sum(self, dims: Sequence[int]) -> "Array":
        return reduce(Op.ADD, self, dims)

    def mean(self, dims: Sequence[int]) -> "Array":
        total = self.sum(dims)
        return total / (self.size // total.size)


def produce(kernel: Kernel, shape: Sequence[int], dtype: torch.dtype, x: Array, *numbers: int, **options: Any) -> Array:
    result = Array.empty(shape, dtype)
    result.buffer.pending.append(Instruction(kernel, [result], [x.contiguous()], numbers, options=options))
    return result


def constant(value: float, dtype: torch.dtype) -> Array:
    return _constant(value, repr(value), dtype)  # the text tells 0.0 from -0.0


@remembered
def _constant(value: float, _: str, dtype: torch.dtype) -> Array:
    try:
        tensor = torch.tensor(value, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError) as error:
        raise Unsupported(f"{value} does not fit {dtype}") from error
    return Array.of(tensor, Buffer(dtype.itemsize, tensor.untyped_storage(), tensor.item()))


def fixed(values: torch.Tensor) -> Array:
    """Numbers that are the same in every run."""
    return Array.of(values, Buffer(values.nbytes, values.untyped_storage()))


def as_array(x: Operand, dtype: torch.dtype) -> Array:
    return x.to(dtype) if isinstance(x, Array) else constant(x, dtype)


def copy(target: View, source: View) -> Instruction:
    """Copies `source`, broadcast, into `target`, which has its dtype."""
    strides = expanded_strides(source.shape, source.strides, target.ndim)
    shape, to, origin, side = _plan_copy(target.dtype.itemsize, target.shape, target.strides, strides)
    views = [target.strided(shape, to)], [source.strided(shape, origin)]
    if not side:
        return Instruction(Kernel.MAP, *views, op=Op.COPY)
    numbers = [number for dim in zip(shape, to, origin, strict=True) for number in dim]
    return Instruction(Kernel.TRANSPOSE, *views, numbers, options={"side": side})


@remembered
def _plan_copy(itemsize: int, shape: Sizes, target: Sizes, source: Sizes) -> tuple[Sizes, Sizes, Sizes, int]:
    """The shape to walk, both strides, and the side of the squares to transpose, if any."""
    dims, side = merge_dimensions(shape, target, source), 0
    if len(dims) > 1 and dims[-1][1][1] > 1:  # a transposition: its rows are what is contiguous in the source
        dims[:-1] = sorted(dims[:-1], key=lambda dim: dim[1][1] == 1)
        if itemsize == 4 and dims[-1][1][0] == dims[-2][1][1] == 1:
            side = max(each for each in (0, 4, 8, 16) if each <= min(dims[-1][0], dims[-2][0]))
    if not side:
        if len(dims) > 1 and dims[-1][0] < (_SHORT if dims[-1][1][1] > 1 else 4) <= dims[-2][0]:
            dims[-2:] = dims[-1], dims[-2]  # the longer loop goes inside
        if not dims or max(dims[-1][1]) > 1:
            dims.append((1, [0, 0]))
    to, origin = zip(*(strides for _, strides in dims), strict=True)
    return tuple(length for length, _ in dims), to, origin, side


def convert(x: Array, dtype: torch.dtype) -> Array:
    if x.dtype == dtype:
        return x
    if dtype not in (torch.bool, torch.int64, torch.float32, torch.float64):
        raise Unsupported(f"conversion to {dtype}")
    if 0 in x.strides and x.size > 1:
        distinct = x.strided([1 if s == 0 else n for n, s in zip(x.shape, x.strides, strict=True)], x.strides)
        if distinct.size < x.size:
            return convert(distinct, dtype).expand(x.shape)
    return _map(Op.COPY, dtype, [x])


def promote(*operands: Operand) -> torch.dtype:
    """PyTorch's type promotion: dimensions outrank 0-dimensional tensors, which outrank numbers."""
    kinds: list[Any] = [(x.dtype, bool(x.shape)) if isinstance(x, Array) else type(x) for x in operands]
    return _promote(torch.get_default_dtype(), *kinds)


@remembered
def _promote(_default: torch.dtype, *kinds: Any) -> torch.dtype:
    ranked: list[Any] = []
    for ndim in (1, 0):
        if dtypes := [kind[0] for kind in kinds if isinstance(kind, tuple) and kind[1] == ndim]:
            ranked.append(torch.empty([0] * ndim, dtype=functools.reduce(torch.promote_types, dtypes)))
    ranked += [kind(1) for kind in kinds if isinstance(kind, type)]
    result = torch.result_type(ranked[0], ranked[0])
    for other in ranked[1:]:
        result = torch.promote_types(result, torch.result_type(ranked[0], other))
    return result


def apply(op: Op, *operands: Operand) -> Array:
    """An element-wise function, with broadcasting. Truth values come out as 0 and 1 in a wider type."""
    dtype = promote(*(operands[1:] if op == Op.WHERE else operands))
    if not dtype.is_floating_point and op > Op.WHERE:
        dtype = torch.get_default_dtype()
    if dtype == torch.bool:
        dtype = torch.float32
    elif not dtype.is_floating_point and dtype != torch.int64:
        if not all(_fits(x, dtype) for x in operands):
            raise Unsupported(f"an operand that may not fit {dtype}")  # PyTorch would wrap it round
        dtype = torch.int64
    if dtype != torch.float32 and (op > Op.SQRT or dtype not in DTYPES):
        raise Unsupported(f"{op.name.lower()} of {dtype}")

    return _map(op, dtype, [as_array(x, dtype) for x in operands])


def _map(op: Op, dtype: torch.dtype, inputs: list[Array]) -> Array:
    shape, strides, awkward, lengths, steps = _plan_map(*[(x.shape, x.strides) for x in inputs])
    for i in awkward:
        inputs[i] = inputs[i].expand(shape).clone(strides)
    result = Array.empty(shape, dtype, strides)
    views: list[View] = [x.strided(lengths, each) for x, each in zip([result, *inputs], steps, strict=True)]
    result.buffer.pending.append(Instruction(Kernel.MAP, views[:1], views[1:], op=op))
    return result


@remembered
def _plan_map(*operands: tuple[Sizes, Sizes]) -> tuple[Sizes, Sizes, list[int], Sizes, list[Sizes]]:
    """The result's shape and strides, which operands must be copied into that layout, and the loop's geometry."""
    shape = np.broadcast_shapes(*(shape for shape, _ in operands))
    layouts = [expanded_strides(*operand, len(shape)) for operand in operands]
    # As in PyTorch, the result is laid out like its first full operand, so channels-last stays channels-last.
    full = (each for each in layouts if all(stride or n == 1 for n, stride in zip(shape, each, strict=True)))
    strides, awkward = dense_like(shape, next(full, dense_strides(shape))), []
    for i, layout in enumerate(layouts):
        if (dims := merge_dimensions(shape, strides, layout)) and dims[-1][1][-1] > 1:
            layouts[i] = strides
            awkward.append(i)
    lengths, steps = zip(*merge_dimensions(shape, strides, *layouts) or [(1, [0] * (len(layouts) + 1))], strict=True)
    return shape, strides, awkward, lengths, [*zip(*steps, strict=True)]


def _fits(x: Operand, dtype: torch.dtype) -> bool:
    if isinstance(x, Array):
        return torch.promote_types(x.dtype, dtype) == dtype
    return torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max


def where(condition: Array, x: Operand, y: Operand) -> Array:
    return apply(Op.WHERE, condition, x, y)


def around(x: View, first: int, last: int) -> tuple[int, int, int]:
    """The sizes before, within and after the dimensions `first` to `last`."""
    return math.prod(x.shape[:first]), math.prod(x.shape[first : last + 1]), math.prod(x.shape[last + 1 :])


def reduce(op: Op, x: Array, dims: Sequence[int]) -> Array:
    """Folds `dims` with ADD, MIN or MAX, keeping them with length 1. MUL stands for the sum of squares."""
    dims = sorted(x.axis(dim) for dim in dims) if x.ndim else []
    if not x.is_contiguous and x.is_dense:  # fold it in the order in which it lies
        order = memory_order(x.strides)
        folded = reduce(op, x.permute(order), [order.index(dim) for dim in dims])
        return folded.permute([order.index(dim) for dim in range(x.ndim)])
    shape = [1 if dim in dims else length for dim, length in enumerate(x.shape)]
    dims = [dim for dim in dims if x.shape[dim] > 1]
    x = x if x.dtype.is_floating_point else x.to(torch.int64)
    if not dims:
        return x * x if op == Op.MUL else x
    x, result = x.contiguous(), Array.empty(shape, x.dtype)
    merged = merge_dimensions(x.shape, x.strides, expanded_strides(result.shape, result.strides, x.ndim))
    lengths, steps = zip(*merged, strict=True)
    source, out = (
        view.strided(lengths, each) for view, each in zip((x, result), zip(*steps, strict=True), strict=True)
    )
    result.buffer.pending.append(Instruction(Kernel.REDUCE, [out], [source], op=op))
    return result


def float32_only(*arrays: View | None) -> None:
    for array in arrays:
        if array and array.dtype != torch.float32:
            raise Unsupported(f"{array.dtype} operands")
