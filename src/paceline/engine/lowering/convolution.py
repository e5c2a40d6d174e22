"""Lowering rules for pooling, and for convolutions as matrix products over the windows of an image where it lies.

The results come out with their channels last. Any other layout costs a transposition.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from paceline.engine.codes import Kernel
from paceline.engine.lowering.algebra import Array, constant, copy, float32_only
from paceline.engine.lowering.movement import scatter_add
from paceline.engine.lowering.products import multiply_into
from paceline.engine.lowering.rules import lowers
from paceline.engine.program import Instruction, Unsupported, dense_like, memory_order

Ints = Sequence[int]

_LARGEST_EXACT_FLOAT = 2**24
_MOST_GROUPS, _SHALLOWEST_GROUP = 16, 192
_BATCH_WORTH_CUTTING, _MOST_PARTS = 16, 36


def _channels_last(x: Array) -> Array:
    return x.permute([0, *range(2, x.ndim), 1])


def _channels_first(x: Array) -> Array:
    return x.permute([0, x.ndim - 1, *range(1, x.ndim - 1)])


def _per_side(x: Array, values: Ints) -> list[int]:
    """One number stands for the same along each side of an image."""
    return [*values] * (x.ndim - 2) if len(values) == 1 else [*values]


def _padded(x: Array, before: Ints, after: Ints) -> Array:
    if not any(before) and not any(after):
        return x
    shape = (*x.shape[:2], *map(sum, zip(before, x.shape[2:], after, strict=True)))
    result = inside = Array.empty(shape, x.dtype, dense_like(shape, x.strides))
    for dim, (low, high) in enumerate(zip(before, after, strict=True), start=2):
        for start, length in ((0, low), (low + x.shape[dim], high)):
            if length:
                result.buffer.pending.append(copy(inside.narrow(dim, start, length), constant(0, x.dtype)))
        inside = inside.narrow(dim, low, x.shape[dim])
    result.buffer.pending.append(copy(inside, x))
    return result


def _windows(x: Array, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Array:
    """A view of `x` as [batch, *positions, channels, *kernel]."""
    stride, padding, dilation = (_per_side(x, values) for values in (stride, padding, dilation))
    x = _padded(x, padding, padding)
    sides = zip(x.shape[2:], x.strides[2:], kernel, stride, dilation, strict=True)
    positions, jumps, steps = zip(
        *(((length - d * (k - 1) - 1) // s + 1, step * s, step * d) for length, step, k, s, d in sides), strict=True
    )
    return x.strided([x.shape[0], *positions, x.shape[1], *kernel], [x.strides[0], *jumps, x.strides[1], *steps])


def _check(x: Array, weight: Array, transposed: bool, groups: int) -> None:
    float32_only(x, weight)
    if transposed or groups != 1:
        raise Unsupported("a transposed or grouped convolution")


@lowers("convolution")
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _output_padding: Ints,
    groups: int,
) -> Array:
    _check(x, weight, transposed, groups)
    windows, filters = _windows(x, weight.shape[2:], stride, padding, dilation), weight.shape[0]
    result = Array.empty([*windows.shape[: x.ndim - 1], filters], x.dtype)
    half = x.ndim - 1
    order = memory_order(windows.strides[half:])  # so that each window is read as it lies
    weight = weight.permute([*(1 + i for i in order), 0]).reshape([weight.size // filters, filters])
    multiply_into(result, windows.permute([*range(half), *(half + i for i in order)]), weight, bias)
    return _channels_first(result)


@lowers("convolution_backward")
def convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    _bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, Array | None, Array | None]:
    _check(x, weight, transposed, groups)
    grad, filters = _channels_last(grad).contiguous(), weight.shape[0]
    rows = grad.viewed_as([grad.size // filters, filters])
    return (
        _input_gradient(_channels_first(grad), x, weight, stride, padding, dilation) if wanted[0] else None,
        _weight_gradient(rows, _windows(x, weight.shape[2:], stride, padding, dilation)) if wanted[1] else None,
        rows.sum([0]) if wanted[2] else None,
    )


def _weight_gradient(grad: Array, windows: Array) -> Array:
    """A sum over groups of images, each of which gives threads a task and stays in their cache."""
    (depth, filters), half, batch = grad.shape, windows.ndim // 2, windows.shape[0]
    count = max(n for n in range(1, _MOST_GROUPS + 1) if n == 1 or (batch % n == 0 and depth // n >= _SHALLOWEST_GROUP))
    windows = windows.unflatten(0, count)
    result = Array.empty([count, *windows.shape[half + 1 :], filters], grad.dtype)
    # In the order of memory, neighbouring rows read the same cache lines.
    order = [1 + i for i in memory_order(windows.strides[half + 1 :])]
    windows = windows.permute([0, *(half + i for i in order), *range(1, half + 1)])
    multiply_into(result.permute([0, *order, half + 1]), windows, grad.unflatten(0, count))
    return result.sum([0]).select(0, 0).permute([half, *range(half)])


class _Phase(NamedTuple):
    """Along one side, some `pixels` of `first::stride`, which meet some `taps` of the weights `first_tap::stride`."""

    first: int
    pixels: int
    first_tap: int
    taps: int
    position: int
    """Of the window in which the first pixel meets the first tap. Each further tap lies one window back."""


def _phases(length: int, kernel: int, stride: int, padding: int) -> list[_Phase]:
    phases = []
    for first in range(min(stride, length)):
        position, tap = divmod(first + padding, stride)
        phases.append(_Phase(first, len(range(first, length, stride)), tap, len(range(tap, kernel, stride)), position))
    return phases


def _without_padding(phase: _Phase, stride: int, windows: int) -> list[_Phase]:
    """Cuts off the pixels at the borders, which lie in fewer windows, so that no zeros get multiplied."""

    def taps_of(pixel: int) -> range:
        return range(max(phase.position + pixel + 1 - windows, 0), min(phase.position + pixel + 1, phase.taps))

    runs = [(taps, [*pixels]) for taps, pixels in itertools.groupby(range(phase.pixels), taps_of)]
    if not all(taps for taps, _ in runs):
        return [phase]
    first, _, tap, _, position = phase
    return [_Phase(first + i[0] * stride, len(i), tap + k[0] * stride, len(k), position + i[0] - k[0]) for k, i in runs]


def _input_gradient(grad: Array, x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints) -> Array:
    """For each phase of the stride, a convolution of `grad` with some of the weights, in reverse."""
    stride, kernel = _per_side(x, stride), weight.shape[2:]
    if max(dilation) > 1 or any(k < s for k, s in zip(kernel, stride, strict=True)):
        raise Unsupported("the gradient of a convolution that skips pixels")
    sides = [*map(_phases, x.shape[2:], kernel, stride, _per_side(x, padding))]
    cut = [
        [part for phase in side for part in _without_padding(phase, step, windows)]
        for side, step, windows in zip(sides, stride, grad.shape[2:], strict=True)
    ]
    if x.shape[0] >= _BATCH_WORTH_CUTTING and math.prod(map(len, cut)) <= _MOST_PARTS:
        sides = cut
    before = [max(0, *(each.taps - 1 - each.position for each in side)) for side in sides]
    after = [
        max(0, *(each.pixels + each.position - n for each in side))
        for side, n in zip(sides, grad.shape[2:], strict=True)
    ]
    grad, weight = _padded(grad, before, after), _channels_last(weight).contiguous()
    (batch, filters), steps = grad.shape[:2], grad.strides[2:]

    result = Array.empty(_channels_last(x).shape, x.dtype)
    for phases in itertools.product(*sides):
        out, taps, skip = result, weight, 0
        for i, phase in enumerate(phases):
            out = out.narrow(i + 1, phase.first, phase.pixels, stride[i])
            taps = taps.narrow(i + 1, phase.first_tap, phase.taps, stride[i])
            skip += (before[i] + phase.position) * steps[i]
        shape = [batch, *out.shape[1:-1], *taps.shape[1:-1], filters]
        windows = grad.strided(shape, [grad.strides[0], *steps, *(-step for step in steps), grad.strides[1]], skip)
        taps = taps.permute([*range(1, x.ndim - 1), 0, -1])
        multiply_into(out, windows, taps.reshape([math.prod(taps.shape[:-1]), x.shape[1]]))
    return _channels_first(result)


@lowers("max_pool2d_with_indices")
def max_pool(
    x: Array, kernel: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), ceil_mode: bool = False
) -> tuple[Array, Array]:
    float32_only(x)
    if x.ndim != 4 or max(dilation) > 1 or ceil_mode or math.prod(x.shape[2:]) > _LARGEST_EXACT_FLOAT:
        raise Unsupported("pooling with dilation or ceil_mode, without a batch, or of huge images")
    kernel, stride, padding = (_per_side(x, values) for values in (kernel, stride or kernel, padding))
    sides = [(n + 2 * p - k) // s + 1 for n, k, s, p in zip(x.shape[2:], kernel, stride, padding, strict=True)]
    x = _channels_last(x).contiguous()
    values, pixels = (Array.empty([x.shape[0], *sides, x.shape[3]], x.dtype) for _ in range(2))
    numbers = *x.shape, *sides, *kernel, *stride, *padding
    values.buffer.pending.append(Instruction(Kernel.MAX_POOL, [values, pixels], [x], numbers))
    return _channels_first(values), _channels_first(pixels).to(torch.int64)


@lowers("max_pool2d_with_indices_backward")
def max_pool_backward(grad: Array, x: Array, *settings: Any) -> Array:
    if x.ndim != 4:
        raise Unsupported("pooling without a batch")

    def as_rows(y: Array) -> Array:
        return _channels_last(y).reshape([y.shape[0], math.prod(y.shape[2:]), y.shape[1]])

    zeros = constant(0, grad.dtype).expand([x.shape[0], math.prod(x.shape[2:]), x.shape[1]])
    return _channels_first(
        scatter_add(zeros, 1, as_rows(settings[-1]), as_rows(grad)).viewed_as(_channels_last(x).shape)
    )
