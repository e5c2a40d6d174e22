"""Kernels for the engine's own operations. `engine.primitives` defines what they must compute."""

import torch

from paceline.engine.codes import ADAM_TASK, SPLITMIX
from paceline.engine.kernels.language import (
    Pointer,
    Value,
    lane_numbers,
    lesser,
    mul_add,
    power,
    sqrt,
    strips,
    task,
    where,
)


def _single(*numbers: Value) -> list[Value]:
    return [x.to(torch.float32) for x in numbers]


def uniform(out: Pointer, stream: Pointer, count: Value) -> None:
    increment, first, second = (x - 2**64 for x in SPLITMIX)
    key, drawn = stream[0], stream[1]
    for strip in strips(count):
        z = key + (drawn + strip.start) * increment + lane_numbers(strip.lanes, torch.int64) * increment
        z = (z ^ (z >> 30)) * first
        z = (z ^ (z >> 27)) * second
        out[strip] = ((z >> 41).to(torch.int32).to(torch.float32) + 0.5) * 2.0**-23
    stream[1] = drawn + count


def adam(
    weights: Pointer,
    means: Pointer,
    squares: Pointer,
    step: Pointer,
    grads: Pointer,
    settings: Pointer,
    count: Value,
    *,
    decoupled: bool,
) -> None:
    """`step` has been counted already, since each task reads it."""
    rate, beta1, beta2, eps, decay = (settings[i] for i in range(5))
    steps = step[0].to(torch.float64)
    step_size, unbias = _single(-rate / (1 - power(beta1, steps)), 1 / sqrt(1 - power(beta2, steps)))
    shrink, gain1, gain2, beta2, eps, decay = _single(1 - rate * decay, 1 - beta1, 1 - beta2, beta2, eps, decay)
    first = task() * ADAM_TASK
    weights, means, squares, grads = (x + first for x in (weights, means, squares, grads))
    for strip in strips(lesser(ADAM_TASK, count - first)):
        weight, grad, mean = weights[strip], grads[strip], means[strip]
        if decoupled:
            weight *= shrink
        else:
            grad = where(decay != 0, mul_add(weight, decay, grad), grad)
        means[strip] = mean = mul_add(grad - mean, gain1, mean)
        squares[strip] = square = mul_add(grad * gain2, grad, squares[strip] * beta2)
        weights[strip] = mul_add(mean / mul_add(sqrt(square), unbias, eps), step_size, weight)


def rmsprop(weights: Pointer, squares: Pointer, step: Pointer, grads: Pointer, settings: Pointer, count: Value) -> None:
    rate, alpha, eps, decay, gain = _single(*(settings[i] for i in range(4)), 1 - settings[1])
    step[0] += 1
    for strip in strips(count):
        weight, grad = weights[strip], grads[strip]
        grad = where(decay != 0, mul_add(weight, decay, grad), grad)
        squares[strip] = square = mul_add(grad * gain, grad, squares[strip] * alpha)
        weights[strip] = mul_add(grad / (sqrt(square) + eps), -rate, weight)
