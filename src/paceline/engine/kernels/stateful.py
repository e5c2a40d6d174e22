"""Kernels for the engine's own operations. `engine.primitives` defines what they must compute."""

import math

import numpy as np

from paceline.engine.codes import ADAM_TASK, SPLITMIX
from paceline.engine.kernels.memory import Row, arguments, floats, kernel, pointer
from paceline.engine.kernels.simd import LANES, load, mul_add, splat, sqrt, store

_INCREMENT, _FIRST, _SECOND = (np.uint64(constant) for constant in SPLITMIX)


@kernel
def uniform(row: Row) -> None:
    out, state, count = arguments(row, 3)
    stream = pointer(state, np.uint64)
    key, drawn = stream[0], stream[1]
    for i in range(count):
        z = key + (drawn + np.uint64(i)) * _INCREMENT
        z = (z ^ (z >> np.uint64(30))) * _FIRST
        z = (z ^ (z >> np.uint64(27))) * _SECOND
        floats(out)[i] = (np.float32(np.int32(z >> np.uint64(41))) + np.float32(0.5)) * np.float32(2.0**-23)
    stream[1] = drawn + np.uint64(count)


@kernel
def count_adam_step(row: Row) -> None:
    floats(arguments(row, 4)[3])[0] += 1


@kernel
def adam(row: Row, task: int) -> None:
    weights, means, squares, step, grads, settings, count, decoupled = arguments(row, 8)
    hyper = pointer(settings, np.float64)
    rate, beta1, beta2, eps, decay = hyper[0], hyper[1], hyper[2], hyper[3], hyper[4]
    steps = np.float64(floats(step)[0])
    step_size = -rate / (1 - beta1**steps)
    unbias = 1 / math.sqrt(1 - beta2**steps)
    shrink, penalty = (1 - rate * decay, 0.0) if decoupled else (1.0, decay)
    one = splat(1.0, LANES)
    for i in range(task * ADAM_TASK, min((task + 1) * ADAM_TASK, count), LANES):
        left = count - i
        weight, grad = load(floats(weights), i, left, one), load(floats(grads), i, left, one)
        if penalty != 0:
            grad = mul_add(weight, penalty, grad)
        mean = load(floats(means), i, left, one)
        mean = mul_add(grad - mean, 1 - beta1, mean)
        square = mul_add(grad * (1 - beta2), grad, load(floats(squares), i, left, one) * beta2)
        store(floats(means), i, left, mean)
        store(floats(squares), i, left, square)
        store(floats(weights), i, left, mul_add(mean / mul_add(sqrt(square), unbias, eps), step_size, weight * shrink))


@kernel
def rmsprop(row: Row) -> None:
    weights, squares, step, grads, settings, count = arguments(row, 6)
    hyper = pointer(settings, np.float64)
    rate, alpha, eps, decay = hyper[0], hyper[1], hyper[2], hyper[3]
    floats(step)[0] += 1
    one = splat(1.0, LANES)
    for i in range(0, count, LANES):
        left = count - i
        weight, grad = load(floats(weights), i, left, one), load(floats(grads), i, left, one)
        if decay != 0:
            grad = mul_add(weight, decay, grad)
        square = mul_add(grad * (1 - alpha), grad, load(floats(squares), i, left, one) * alpha)
        store(floats(squares), i, left, square)
        store(floats(weights), i, left, mul_add(grad / (sqrt(square) + eps), -rate, weight))
