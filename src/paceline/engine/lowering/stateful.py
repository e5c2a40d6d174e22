"""Lowering rules for `engine.primitives`."""

import math

from paceline.engine.codes import ADAM_TASK, Kernel, Op
from paceline.engine.lowering.algebra import Array, constant, float32_only
from paceline.engine.lowering.rules import lowers
from paceline.engine.program import Instruction, Unsupported
from paceline.errors import DivergedError


def _flat_floats(*arrays: Array) -> None:
    float32_only(*arrays)
    if not all(array.is_contiguous for array in arrays):
        raise Unsupported("tensors that are not contiguous")


@lowers("paceline.uniform")
def uniform(out: Array, stream: Array) -> list[Instruction]:
    _flat_floats(out)
    return [Instruction(Kernel.UNIFORM, [out, stream], [], [out.size])]


@lowers("paceline.adam")
def adam(
    weights: Array, means: Array, squares: Array, step: Array, grads: Array, settings: Array, decoupled: bool
) -> list[Instruction]:
    _flat_floats(weights, means, squares, step)
    inputs, tasks = (grads.contiguous(), settings), math.ceil(weights.size / ADAM_TASK)
    count, options = step.strided([1], [0]), {"decoupled": decoupled}
    return [
        Instruction(Kernel.MAP, [count], [count, constant(1, step.dtype).expand([1])], op=Op.ADD),
        Instruction(Kernel.ADAM, [weights, means, squares], [step, *inputs], [weights.size], tasks, options=options),
    ]


@lowers("paceline.rmsprop")
def rmsprop(weights: Array, squares: Array, step: Array, grads: Array, settings: Array) -> list[Instruction]:
    _flat_floats(weights, squares, step)
    return [Instruction(Kernel.RMSPROP, [weights, squares, step], [grads.contiguous(), settings], [weights.size])]


@lowers("paceline.require")
def require(condition: Array, message: str) -> list[Instruction]:
    inputs, error = condition.contiguous(), (DivergedError, message)
    return [Instruction(Kernel.REQUIRE, [], [inputs], [condition.size], essential=True, error=error)]
