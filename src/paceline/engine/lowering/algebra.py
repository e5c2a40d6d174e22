"""Array expressions that turn into kernel calls, so that lowering rules read like their formulas.

An expression is lazy: its instructions wait in its buffer until a program takes them.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from paceline.engine.codes import DTYPE_CODES, Kernel, Op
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
        result.buffer.pending += copy(result, self)
        return result

    def reshape(self, shape: Sequence[int]) -> "Array":
        return self.contiguous().viewed_as(shape)

    def sum(self, dims: Sequence[int]) -> "Array":
        return reduce(Op.ADD, self, dims)

    def mean(self, dims: Sequence[int]) -> "Array":
        total = self.sum(dims)
        return total / (self.size // total.size)


def produce(kernel: Kernel, shape: Sequence[int], dtype: torch.dtype, inputs: list[View], *numbers: int) -> Array:
    result = Array.empty(shape, dtype)
    result.buffer.pending.append(Instruction(kernel, [result], inputs, numbers))
    return result


def constant(value: float, dtype: torch.dtype) -> Array:
    return _constant(value, repr(value), dtype)  # the text tells 0.0 from -0.0


@remembered
def _constant(value: float, _: str, dtype: torch.dtype) -> Array:
    try:
        tensor = torch.tensor(value, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError) as error:
        raise Unsupported(f"{value} does not fit {dtype}") from error
    return Array.of(tensor, Buffer(dtype.itemsize, tensor.untyped_storage(), value))


def as_array(x: Operand, dtype: torch.dtype) -> Array:
    return x.to(dtype) if isinstance(x, Array) else constant(x, dtype)


def copy(target: View, source: View) -> list[Instruction]:
    """Instructions that copy `source`, broadcast, into `target`, which has its dtype."""
    strides = expanded_strides(source.shape, source.strides, target.ndim)
    numbers, starts = _plan_copy(target.dtype.itemsize, target.shape, target.strides, strides)
    return [
        Instruction(Kernel.COPY, [target.moved(target.buffer, to)], [source.moved(source.buffer, origin)], numbers)
        for to, origin in starts
    ]


@remembered
def _plan_copy(size: int, shape: Sizes, target: Sizes, source: Sizes) -> tuple[Sizes, list[Sizes]]:
    """The kernel's numbers, and where each call of it starts in the target and in the source."""
    dims = merge_dimensions(shape, target, source)
    if dims and dims[-1][1][1] > 1:  # a transposition: its rows are what is contiguous in the source
        dims[:-1] = sorted(dims[:-1], key=lambda dim: dim[1][1] == 1)
    if len(dims) > 1 and dims[-1][0] < (_SHORT if dims[-1][1][1] > 1 else 4) <= dims[-2][0]:
        dims[-2:] = dims[-1], dims[-2]  # the longer loop goes inside
    dims = [(1, [0, 0])] * (4 - len(dims)) + dims
    outer, inner = dims[:-4], dims[-4:]
    if math.prod(length for length, _ in outer) > 256:
        raise Unsupported("too many strided dimensions")
    starts = [
        tuple(sum(at * s[i] for at, (_, s) in zip(index, outer, strict=True)) for i in (0, 1))
        for index in itertools.product(*(range(length) for length, _ in outer))
    ]
    return (size, *(n for n, _ in inner), *(s[i] * size for i in (0, 1) for _, s in inner)), starts


