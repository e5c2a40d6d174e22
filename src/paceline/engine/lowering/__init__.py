"""Turns a recorded trace into instructions: kernel calls where there is a rule, PyTorch otherwise."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.engine.codes import DTYPES, Kernel
from paceline.engine.internals import DisableAutocast
from paceline.engine.lowering import (  # noqa: F401
    attention,
    convolution,
    movement,
    normalization,
    pointwise,
    products,
    reductions,
    stateful,
)
from paceline.engine.lowering.algebra import Array, Operand, as_array, copy
from paceline.engine.lowering.rules import RULES
from paceline.engine.program import Instruction, Unsupported, View
from paceline.engine.schema import map_call, schema_of
from paceline.engine.trace import Node

_WITH_PLACEHOLDERS = ("empty", "native_batch_norm", "native_batch_norm_backward")
"""Batch norm has empty tensors in place of those that its mode doesn't use."""


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    native: Counter[str] = field(default_factory=Counter)
    """How often each operation was lowered to kernels."""
    foreign: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The same for each (operation, reason, place) that was not."""


def lower(nodes: list[Node]) -> Program:
    program = Program()
    factors = (node.operands[-1] for node in nodes if node.name in ("mm", "addmm") and node.operands)
    for (buffer, _), count in Counter((view.buffer, view.geometry) for view in factors).items():
        buffer.repeats = max(buffer.repeats, count)
    for node in nodes:
        try:
            instructions = _lower_node(node)
            program.native[node.name] += 1
        except Unsupported as reason:
            instructions = [_through_pytorch(node)]
            program.foreign[node.name, str(reason), node.place] += 1
        for instruction in instructions:
            instruction.place = node.place
        program.instructions += instructions
    return program


@functools.cache
def _rule_for(op: Any) -> tuple[Callable[..., Any] | str, bool]:
    """The rule or the reason why there is none, and whether it is to be applied to each item of lists."""
    schema = schema_of(op)
    name = schema.name.removesuffix("_")
    single = name.removeprefix("_foreach_")
    rule = RULES.get(f"{name}.{schema.overload}") or RULES.get(name) or RULES.get(single)
    if schema.is_random:
        return "drawn by a torch generator", False
    if single != name and schema.overload == "Tensor" and single.startswith("addc"):
        return "a tensor of factors", False
    return "no kernel" if rule is None or schema.has_out else rule, single != name


def has_rule(node: Node) -> bool:
    return not node.is_python and not isinstance(_rule_for(node.op)[0], str)


def _lower_node(node: Node) -> list[Instruction]:
    rule, for_each = ("marked as uncaptured", False) if node.is_python else _rule_for(node.op)
    if isinstance(rule, str):
        raise Unsupported(rule)
    for view in (*node.operands, *node.results):
        if view and (view.dtype not in DTYPES or (0 in view.shape and node.name not in _WITH_PLACEHOLDERS)):
            raise Unsupported("an empty tensor" if view.size == 0 else f"{view.dtype} operands")

    args, kwargs = map_call(View, _as_array, node.args, node.kwargs)
    targets = node.results + [view for view in node.written if view not in node.results]
    if not for_each:
        return _store(rule(*args, **kwargs), targets)
    instructions = []
    for i, target in enumerate(targets):
        instructions += _store(rule(*(a[i] if isinstance(a, list) else a for a in args), **kwargs), [target])
    return instructions


def _as_array(view: View) -> Array:
    return Array(view.buffer, view.dtype, view.shape, view.strides, view.offset)


def _store(results: Any, targets: Any) -> list[Instruction]:
    """Instructions that work out a rule's `results` and leave them in `targets`."""
    if isinstance(results, list):
        return [each for step in results for each in (*_schedule(step.inputs), step)]
    pairs = zip(results if isinstance(results, tuple) else [results], targets, strict=True)
    fitted = [
        (_fit(result, target), target) for result, target in pairs if result is not None and target and target.size
    ]
    instructions = _schedule([result for result, _ in fitted])
    for result, target in fitted:
        if len(fitted) > 1 and sum(other.buffer is result.buffer for other, _ in fitted) > 1:
            instructions.append(copy(target, result))
        elif not _redirect(instructions, result, target):
            if result.buffer.overlaps(target.buffer):
                result = result.clone()
                instructions += _schedule([result])
            instructions.append(copy(target, result))
    return instructions


def _fit(result: Operand, target: View) -> Array:
    array = as_array(result, target.dtype)
    if array.shape == target.shape:
        return array
    if array.size != target.size:
        return array.expand(target.shape)
    if [length for length, _ in array.layout] != [length for length, _ in target.layout]:
        return array.reshape(target.shape)
    strides = iter(stride for _, stride in array.layout)
    return array.strided(target.shape, [0 if length == 1 else next(strides) for length in target.shape])


def _schedule(views: list[Any]) -> list[Instruction]:
    """Takes the instructions that `views` wait for, in an order that works."""
    instructions: list[Instruction] = []
    for view in views:
        if pending := view.buffer.pending:
            view.buffer.pending = []
            for instruction in pending:
                instructions += [*_schedule(instruction.inputs), instruction]
    return instructions


def _redirect(instructions: list[Instruction], result: View, target: View) -> bool:
    """Has `instructions` write `result` straight to `target`, if that is safe, to save a copy."""
    source, buffer = result.buffer, target.buffer
    writers = [i for i, step in enumerate(instructions) for out in step.outputs if out.buffer is source]
    whole = result.offset == 0 and result.size * result.dtype.itemsize == source.nbytes
    if not writers or not whole or result.layout != target.layout:
        return False
    later = instructions[writers[0] :]
    for step in later:
        for view in step.inputs:
            if view.buffer.overlaps(buffer):
                (out, *_), is_last_map = step.outputs, step is later[-1] and step.kernel == Kernel.MAP
                same_elements = view.buffer is buffer and view.geometry == out.moved(buffer, target.offset).geometry
                if not (same_elements and is_last_map and len(writers) == 1):
                    return False
    for step in later:
        for views in (step.outputs, step.inputs):
            for i, view in enumerate(views):
                if view.buffer is source:
                    views[i] = view.moved(buffer, target.offset)
    return True


def _through_pytorch(node: Node) -> Instruction:
    created = [(i, result) for i, result in enumerate(node.results) if result and result not in node.written]
    outputs = [result for _, result in created] + node.written

    def bind(*tensors: torch.Tensor) -> Any:
        supply = iter(tensors)
        args, kwargs = map_call(View, lambda _: next(supply), node.args, node.kwargs)
        targets = [(i, next(supply)) for i, _ in created]

        def call() -> None:
            # Some kernels keep a workspace only with gradients enabled. Autocast has had its say already.
            with torch.set_grad_enabled(node.grad_enabled), DisableAutocast():
                results = node.op(*args, **kwargs)
            for i, target in targets:
                result = results if isinstance(results, torch.Tensor) else results[i]
                if result.shape != target.shape:
                    raise RuntimeError(f"the shape of {node.name} at {node.place} depends on data: run it eagerly")
                target.copy_(result)

        return call

    pure = getattr(node.op, "namespace", None) == "aten" and not node.is_random and bool(outputs)
    return Instruction(bind, outputs, node.operands, essential=not pure)
