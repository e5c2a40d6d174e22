"""Lowering rules that create, copy, join and index arrays."""

from collections.abc import Sequence
from typing import Any

import torch

from paceline.engine.codes import Kernel
from paceline.engine.lowering.algebra import Array, Operand, around, as_array, copy, fixed, promote, where
from paceline.engine.lowering.rules import RULES, lowers
from paceline.engine.program import Instruction, Unsupported, dense_like

_OUT_OF_RANGE = (IndexError, "an index is out of range")

# A number as a result fills the whole output.
RULES.update(dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], lambda *_, **__: 0))
RULES.update(dict.fromkeys(["ones", "ones_like", "new_ones"], lambda *_, **__: 1))
RULES.update(dict.fromkeys(["full", "full_like", "fill"], lambda _, value, **__: value))
RULES.update(dict.fromkeys(["clone", "_to_copy", "scalar_tensor"], lambda x, **_: x))
RULES.update(
    dict.fromkeys(["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"], lambda *_, **__: None)
)
RULES["new_full"] = lambda _, shape, value, **__: value
RULES["copy"] = lambda target, source, non_blocking=False: source


@lowers("arange")
def count_up(*bounds: float, dtype: torch.dtype | None = None, **_: Any) -> Array:
    return fixed(torch.arange(*bounds, dtype=dtype, device="cpu"))


def _offsets_from_diagonal(x: Array) -> Array:
    return count_up(x.shape[-1]) - count_up(x.shape[-2]).unsqueeze(1)


@lowers("tril")
def lower_triangle(x: Array, diagonal: int = 0, fill: float = 0) -> Array:
    return where(_offsets_from_diagonal(x) <= diagonal, x, as_array(fill, x.dtype))


@lowers("triu")
def upper_triangle(x: Array, diagonal: int = 0) -> Array:
    return where(_offsets_from_diagonal(x) >= diagonal, x, as_array(0, x.dtype))


@lowers("repeat")
def repeat(x: Array, counts: Sequence[int]) -> Array:
    x = x.expand([*[1] * (len(counts) - x.ndim), *x.shape])
    shape = [length for pair in zip(counts, x.shape, strict=True) for length in pair]
    copies = x.strided(shape, [stride for step in x.strides for stride in (0, step)]).clone()
    return copies.viewed_as([count * length for count, length in zip(counts, x.shape, strict=True)])


@lowers("cat")
def concatenate(parts: Sequence[Array], dim: int = 0) -> Array:
    is_channels_last = all(part.ndim == 4 and part.strides[1] == 1 < part.strides[3] for part in parts)
    order = parts[0].strides if is_channels_last else None
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    result, start = Array.empty(shape, promote(*parts), dense_like(tuple(shape), order) if order else None), 0
    for part in parts:
        result.buffer.pending.append(copy(result.narrow(dim, start, part.shape[dim]), part.to(result.dtype)))
        start += part.shape[dim]
    return result


@lowers("stack")
def stack(parts: Sequence[Array], dim: int = 0) -> Array:
    return concatenate([part.unsqueeze(dim) for part in parts], dim)


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Array:
    return as_array(0, dtype).expand(shape).clone()


@lowers("slice_backward")
def slice_backward(grad: Array, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Array:
    result = _zeros(shape, grad.dtype)
    first = slice(start, end, step).indices(shape[dim])[0]
    result.buffer.pending.append(copy(result.narrow(dim, first, grad.shape[dim], step), grad))
    return result


@lowers("select_backward")
def select_backward(grad: Array, shape: Sequence[int], dim: int, index: int) -> Array:
    result = _zeros(shape, grad.dtype)
    result.buffer.pending.append(copy(result.select(dim, index % shape[dim]), grad))
    return result


def _sizes(x: Array, dim: int, index: Array) -> list[int]:
    """An item's elements, outer, length, picks and inner. An index without `x`'s last dimensions moves whole rows."""
    if x.ndim == 0 or any(x.shape[i] != length for i, length in enumerate(index.shape) if i != dim):
        raise Unsupported("an index of another shape")
    outer, picks, inner = around(index, dim, dim)
    return [around(x, dim, index.ndim - 1)[2], outer, x.shape[dim], picks, inner]


def _pick(x: Array, dim: int, index: Array) -> Array:
    sizes = _sizes(x, dim, index)
    result = Array.empty(index.shape + x.shape[index.ndim :], x.dtype)
    return _indexed(Kernel.GATHER, result, x, index, sizes)


def _place(x: Array, dim: int, index: Array, source: Array, adds: bool) -> Array:
    if adds and x.dtype == torch.bool:
        raise Unsupported("a sum of truth values")
    return _indexed(Kernel.SCATTER, x.clone(), source, index, _sizes(x, dim, index), adds=adds)


def _indexed(kernel: Kernel, result: Array, x: Array, index: Array, sizes: list[int], **options: Any) -> Array:
    inputs, options["ones"] = (x.contiguous(), index.to(torch.int64).contiguous()), tuple(n == 1 for n in sizes)
    result.buffer.pending.append(Instruction(kernel, [result], [*inputs], sizes, error=_OUT_OF_RANGE, options=options))
    return result


@lowers("gather")
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return _pick(x, x.axis(dim), _same_rank(x, index))


@lowers("scatter.src", "scatter.value")
def scatter(x: Array, dim: int, index: Array, source: Operand, adds: bool = False) -> Array:
    source = as_array(source, x.dtype)
    source = source.strided(index.shape, source.strides) if source.ndim else source.expand(index.shape)
    return _place(x, x.axis(dim), _same_rank(x, index), source, adds)


@lowers("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(x, dim, index, source, adds=True)


def _same_rank(x: Array, index: Array) -> Array:
    if index.ndim != x.ndim:
        raise Unsupported("an index of another rank")
    return index


def _along(x: Array, dim: int, index: Array) -> tuple[int, Array]:
    dim = x.axis(dim)
    return dim, index.reshape([index.size]).expand([*x.shape[:dim], index.size])


@lowers("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return _pick(x, *_along(x, dim, index))


@lowers("flip")
def flip(x: Array, dims: Sequence[int]) -> Array:
    for dim in dims if x.ndim else ():
        x = index_select(x, dim, count_up(x.shape[dim] - 1, -1, -1))
    return x


@lowers("index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: float = 1) -> Array:
    return _place(x, *_along(x, dim, index), (source * alpha).to(x.dtype), adds=True)


@lowers("index.Tensor")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    *skipped, last = indices
    if any(skipped) or last is None:
        raise Unsupported("several index tensors")
    return index_select(x, len(skipped), where(last < 0, last + x.shape[len(skipped)], last))


@lowers("embedding")
def embedding(table: Array, index: Array, *_: Any) -> Array:
    return index_select(table, 0, index)


@lowers("embedding_dense_backward")
def embedding_backward(grad: Array, index: Array, rows: int, padding: int, scale_by_frequency: bool) -> Array:
    if scale_by_frequency:
        raise Unsupported("scale_grad_by_freq")
    result = index_add(_zeros([rows, grad.shape[-1]], grad.dtype), 0, index, grad)
    if padding >= 0:
        result.buffer.pending.append(copy(result.select(0, padding), as_array(0, grad.dtype)))
    return result
