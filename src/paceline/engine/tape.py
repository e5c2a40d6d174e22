"""A trace made runnable: a table of kernel calls at fixed addresses, with any calls to PyTorch between."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from paceline.engine import passes
from paceline.engine.codes import ROW_WIDTH, Kernel
from paceline.engine.lowering import lower
from paceline.engine.program import Instruction, View
from paceline.engine.trace import Trace

_grad_of = operator.attrgetter("grad")


class Tape:
    """Owns, or keeps alive, every buffer that its table points to. Not thread-safe by itself."""

    def __init__(self, trace: Trace) -> None:
        leaves, self._structure = pytree.tree_flatten(trace.outputs)
        kept = {leaf.buffer for leaf in leaves if isinstance(leaf, View)}
        program = lower(trace.nodes)
        self.native, self.foreign = program.native, program.foreign
        self.uses_torch_generator = any(node.is_random or node.is_python for node in trace.nodes)
        self.instructions = passes.fuse_activations(passes.remove_dead_code(program.instructions, kept), kept)
        self._offsets, size = passes.place_buffers(self.instructions, kept)
        self._arena = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        self._tables: list[np.ndarray] = []
        self._stages: list[Callable[[], Any]] = list(trace.prologue)
        for native, group in itertools.groupby(self.instructions, lambda step: isinstance(step.kernel, Kernel)):
            steps = list(group)
            self._stages += [self._native_stage(steps)] if native else map(self._foreign_stage, steps)

        self._inputs = [(tensor, _array_of(tensor)) for tensor in trace.inputs]
        self._outputs = [self._tensor(leaf) if isinstance(leaf, View) else leaf for leaf in leaves]
        self._returns_none = trace.outputs is None
        changed = [grad for grad in trace.gradients if grad.after is not grad.before or grad.overwritten]
        self._leaves, self._grads = [grad.leaf for grad in changed], [grad.after for grad in changed]

    @property
    def arena_bytes(self) -> int:
        return self._arena.nbytes()

    def run(self, inputs: Sequence[torch.Tensor | np.ndarray]) -> Any:
        if inputs:
            for (tensor, array), value in zip(self._inputs, inputs, strict=True):
                if isinstance(value, torch.Tensor):
                    tensor.copy_(value)
                else:
                    array[...] = value
        for stage in self._stages:
            stage()
        if self._leaves and not all(map(operator.is_, map(_grad_of, self._leaves), self._grads)):
            for leaf, grad in zip(self._leaves, self._grads, strict=True):
                leaf.grad = grad
        if self._returns_none:
            return None
        outputs = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in self._outputs]
        return outputs[0] if self._structure.is_leaf() else pytree.tree_unflatten(outputs, self._structure)

    def _locate(self, view: View) -> tuple[torch.UntypedStorage, int]:
        """The storage that holds `view`, and the offset of its first element in bytes."""
        start = view.offset * view.dtype.itemsize
        if view.buffer.storage is None:
            return self._arena, self._offsets[view.buffer] + start
        return view.buffer.storage, start

    def _tensor(self, view: View) -> torch.Tensor:
        storage, start = self._locate(view)
        return torch.empty(0, dtype=view.dtype).set_(storage, start // view.dtype.itemsize, view.shape, view.strides)

    def _foreign_stage(self, step: Instruction) -> Callable[[], None]:
        assert callable(step.kernel)
        return step.kernel(*map(self._tensor, step.inputs + step.outputs))

    def _native_stage(self, steps: list[Instruction]) -> Callable[[], Any]:
        from paceline.engine.kernels.walk import run_rows

        table = np.zeros((len(steps), ROW_WIDTH), np.int64)
        for row, step in zip(table, steps, strict=True):
            addresses = [storage.data_ptr() + start for storage, start in map(self._locate, step.views)]
            assert isinstance(step.kernel, Kernel)
            cells = [step.kernel, *addresses, *step.numbers]
            row[: len(cells)] = cells
        self._tables.append(table)
        run = functools.partial(run_rows, table.ctypes.data, len(steps))
        if not any(step.error for step in steps):
            return run

        def run_checked() -> None:
            if (failed := run()) >= 0:
                kind, message = steps[failed].error or (RuntimeError, "a kernel failed")
                raise kind(f"{message} (at {steps[failed].place})")

        return run_checked


def _array_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.numpy()
    except TypeError:  # a dtype that NumPy lacks, so the input was never an array
        return None
