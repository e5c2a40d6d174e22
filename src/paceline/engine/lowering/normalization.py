"""Lowering rules for layer, group and batch norm."""

import math
from collections.abc import Sequence
from typing import Any

from paceline.engine.codes import Op
from paceline.engine.lowering.algebra import Array, Operand, apply, float32_only, reduce
from paceline.engine.lowering.rules import lowers
from paceline.engine.program import Unsupported

Dims = Sequence[int]


def _moments(x: Array, dims: Dims) -> tuple[Array, Array]:
    """The mean and the variance."""
    mean = x.mean(dims)
    return mean, reduce(Op.MUL, x - mean, dims) * (mean.size / x.size)


def _inverse_deviation(variance: Array, eps: float) -> Array:
    return 1.0 / apply(Op.SQRT, variance + eps)


def _affine(x: Array, weight: Operand, bias: Operand) -> Array:
    return x * (weight or 1) if bias is None else apply(Op.MUL_ADD, x, weight or 1.0, bias)


def _input_gradient(grad: Array, centred: Array, scale: Array, sums: tuple[Array, Array]) -> Array:
    """Of `centred * scale`, given the sums of `grad` and of `grad * centred`, and but for the factor `scale`."""
    share = -scale.size / centred.size
    return apply(Op.MUL_ADD, centred, sums[1] * share * scale * scale, grad + sums[0] * share)


def _normalize(x: Array, dims: Dims, weight: Array | None, bias: Array | None, eps: float) -> tuple[Array, ...]:
    float32_only(x, weight, bias)
    mean, variance = _moments(x, dims)
    scale = _inverse_deviation(variance, eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


def _gradients(
    grad: Array, x: Array, dims: Dims, mean: Array, scale: Array, weight: Array | None, batch: Dims
) -> tuple[Array, ...]:
    """Of the input, the weight and the bias. Those two are the same along `batch`."""
    float32_only(x, weight)
    centred, inner = x - mean, grad * (weight or 1)
    x_grad = _input_gradient(inner, centred, scale, (inner.sum(dims), (inner * centred).sum(dims))) * scale
    return x_grad, (grad * (centred * scale)).sum(batch), grad.sum(batch)


@lowers("native_layer_norm")
def layer_norm(x: Array, shape: Dims, weight: Array | None, bias: Array | None, eps: float) -> tuple[Array, ...]:
    return _normalize(x, range(x.ndim - len(shape), x.ndim), weight, bias, eps)


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    grad: Array, x: Array, shape: Dims, mean: Array, scale: Array, weight: Array | None, *_: Any
) -> tuple[Array, ...]:
    first = x.ndim - len(shape)
    return _gradients(grad, x, range(first, x.ndim), mean, scale, weight, range(first))


def _leading(x: Any, shape: Sequence[int], ndim: int) -> Any:
    """So that it broadcasts along the remaining dimensions."""
    return x and x.reshape([*shape, *[1] * (ndim - len(shape))])


@lowers("native_group_norm")
def group_norm(x: Array, weight: Array | None, bias: Array | None, *numbers: Any) -> tuple[Array, ...]:
    _, channels, _, groups, eps = numbers
    x = x.unflatten(1, groups)
    weight, bias = (_leading(each, [1, groups, channels // groups], x.ndim) for each in (weight, bias))
    y, mean, scale = _normalize(x, range(2, x.ndim), weight, bias, eps)
    return y.flatten(1), mean, scale


@lowers("native_group_norm_backward")
def group_norm_backward(
    grad: Array, x: Array, mean: Array, scale: Array, weight: Array | None, *numbers: Any
) -> tuple[Array, ...]:
    count, channels, _, groups, _ = numbers
    grad, x = grad.unflatten(1, groups), x.unflatten(1, groups)
    mean, scale = (_leading(each, [count, groups], x.ndim) for each in (mean, scale))
    weight = _leading(weight, [1, groups, channels // groups], x.ndim)
    x_grad, *others = _gradients(grad, x, range(2, x.ndim), mean, scale, weight, [0, *range(3, x.ndim)])
    return x_grad.flatten(1), *others


def _per_channel(x: Array, *arrays: Array | None) -> list[Any]:
    """The dimensions that batch norm sums over, and then `arrays`, each ready to broadcast. Empty ones give None."""
    float32_only(x, *arrays)
    if x.size == 0:
        raise Unsupported("an empty tensor")
    fitted = (_leading(each, [1, x.shape[1]], x.ndim) if each and each.size else None for each in arrays)
    return [[0, *range(2, x.ndim)], *fitted]


@lowers("native_batch_norm")
def batch_norm(x: Array, *arguments: Any) -> tuple[Array, ...]:
    """In training, any running statistics follow the results."""
    *arrays, training, momentum, eps = arguments
    dims, weight, bias, *running = _per_channel(x, *arrays)
    mean, variance = _moments(x, dims) if training else running
    scale, updated = _inverse_deviation(variance, eps), []
    if training:
        count = x.size // mean.size
        latest = mean, variance * (count / (count - 1) if count > 1 else math.nan)
        updated = [new * momentum + old * (1 - momentum) for old, new in zip(running, latest, strict=True) if old]
    return _affine(x - mean, scale * (weight or 1), bias), mean, scale, *updated


@lowers("native_batch_norm_backward")
def batch_norm_backward(grad: Array, x: Array, *arguments: Any) -> tuple[Array, ...]:
    *arrays, training, eps, _ = arguments
    dims, weight, running_mean, running_variance, mean, scale = _per_channel(x, *arrays)
    if not training:
        mean, scale = running_mean, _inverse_deviation(running_variance, eps)
    centred = x - mean
    sums = grad.sum(dims), (grad * centred).sum(dims)
    inner = _input_gradient(grad, centred, scale, sums) if training else grad
    return inner * (scale * (weight or 1)), sums[1] * scale, sums[0]
