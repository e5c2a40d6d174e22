"""Lowering rules for matrix products: each takes the cheapest of three ways."""

import math
import weakref

import numpy as np
import torch

from paceline.engine.codes import LOOK_AHEAD, Kernel
from paceline.engine.lowering.algebra import Array, constant, float32_only
from paceline.engine.lowering.rules import lowers
from paceline.engine.program import Buffer, Instruction, Sizes, Unsupported, remembered

_LARGEST_PRODUCT = 2**31  # multiplications; beyond this, PyTorch's library is the better one
_SMALLEST_TASK = 2**19  # multiplications: about ten microseconds
_TILE_ROWS = 6
_PASS_DEPTH, _DEEP_PASS_DEPTH = 256, 640  # so that a panel of b and a tile's part of a stay in the cache
_FITS_CACHE = 2**17  # elements
_MANY_MATRICES, _MANY_COLUMNS = 8, 512
_TASK_ROWS, _TASK_COLUMNS = 22 * _TILE_ROWS, 64
_tables: weakref.WeakValueDictionary[tuple[Sizes, Sizes], Buffer] = weakref.WeakValueDictionary()


def _offsets(shape: Sizes, strides: Sizes) -> Array:
    """A table of where each element lies. The last is repeated, so that a tile can reach past the end."""
    buffer = _tables.get((shape, strides))
    if buffer is None:
        offsets = np.zeros((), np.int64)
        for length, stride in zip(shape, strides, strict=True):
            offsets = offsets[..., None] + np.arange(length) * stride
        table = torch.from_numpy(np.append(offsets, [offsets.flat[-1]] * LOOK_AHEAD))
        buffer = _tables[shape, strides] = Buffer(table.nbytes, table.untyped_storage())
    return Array(buffer, torch.int64, (buffer.nbytes // 8,), (1,))


def _task_size(m: int, n: int, depth: int) -> tuple[int, int]:
    """The rows and columns of the result that make one task."""
    rows, columns = _TASK_ROWS, _TASK_COLUMNS
    while min(rows, m) * min(columns, n) * depth < _SMALLEST_TASK and (rows < m or columns < n):
        rows, columns = (rows, 2 * columns) if columns < n else (2 * rows, columns)
    return rows, columns


@remembered
def _tiling(m: int, n: int) -> dict[str, int]:
    """The tile whose sums fill the registers, and the columns that are left over."""
    from paceline.engine.kernels.processor import LANES, REGISTERS

    height = m if m <= _TILE_ROWS else 4 if 1.06 * -(-m // 4) * 4 < -(-m // _TILE_ROWS) * _TILE_ROWS else _TILE_ROWS
    width = 4 * LANES if height <= 2 else LANES * REGISTERS // 8
    return {"height": height, "width": width * (n >= width), "spare": n % width}


def multiply_into(out: Array, a: Array, b: Array, bias: Array | None = None) -> None:
    """Has `out` filled with a @ b + bias. Its last dimension is contiguous, and all others count as rows.

    The dimensions of `a` are those rows, then any number that count as its columns. If `b` is a batch of matrices,
    the first dimension of all three is that batch.
    """
    if b.ndim == 2:
        out, a, b = (x.unsqueeze(0) for x in (out, a, b))
    split, (count, depth, n), b, unused = out.ndim - 1, b.shape, _by_rows(b), constant(0, torch.float32)
    m = out.size // n // count
    tables = [
        _offsets(x.shape[part], x.strides[part])
        for x, part in ((out, slice(1, split)), (a, slice(1, split)), (a, slice(split, None)))
    ]
    rows, columns = _task_size(m, n, depth)
    rows *= 5 if count >= _MANY_MATRICES else 1  # there are enough tasks, and more rows share each packed panel
    matrices, across, down = math.ceil(_SMALLEST_TASK / (m * n * depth)), math.ceil(n / columns), math.ceil(m / rows)
    steps = b.strides[1], out.strides[0], a.strides[0], b.strides[0]
    numbers, tasks = (count, m, n, depth, *steps, matrices, rows, columns, across, down), across * down
    inputs = [a, b, bias.contiguous() if bias else unused, unused, *tables]
    by_rows, is_large = a.strides[-1] in (0, 1), max(a.size, out.size) > _FITS_CACHE
    tiling = _tiling(m, n)
    pass_depth = _DEEP_PASS_DEPTH if by_rows and tiling["width"] <= 16 else _PASS_DEPTH
    options = tiling | {
        "has_bias": bias is not None,
        "is_deep": depth > pass_depth,
        "pass_depth": pass_depth,
        "packs": m > 2 * _TILE_ROWS and (b.strides[1] > 64 or (n > 16 and depth > 128)),
        "prefetches": None if not is_large else "rows" if by_rows else "columns",
    }
    tasks *= math.ceil(count / matrices)
    out.buffer.pending.append(Instruction(Kernel.MATMUL, [out], [*inputs], numbers, tasks, options=options))


def _has_contiguous_rows(x: Array) -> bool:
    return x.shape[-1] == 1 or x.strides[-1] == 1


def _by_rows(x: Array) -> Array:
    return x if _has_contiguous_rows(x) else x.clone()


def _tiles(a: Array, b: Array, bias: Array | None) -> Array:
    result = Array.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    multiply_into(result, _by_rows(a) if b.shape[-1] >= _MANY_COLUMNS else a, b, bias)
    return result


def _flipped_tiles(a: Array, b: Array, bias: Array | None) -> Array:
    result = _tiles(b.T, a.T, None).T.contiguous()
    return result if bias is None else result + bias


def _dots(a: Array, b: Array, bias: Array | None) -> Array:
    result = out = Array.empty((a.shape[0], b.shape[1]), a.dtype)
    bias = (bias or constant(0, torch.float32)).expand(out.shape)
    if out.shape[0] > out.shape[1]:
        out, a, b, bias = out.T, b.T, a.T, bias.T
    (m, depth), n, a, b = a.shape, b.shape[1], _by_rows(a), _by_rows(b.T)
    _, columns = _task_size(min(m, _TASK_ROWS), n, 4 * depth)
    numbers = m, n, depth, a.strides[0], b.strides[0], *out.strides, *bias.strides, columns
    out.buffer.pending.append(Instruction(Kernel.DOTS, [out], [a, b, bias], numbers, math.ceil(n / columns)))
    return result


@remembered
def _costs(m: int, n: int, depth: int) -> tuple[float, float, float]:
    """Rough counts of cycles for tiles, flipped tiles and dots. Shapes decide, so the choice is reproducible."""
    from paceline.engine.kernels.processor import LANES

    def tiles(m: int, n: int) -> float:
        height = _tiling(m, n)["height"]
        return math.ceil(m / height) * max(math.ceil(n / LANES) * max(height, 2) / 2, 5) * (depth + 6)

    dots = min(m, n) * math.ceil(max(m, n) / 4) * (5 * math.ceil(depth / LANES) + 16)
    return tiles(m, n), tiles(n, m) + _transpose_cost(m, n), dots


def _transpose_cost(rows: int, columns: int) -> float:
    return 0 if min(rows, columns) == 1 else rows * columns * (0.6 if min(rows, columns) >= 16 else 1.5)


def _packing_cost(x: Array) -> float:
    return 0 if _has_contiguous_rows(x) else _transpose_cost(*x.shape) / x.buffer.repeats


@lowers("mm")
def product(a: Array, b: Array, bias: Array | None = None) -> Array:
    float32_only(a, b)
    if a.size * b.shape[1] > _LARGEST_PRODUCT:
        raise Unsupported("large enough for PyTorch's threads")
    tiles, flipped, dots = _costs(a.shape[0], b.shape[1], a.shape[1])
    costs = {
        _tiles: tiles + _packing_cost(b),
        _flipped_tiles: flipped + _packing_cost(a.T),
        _dots: dots + _packing_cost(a) + _packing_cost(b.T),
    }
    return min(costs, key=costs.__getitem__)(a, b, bias)


@lowers("addmm")
def linear(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    if beta == alpha == 1 and bias.shape == b.shape[1:]:
        return product(a, b, bias)
    return product(a, b) * alpha + (bias * beta if beta else 0)


@lowers("mv")
def matrix_vector(a: Array, x: Array) -> Array:
    return product(a, x.unsqueeze(1))


@lowers("dot")
def dot(x: Array, y: Array) -> Array:
    return (x * y).sum([0])


@lowers("baddbmm")
def batched_linear(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    return batched_product(a, b) * alpha + (bias * beta if beta else 0)


@lowers("bmm")
def batched_product(a: Array, b: Array) -> Array:
    if b.shape[2] == 1 or a.shape[1] == 1:
        return (a.unsqueeze(3) * b.unsqueeze(1)).sum([2]).select(2, 0)
    if a.shape[2] == 1:
        return a * b
    float32_only(a, b)
    if a.size * b.shape[2] > _LARGEST_PRODUCT:
        raise Unsupported("large enough for PyTorch's threads")
    return _tiles(a, b, None)
