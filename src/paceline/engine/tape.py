"""A trace made runnable: a table of kernel calls at fixed addresses, with any calls to PyTorch between."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from paceline.engine import passes
from paceline.engine.blocks import split_into_blocks
from paceline.engine.codes import Kernel
from paceline.engine.lowering import lower
from paceline.engine.program import Instruction, View
from paceline.engine.sums import regroup_sums
from paceline.engine.table import Table
from paceline.engine.trace import Trace

_grad_of = operator.attrgetter("grad")


class Tape:
    """Owns, or keeps alive, every buffer that its table points to. Not thread-safe by itself."""

    def __init__(self, trace: Trace) -> None:
        kept = {leaf.buffer for leaf in pytree.tree_leaves(trace.outputs) if isinstance(leaf, View)}
        program = lower(split_into_blocks(regroup_sums(trace.nodes, kept), kept))
        self.native, self.foreign = program.native, program.foreign
        self.uses_torch_generator = any(node.is_random or node.is_python for node in trace.nodes)
        self.instructions = program.instructions
        for improve in (passes.share_copies, passes.remove_dead_code, passes.fuse_activations):
            self.instructions = improve(self.instructions, kept)
        self._offsets, size = passes.place_buffers(self.instructions, kept)
        self._arena = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        self._tables: list[Table] = []
        self._stages: list[Callable[[], Any]] = list(trace.prologue)
        for native, group in itertools.groupby(self.instructions, lambda step: isinstance(step.kernel, Kernel)):
            steps = list(group)
            self._stages += [self._native_stage(steps)] if native else map(self._foreign_stage, steps)

        self._inputs = [(tensor, _array_of(tensor)) for tensor in trace.inputs]
        self._results = self._copier(trace.outputs)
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
        return self._results()

    def _copier(self, outputs: Any) -> Callable[[], Any]:
        """A function that gives `outputs` anew, with a copy of each view."""
        if isinstance(outputs, View):
            return self._tensor(outputs).clone
        # One level at a time, and the commonest kinds without pytree, which is slow.
        children, structure = pytree.tree_flatten(outputs, is_leaf=lambda part: part is not outputs)
        if structure.is_leaf():
            return lambda: outputs
        copiers = [*map(self._copier, children)]
        if type(outputs) is tuple:
            return lambda: tuple(map(operator.call, copiers))
        if type(outputs) is dict:
            keys = list(outputs)
            return lambda: dict(zip(keys, map(operator.call, copiers), strict=True))
        return lambda: pytree.tree_unflatten(map(operator.call, copiers), structure)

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
        self._tables.append(Table(steps, self._address))
        return self._tables[-1].runner()

    def _address(self, view: View) -> int:
        storage, start = self._locate(view)
        return storage.data_ptr() + start


def _array_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.numpy()
    except TypeError:  # a dtype that NumPy lacks, so the input was never an array
        return None
