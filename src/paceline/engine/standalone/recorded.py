"""From a function on tensors to a `Listing` between flat arrays, with all that is constant worked out."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from paceline.engine import arguments, passes, primitives
from paceline.engine.codes import Op
from paceline.engine.devices import CPU
from paceline.engine.lowering import lower
from paceline.engine.program import Buffer, Instruction, Unsupported, View
from paceline.engine.recording import Recording
from paceline.engine.runner import tensor_on
from paceline.engine.standalone import as_numpy
from paceline.engine.standalone.listing import Listing, elementwise, simplified
from paceline.engine.trace import Node, Trace


class Place(NamedTuple):
    """Where an input or an output lies within one of the generated function's arguments."""

    argument: str
    offset: int
    dtype: torch.dtype = torch.float32


class Recorded:
    """One call of a function that gives a tuple of tensors. Whatever stands in the way raises `Unsupported`."""

    def __init__(self, function: Callable[..., Sequence[torch.Tensor]], examples: Sequence[np.ndarray]) -> None:
        trace = _record(function, examples)
        by_address = {each.storage.data_ptr(): each for each in trace.identities if each.storage is not None}
        self._inputs = [View.of(tensor, by_address[tensor.data_ptr()]) for tensor in trace.inputs]
        self._outputs: Sequence[View] = trace.outputs
        self._origins: dict[Instruction, Node] = {}
        for node in trace.nodes:
            if node.is_python or any(view.buffer.storage is not None for view in node.written):
                raise Unsupported(f"{node.name} at {node.place} {'is Python' if node.is_python else 'keeps a state'}")
            if node.op is not primitives.require:  # generated code can't raise
                self._origins |= dict.fromkeys(lower([node]).instructions, node)
        for step in self._origins:
            step.essential = False
        for view in self._inputs:
            view.buffer.storage = None

    def _steps_for(self, outputs: Iterable[int]) -> list[Instruction]:
        return passes.remove_dead_code([*self._origins], {self._outputs[i].buffer for i in outputs})

    def inputs_behind(self, outputs: Sequence[int]) -> set[int]:
        """The numbers of the inputs on which those outputs depend."""
        views = [
            *(view for step in self._steps_for(outputs) for view in step.inputs),
            *(self._outputs[i] for i in outputs),
        ]
        buffers = {view.buffer for view in views}
        return {i for i, view in enumerate(self._inputs) if view.buffer in buffers}

    def listing(self, inputs: Mapping[int, Place], outputs: Mapping[int, Place]) -> Listing:
        """All inputs are read before any output is written, so the two may share their places. Call it only once."""
        buffers = {place.argument: Buffer(0) for place in (*inputs.values(), *outputs.values())}

        def at(place: Place, like: View) -> View:
            return View(buffers[place.argument], place.dtype, (), (), place.offset).viewed_as(like.shape)

        needed, body = self.inputs_behind([*outputs]), self._steps_for(outputs)
        steps = [elementwise(Op.COPY, self._inputs[i], at(inputs[i], self._inputs[i])) for i in sorted(needed)]
        is_read = {view.buffer for step in body for view in step.inputs}
        for step in body:
            try:
                steps += simplified(step, is_read)
            except Unsupported:
                node = self._origins[step]
                why = "draws random numbers" if node.is_random else "has no source code"
                raise Unsupported(f"{node.name} at {node.place} {why}") from None
        steps += [elementwise(Op.COPY, at(place, self._outputs[i]), self._outputs[i]) for i, place in outputs.items()]
        return _folded(steps, {buffer: name for name, buffer in buffers.items()})


def _record(function: Callable[..., Sequence[torch.Tensor]], examples: Sequence[np.ndarray]) -> Trace:
    with primitives.GLOBALS_LOCK, torch.random.fork_rng(devices=[]), torch.no_grad():
        function(*map(arguments.private_copy, examples))  # a first call may fill caches
        recording = Recording(arguments.Substitution(tuple(examples), {}, arguments.private_copy), CPU)
        recording.run(function, contextlib.nullcontext())
        recording.conclude()
        if reason := recording.obstacle or recording.change:
            raise Unsupported(reason)
        recording.undo()
    return recording.trace


def _varying(steps: list[Instruction], given: Iterable[Buffer]) -> set[Buffer]:
    """The buffers that depend on those given, or that hold different things at different times."""
    varying, count = set(given), -1
    while count != len(varying):
        count, used = len(varying), set[Buffer]()
        for step in steps:
            written = step.outputs[0].buffer
            if written in used or any(view.buffer in varying for view in step.views):
                varying.add(written)
                used.update(view.buffer for view in step.inputs)
    return varying


def _folded(steps: list[Instruction], names: dict[Buffer, str]) -> Listing:
    dtypes = {view.buffer: view.dtype for step in steps for view in step.views}
    if any(view.dtype != dtypes[view.buffer] for step in steps for view in step.views):
        raise Unsupported("it views the bits of one dtype as another")
    varying = _varying(steps, names)

    def contents(buffer: Buffer) -> np.ndarray:
        whole = View(buffer, dtypes[buffer], (buffer.nbytes // dtypes[buffer].itemsize,), (1,))
        is_blank = buffer.storage is None
        return (torch.zeros(whole.shape, dtype=whole.dtype) if is_blank else tensor_on(buffer.storage, whole)).numpy()  # type: ignore[arg-type]

    known = {buffer: contents(buffer) for buffer in dtypes if buffer not in varying}
    as_numpy.run([step for step in steps if step.outputs[0].buffer in known], known)
    steps = [step for step in steps if step.outputs[0].buffer in varying]
    constants: dict[str, np.ndarray] = {}
    scratch: dict[str, tuple[torch.dtype, int]] = {}
    offsets, _ = passes.place_buffers(steps, {*names, *known})
    blocks: dict[tuple[int, torch.dtype], str] = {}
    for view in (view for step in steps for view in step.views if view.buffer not in names):
        if view.buffer in known:
            names[view.buffer] = name = f"w{len(constants)}"
            constants[name] = known[view.buffer]
        else:
            names[view.buffer] = name = blocks.setdefault((offsets[view.buffer], view.dtype), f"t{len(blocks)}")
            size = view.buffer.nbytes // view.dtype.itemsize
            scratch[name] = view.dtype, max(size, scratch.get(name, (None, 0))[1])
    return Listing(steps, names, constants, scratch)
