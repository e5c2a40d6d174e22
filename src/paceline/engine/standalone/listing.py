"""A program in the few kinds of instruction that are written as source code. Their views say all about them.

| Kernel | Does |
|---|---|
| `MAP` | out = op(inputs), all of one shape |
| `REDUCE` | out[...] = op over the further dimensions of x[..., further] |
| `MATMUL` | out[batch, *rows, n] += a[batch, *rows, *columns] @ b[batch, columns, n] |
| `CUMSUM`, `ARG_EXTREME` | Along the middle of x[outer, length, inner] |
| `GATHER`, `SCATTER` | out[i, k, j, :] = x[i, index[i, k, j], j, :], or the other way round. An index is clipped. |
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from paceline.engine.codes import Kernel, Op
from paceline.engine.lowering.algebra import constant
from paceline.engine.program import Buffer, Instruction, Unsupported, View, merge_dimensions

_UNWRITTEN = (Op.HUBER, Op.GATE, Op.TANH_GRAD, Op.SIGMOID_GRAD, Op.ERFINV)
LARGEST_WHOLE = 4.7e18
"""A float beyond this, or NaN, becomes the integer 0, where C would leave the result undefined."""


@dataclass(frozen=True)
class Listing:
    steps: list[Instruction]
    names: dict[Buffer, str]
    constants: dict[str, np.ndarray]
    scratch: dict[str, tuple[torch.dtype, int]]
    """The dtype and length of each working array."""

    @property
    def scratch_bytes(self) -> int:
        return sum(dtype.itemsize * size for dtype, size in self.scratch.values())

    @property
    def constant_bytes(self) -> int:
        return sum(each.nbytes for each in self.constants.values())


def elementwise(op: Op, out: View, *inputs: View) -> Instruction:
    """The inputs are broadcast, and neighbouring dimensions merged."""
    views = [out, *(x.expand(out.shape) for x in inputs)]
    dims = merge_dimensions(out.shape, *(x.strides for x in views))
    views = [x.strided([n for n, _ in dims], [strides[i] for _, strides in dims]) for i, x in enumerate(views)]
    return Instruction(Kernel.MAP, views[:1], views[1:], op=op)


def truncates(step: Instruction) -> bool:
    """Whether a `MAP` makes integers of floats."""
    out, x, *_ = (view.dtype for view in step.views)
    return step.op == Op.COPY and x.is_floating_point and not out.is_floating_point and out != torch.bool


def simplified(step: Instruction, is_read: set[Buffer]) -> Iterator[Instruction]:
    """The same in a listing's instructions. Raises `Unsupported` if they can't say it."""
    if not isinstance(step.kernel, Kernel) or step.op in _UNWRITTEN:
        raise Unsupported
    out, inputs = step.outputs[0], step.inputs
    match step.kernel:
        case Kernel.MAP | Kernel.TRANSPOSE:
            yield elementwise(step.op or Op.COPY, out, *inputs)
        case Kernel.REDUCE:
            yield from _reduction(step.op, out, *inputs)
        case Kernel.MATMUL:
            yield elementwise(Op.COPY, out, inputs[2])
            yield Instruction(Kernel.MATMUL, [out], inputs[:2])
        case Kernel.DOTS:
            a, b, bias = inputs
            # With the outputs side by side, a C compiler can vectorise the sums without reordering them.
            yield elementwise(Op.COPY, by_rows := View.empty(b.T.shape, b.dtype), b.T)
            yield elementwise(Op.COPY, out, bias)
            yield Instruction(Kernel.MATMUL, [out.unsqueeze(0)], [a.unsqueeze(0), by_rows.unsqueeze(0)])
        case Kernel.CUMSUM:
            yield Instruction(step.kernel, [out.viewed_as(step.numbers)], [inputs[0].viewed_as(step.numbers)])
        case Kernel.ARG_EXTREME:
            positions, x = out.viewed_as(step.numbers[::2]), inputs[0].viewed_as(step.numbers)
            yield Instruction(step.kernel, [positions], [x], op=step.options["op"])
        case Kernel.GATHER | Kernel.SCATTER:
            size, outer, length, picks, inner = step.numbers
            shapes = [(outer, picks, inner, size), (outer, length, inner, size)]
            to, origin = shapes if step.kernel == Kernel.GATHER else shapes[::-1]
            operands = [inputs[0].viewed_as(origin), inputs[1].viewed_as([outer, picks, inner])]
            yield Instruction(
                step.kernel, [out.viewed_as(to)], operands, op=Op.ADD if step.options.get("adds") else None
            )
        case Kernel.MAX_POOL if step.outputs[1].buffer not in is_read:
            yield from _pooling(out, inputs[0], *step.numbers[-6:])
        case _:
            raise Unsupported


def _reduction(op: Op | None, out: View, x: View) -> Iterator[Instruction]:
    if op == Op.MUL:
        yield elementwise(Op.MUL, squares := View.empty(x.shape, x.dtype), x, x)
        op, x = Op.ADD, squares
    kept = [dim for dim, stride in enumerate(out.strides) if stride]
    order = kept + [dim for dim in range(out.ndim) if dim not in kept]
    yield Instruction(Kernel.REDUCE, [out.permute(kept)], [x.permute(order)], op=op)


def _pooling(out: View, x: View, *numbers: int) -> Iterator[Instruction]:
    """One maximum for each place in the window, over the outputs at which that place lies within the image."""
    window, steps, padding = numbers[:2], numbers[2:4], numbers[4:]
    yield elementwise(Op.COPY, out, constant(-math.inf, out.dtype))
    for place in np.ndindex(window):
        to, origin = out, x
        for dim, offset, step, before in zip((1, 2), place, steps, padding, strict=True):
            shift = offset - before
            first, end = max(0, -(shift // step)), min(out.shape[dim], (x.shape[dim] - 1 - shift) // step + 1)
            count = max(0, end - first)
            to, origin = to.narrow(dim, first, count), origin.narrow(dim, first * step + shift, count, step)
        if to.size:
            yield elementwise(Op.MAX, to, to, origin)