def convert(x: Array, dtype: torch.dtype) -> Array:
    """`x` as `dtype`, through a wider type where there is no direct kernel and no rounding on the way."""
    single, double, long = torch.float32, torch.float64, torch.int64
    if x.dtype == dtype:
        return x
    if 0 in x.strides and x.size > 1:
        distinct = x.strided([1 if s == 0 else n for n, s in zip(x.shape, x.strides, strict=True)], x.strides)
        if distinct.size < x.size:
            return convert(distinct, dtype).expand(x.shape)
    sources = {
        torch.bool: [single],
        single: [torch.bool, torch.uint8, long, double],
        double: [single, long],
        long: list(DTYPE_CODES),
    }
    if x.dtype in sources.get(dtype, ()):
        codes = DTYPE_CODES[dtype], DTYPE_CODES[x.dtype]
        x = x if x.is_dense else x.clone()
        return produce(Kernel.CONVERT, x.shape, dtype, [x], x.size, *codes).strided(x.shape, x.strides)
    if dtype == torch.bool:
        nonzero = apply(Op.NE, x, 0) if x.dtype == double else x  # float32 would round a tiny double to zero
        return nonzero.to(single).to(dtype)
    if dtype not in sources:
        raise Unsupported(f"conversion to {dtype}")
    return x.to(long).to(dtype)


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
    if dtype != torch.float32 and (op > Op.SQRT or dtype not in DTYPE_CODES):
        raise Unsupported(f"{op.name.lower()} of {dtype}")

    inputs: list[Any] = [as_array(x, dtype) for x in operands]
    shape, strides, awkward, numbers = _plan_map(dtype, *[(x.shape, x.strides) for x in inputs])
    for i in awkward:
        inputs[i] = inputs[i].expand(shape).clone(strides)
    result = Array.empty(shape, dtype, strides)
    inputs += [constant(0, dtype)] * (3 - len(inputs))
    kernel = Kernel.MAP if dtype == torch.float32 else Kernel.MAP_EXACT
    result.buffer.pending.append(Instruction(kernel, [result], inputs, (op, *numbers)))
    return result


@remembered
def _plan_map(dtype: torch.dtype, *operands: tuple[Sizes, Sizes]) -> tuple[Sizes, Sizes, list[int], Sizes]:
    """The result's shape and strides, which operands must be copied into that layout, and the kernel's numbers."""
    shape = np.broadcast_shapes(*(shape for shape, _ in operands))
    layouts = [expanded_strides(*operand, len(shape)) for operand in operands]
    # As in PyTorch, the result is laid out like its first full operand, so channels-last stays channels-last.
    full = (each for each in layouts if all(stride or n == 1 for n, stride in zip(shape, each, strict=True)))
    strides, awkward = dense_like(shape, next(full, dense_strides(shape))), []
    for i in range(len(layouts)):
        dims = merge_dimensions(shape, strides, *layouts[: i + 1])
        if len(dims) > 3 or (dims and dims[-1][1][-1] > 1):
            layouts[i] = strides
            awkward.append(i)
    dims = merge_dimensions(shape, strides, *layouts, *[(0,) * len(shape)] * (3 - len(layouts)))
    (planes, jumps), (rows, steps), (columns, inner) = [(1, [0] * 4)] * (3 - len(dims)) + dims
    varying = sum(stride << i for i, stride in enumerate(inner[1:]))
    numbers = planes, rows, columns, *(step * dtype.itemsize for step in jumps + steps), varying, DTYPE_CODES[dtype]
    return shape, strides, awkward, numbers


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
    if x.dtype != torch.float32:
        x = x if x.dtype == torch.float64 else x.to(torch.int64)
        if op == Op.MUL:
            x, op = x * x, Op.ADD
    if not dims:
        return x * x if op == Op.MUL else x
    if around(x, dims[0], dims[-1])[1] != math.prod(x.shape[dim] for dim in dims):
        x = x.permute([dim for dim in range(x.ndim) if dim not in dims] + dims)
        dims = list(range(x.ndim - len(dims), x.ndim))
    kernel = Kernel.REDUCE if x.dtype == torch.float32 else Kernel.REDUCE_EXACT
    sizes = around(x, dims[0], dims[-1])
    return produce(kernel, shape, x.dtype, [x.contiguous()], op, *sizes, DTYPE_CODES[x.dtype])


def float32_only(*arrays: View) -> None:
    for array in arrays:
        if array.dtype != torch.float32:
            raise Unsupported(f"{array.dtype} operands")
