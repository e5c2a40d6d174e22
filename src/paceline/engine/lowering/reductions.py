"""Lowering rules for reductions, and for softmax and the losses built on them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from paceline.engine.codes import LONGEST_SORT, Kernel, Op
from paceline.engine.lowering.algebra import Array, apply, around, float32_only, produce, reduce, where
from paceline.engine.lowering.movement import gather
from paceline.engine.lowering.pointwise import absolute, clamp
from paceline.engine.lowering.rules import RULES, lowers
from paceline.engine.program import Instruction, Unsupported

Dims = Sequence[int] | int | None


def _axes(x: Array, dim: Dims) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(x.ndim)


@lowers("sum")
def total(x: Array, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Array:
    return x.to(dtype or x.dtype).sum(_axes(x, dim))


@lowers("mean")
def mean(x: Array, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Array:
    return x.to(dtype or x.dtype).mean(_axes(x, dim))


@lowers("amax", "max.default")
def largest(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return reduce(Op.MAX, x, _axes(x, dim))


@lowers("amin", "min.default")
def smallest(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return reduce(Op.MIN, x, _axes(x, dim))


@lowers("any.default", "any.dim")
def any_true(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return largest(x.to(torch.bool), dim)


@lowers("all.default", "all.dim", "_is_all_true")
def all_true(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return smallest(x.to(torch.bool), dim)


def _position(op: Op, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    float32_only(x)
    if dim is None or x.ndim == 0:
        x, dim = x.reshape([x.size]), 0
    dim = x.axis(dim)
    shape = [1 if i == dim else length for i, length in enumerate(x.shape)]
    return produce(Kernel.ARG_EXTREME, shape, torch.int64, x, *around(x, dim, dim), op=op)


def _extreme(op: Op, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    position = _position(op, x, dim)
    return gather(x, dim, position), position


RULES["argmax"] = lambda *args, **kwargs: _position(Op.MAX, *args, **kwargs)
RULES["argmin"] = lambda *args, **kwargs: _position(Op.MIN, *args, **kwargs)
RULES["max.dim"] = lambda *args, **kwargs: _extreme(Op.MAX, *args, **kwargs)
RULES["min.dim"] = lambda *args, **kwargs: _extreme(Op.MIN, *args, **kwargs)


@lowers("cumsum")
def running_total(x: Array, dim: int, dtype: torch.dtype | None = None) -> Array:
    x = x.to(dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))
    if x.dtype == torch.bool:
        raise Unsupported("a sum of truth values")
    return produce(Kernel.CUMSUM, x.shape, x.dtype, x, *around(x, x.axis(dim), x.axis(dim)))


@lowers("sort")
def sort(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Array, Array]:
    float32_only(x)
    if descending or x.axis(dim) != x.ndim - 1 or x.shape[-1] > LONGEST_SORT:
        raise Unsupported("a long or descending sort, or one not along the last dimension")
    values, indices = Array.empty(x.shape, x.dtype), Array.empty(x.shape, torch.int64)
    sorting = Instruction(Kernel.SORT, [values, indices], [x.contiguous()], [x.size // x.shape[-1], x.shape[-1]])
    values.buffer.pending.append(sorting)
    return values, indices


@lowers("var.correction")
def variance(x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Array:
    squares = reduce(Op.MUL, x - x.mean(_axes(x, dim)), _axes(x, dim))
    return squares / max(0, x.size // squares.size - (1 if correction is None else correction))


@lowers("std.correction")
def deviation(x: Array, *args: Any, **kwargs: Any) -> Array:
    return apply(Op.SQRT, variance(x, *args, **kwargs))


@lowers("linalg_vector_norm", "_foreach_norm")
def norm(x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Array:
    x = x.to(dtype or x.dtype)
    if ord == 2:
        return apply(Op.SQRT, reduce(Op.MUL, x, _axes(x, dim)))
    if ord not in (1, math.inf):
        raise Unsupported(f"the {ord}-norm")
    return reduce(Op.ADD if ord == 1 else Op.MAX, absolute(x), _axes(x, dim))


@lowers("logsumexp")
def logsumexp(x: Array, dim: Sequence[int], keepdim: bool = False) -> Array:
    float32_only(x)
    top = reduce(Op.MAX, x, dim)
    top = where(apply(Op.EQ, absolute(top), math.inf), 0.0, top)
    return apply(Op.LOG, apply(Op.EXP, x - top).sum(dim)) + top


@lowers("_softmax")
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    weights = apply(Op.EXP, x - largest(x, dim))
    return weights / weights.sum([dim])


def safe_softmax_parts(x: Array, dim: int) -> tuple[Array, Array, Array]:
    """e^(x - top), its sum, and top. Where all of `x` is -∞, the sum is 1, so that the quotient is 0."""
    top = largest(x, dim)
    is_masked = apply(Op.EQ, top, -math.inf)
    top = where(is_masked, 0.0, top)
    weights = apply(Op.EXP, x - top)
    return weights, weights.sum([dim]) + is_masked, top


@lowers("_safe_softmax")
def safe_softmax(x: Array, dim: int, dtype: torch.dtype | None = None) -> Array:
    weights, total, _ = safe_softmax_parts(x.to(dtype or x.dtype), dim)
    return weights / total


@lowers("_log_softmax")
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = x - largest(x, dim)
    return shifted - apply(Op.LOG, apply(Op.EXP, shifted).sum([dim]))


@lowers("_softmax_backward_data")
def softmax_backward(grad: Array, y: Array, dim: int, dtype: torch.dtype) -> Array:
    return y * (grad - (grad * y).sum([dim]))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(grad: Array, y: Array, dim: int, dtype: torch.dtype) -> Array:
    return apply(Op.MUL_ADD, apply(Op.EXP, y), -grad.sum([dim]), grad)


def _reduced(losses: Array, reduction: int) -> Array:
    return [losses, mean(losses), total(losses)][reduction]


def _spread(grad: Array, errors: Array, reduction: int) -> Array:
    return grad / errors.size if reduction == 1 else grad


@lowers("mse_loss")
def mse_loss(x: Array, target: Array, reduction: int = 1) -> Array:
    error = x - target
    return _reduced(error * error, reduction)


@lowers("mse_loss_backward")
def mse_loss_backward(grad: Array, x: Array, target: Array, reduction: int) -> Array:
    error = x - target
    return error * (_spread(grad, error, reduction) * 2.0)


@lowers("huber_loss")
def huber_loss(x: Array, target: Array, reduction: int = 1, delta: float = 1.0) -> Array:
    return _reduced(apply(Op.HUBER, x, target, delta), reduction)


@lowers("huber_loss_backward")
def huber_loss_backward(grad: Array, x: Array, target: Array, reduction: int, delta: float) -> Array:
    error = x - target
    return clamp(error, -delta, delta) * _spread(grad, error, reduction)


def _positive(beta: float) -> float:
    if beta <= 0:
        raise Unsupported("beta of 0")
    return beta


@lowers("smooth_l1_loss")
def smooth_l1_loss(x: Array, target: Array, reduction: int = 1, beta: float = 1.0) -> Array:
    return huber_loss(x, target, reduction, beta) / _positive(beta)


@lowers("smooth_l1_loss_backward")
def smooth_l1_loss_backward(grad: Array, x: Array, target: Array, reduction: int, beta: float) -> Array:
    return huber_loss_backward(grad / _positive(beta), x, target, reduction, beta)
