"""Turns a recorded trace into instructions: kernel calls where there is a rule, PyTorch otherwise."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from paceline.engine.codes import DTYPE_CODES, Kernel
from paceline.engine.lowering import movement, pointwise, products, reductions, stateful  # noqa: F401
from paceline.engine.lowering.algebra import Array, Operand, as_array, copy
from paceline.engine.lowering.rules import RULES
from paceline.engine.program import Instruction, Unsupported, View
from paceline.engine.trace import Node


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    native: Counter[str] = field(default_factory=Counter)
    """How often each operation was lowered to kernels."""
    foreign: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The same for each (operation, reason, place) that was not."""


def lower(nodes: list[Node]) -> Program:
    program = Program()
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


def _lower_node(node: Node) -> list[Instruction]:
    if node.is_python:
        raise Unsupported("marked as uncaptured")
    if node.is_random:
        raise Unsupported("drawn by a torch generator")
    name, overload = node.name.removesuffix("_"), node.op._overloadname
    single = name.removeprefix("_foreach_")
    rule = RULES.get(f"{name}.{overload}") or RULES.get(name) or RULES.get(single)
    if rule is None or any(argument.is_out for argument in node.op._schema.arguments):
        raise Unsupported("no kernel")
    for view in node.operands + [result for result in node.results if result]:
        if view.dtype not in DTYPE_CODES or view.size == 0:
            raise Unsupported("an empty tensor" if view.size == 0 else f"{view.dtype} operands")

    args, kwargs = pytree.tree_map_only(View, _as_array, (node.args, node.kwargs))
    targets = node.results or node.written
    if single == name:
        return _store(rule(*args, **kwargs), targets)
    if overload == "Tensor" and single.startswith("addc"):
        raise Unsupported("a tensor of factors")
    instructions = []
    for i, target in enumerate(targets):
        instructions += _store(rule(*(a[i] if isinstance(a, list) else a for a in args), **kwargs), [target])
    return instructions


def _as_array(view: View) -> Array:
    return Array(view.buffer, view.dtype, view.shape, view.strides, view.offset)


def _store(results: Any, targets: Any) -> list[Instruction]:
    """Instructions that work out a rule's `results` and leave them in `targets`."""
    if isinstance(results, Instruction):
        return [*_schedule(results.inputs), results]
    pairs = zip(results if isinstance(results, tuple) else [results], targets, strict=True)
    fitted = [(_fit(result, target), target) for result, target in pairs if result is not None and target]
    instructions = _schedule([result for result, _ in fitted])
    for result, target in fitted:
        if len(fitted) > 1 and sum(other.buffer is result.buffer for other, _ in fitted) > 1:
            instructions += copy(target, result)
        elif not _redirect(instructions, result, target):
            if result.buffer.overlaps(target.buffer):
                result = result.clone()
                instructions += _schedule([result])
            instructions += copy(target, result)
    return instructions


def _fit(result: Operand, target: View) -> Array:
    array = as_array(result, target.dtype)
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
        pending, view.buffer.pending = view.buffer.pending, []
        for instruction in pending:
            instructions += [*_schedule(instruction.inputs), instruction]
    return instructions


def _redirect(instructions: list[Instruction], result: View, target: View) -> bool:
    """Has `instructions` write `result` straight to `target`, if that is safe, to save a copy."""
    writers = [i for i, step in enumerate(instructions) if any(out.buffer is result.buffer for out in step.outputs)]
    whole = result.offset == 0 and result.size * result.dtype.itemsize == result.buffer.nbytes
    if not writers or not whole or result.layout != target.layout:
        return False
    for step in instructions[writers[0] :]:
        for view in step.inputs:
            same_start = view.buffer is target.buffer and view.offset == target.offset
            same_elements = same_start and view.layout == target.layout
            in_place = step is instructions[-1] and step.kernel in (Kernel.MAP, Kernel.MAP_EXACT) and same_elements
            if view.buffer.overlaps(target.buffer) and not (in_place and len(writers) == 1):
                return False

    def moved(view: View) -> View:
        if view.buffer is not result.buffer:
            return view
        return dataclasses.replace(view, buffer=target.buffer, offset=view.offset + target.offset)

    for step in instructions:
        step.outputs, step.inputs = [*map(moved, step.outputs)], [*map(moved, step.inputs)]
    return True


def _through_pytorch(node: Node) -> Instruction:
    leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
    created = [(i, result) for i, result in enumerate(node.results) if result and result not in node.written]
    outputs = [result for _, result in created] + node.written

    def bind(*tensors: torch.Tensor) -> Any:
        supply = iter(tensors)
        bound = [next(supply) if isinstance(leaf, View) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(bound, structure)
        targets = [(i, next(supply)) for i, _ in created]

        def call() -> None:
            # Some kernels keep a workspace only with gradients enabled. Autocast has had its say already.
            with torch.set_grad_enabled(node.grad_enabled), torch._C._DisableAutocast():
                results = node.op(*args, **kwargs)
            for i, target in targets:
                result = results if isinstance(results, torch.Tensor) else results[i]
                if result.shape != target.shape:
                    raise RuntimeError(f"the shape of {node.name} at {node.place} depends on data: run it eagerly")
                target.copy_(result)

        return call

    pure = getattr(node.op, "namespace", None) == "aten" and not node.is_random and bool(outputs)
    return Instruction(bind, outputs, node.operands, essential=not pure)
