"""Lowering rules for matrix products: each takes the cheapest of three ways."""

import math

import torch

from paceline.engine.codes import Epilogue, Kernel
from paceline.engine.lowering.algebra import Array, constant, float32_only, produce
from paceline.engine.lowering.movement import stack
from paceline.engine.lowering.rules import lowers
from paceline.engine.program import Unsupported

_LARGEST_PRODUCT = 2**31  # multiplications; beyond this, PyTorch's threads are worth their cost
_LARGEST_BATCH = 16


def _has_contiguous_rows(x: Array) -> bool:
    return x.shape[1] == 1 or x.strides[1] == 1


def _by_rows(x: Array) -> Array:
    return x if _has_contiguous_rows(x) else x.clone()


# Costs are rough counts of cycles. They depend on shapes alone, so the choice is reproducible.
def _transpose_cost(rows: int, columns: int) -> float:
    return 0 if min(rows, columns) == 1 else rows * columns * (0.3 if min(rows, columns) >= 16 else 1.5)


def _packing_cost(x: Array) -> float:
    return 0 if _has_contiguous_rows(x) else _transpose_cost(*x.shape)


def _tile_cost(a: Array, b: Array) -> float:
    (m, depth), n = a.shape, b.shape[1]
    return math.ceil(m / 6) * (n // 64 * 12 + math.ceil(n % 64 / 16) * 5) * (depth + 6) + _packing_cost(b)


def _dot_cost(a: Array, b: Array) -> float:
    (m, depth), n = a.shape, b.shape[1]
    return m * n * (1.5 * math.ceil(depth / 16) + 6) + _packing_cost(a) + _packing_cost(b.T)


def _tiles(a: Array, b: Array, bias: Array | None) -> Array:
    (m, depth), n, b, unused = a.shape, b.shape[1], _by_rows(b), constant(0, torch.float32)
    numbers = m, n, depth, *a.strides, b.strides[0], bias is not None, Epilogue.NONE
    return produce(Kernel.MATMUL, (m, n), a.dtype, [a, b, bias or unused, unused], *numbers)


def _dots(a: Array, b: Array, bias: Array | None) -> Array:
    (m, depth), n, a, columns = a.shape, b.shape[1], _by_rows(a), _by_rows(b.T)
    numbers = m, n, depth, a.strides[0], columns.strides[0], bias is not None
    return produce(Kernel.DOTS, (m, n), a.dtype, [a, columns, bias or constant(0, torch.float32)], *numbers)


@lowers("mm")
def product(a: Array, b: Array, bias: Array | None = None) -> Array:
    float32_only(a, b)
    if a.size * b.shape[1] > _LARGEST_PRODUCT:
        raise Unsupported("large enough for PyTorch's threads")
    tiles, dots = _tile_cost(a, b), _dot_cost(a, b)
    if _tile_cost(b.T, a.T) + _transpose_cost(a.shape[0], b.shape[1]) < min(tiles, dots):
        flipped = _tiles(b.T, a.T, None).T
        return flipped if bias is None else flipped + bias
    return _tiles(a, b, bias) if tiles <= dots else _dots(a, b, bias)


@lowers("addmm")
def linear(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    if beta == alpha == 1 and bias.shape == b.shape[1:]:
        return product(a, b, bias.contiguous())
    return product(a, b) * alpha + (bias * beta if beta else 0)


@lowers("mv")
def matrix_vector(a: Array, x: Array) -> Array:
    return product(a, x.unsqueeze(1))


@lowers("dot")
def dot(x: Array, y: Array) -> Array:
    return (x * y).sum([0])


@lowers("bmm")
def batched_product(a: Array, b: Array) -> Array:
    if b.shape[2] == 1 or a.shape[1] == 1:
        return (a.unsqueeze(3) * b.unsqueeze(1)).sum([2])
    if a.shape[2] == 1:
        return a * b
    if a.shape[0] > _LARGEST_BATCH:
        raise Unsupported(f"more than {_LARGEST_BATCH} matrices")
    return stack([product(a.select(0, i), b.select(0, i)) for i in range(a.shape[0])])
