"""What a tape and a graph share: taking inputs, giving results, and leaving gradients as eager code would."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine.driver import Stage
from paceline.engine.driver.stages import Read, Watch
from paceline.engine.internals import pytree
from paceline.engine.program import Buffer, View
from paceline.engine.trace import Trace

_UNKNOWN = object()


def output_buffers(trace: Trace) -> set[Buffer]:
    outputs = [*pytree.tree_leaves(trace.outputs), *(view for *_, view in trace.stores)]
    return {leaf.buffer for leaf in outputs if isinstance(leaf, View)}


class Runner:
    """A trace as `stages` that work at fixed addresses. Before them comes `take`, and after them `results`."""

    def __init__(self, trace: Trace, stages: list[Stage | Callable[[], Any]]) -> None:
        self.uses_torch_generator = any(node.is_random or node.is_python for node in trace.nodes)
        stores = [functools.partial(_store, holder, key, self._tensor(view)) for holder, key, view in trace.stores]
        self._inputs = [(tensor, _array_of(tensor)) for tensor in trace.inputs]
        self._outputs, self.results = trace.outputs, self._copier(trace.outputs)
        changed = [grad for grad in trace.gradients if grad.after is not grad.before or grad.overwritten]
        self._leaves, self._grads = [grad.leaf for grad in changed], [grad.after for grad in changed]
        gradients = Watch([functools.partial(getattr, leaf, "grad") for leaf in self._leaves], self._grads)
        prologue = [_unless_unchanged(function, sources()) for function, sources in trace.prologue.items()]
        self.stages = [*prologue, *stages, *stores, changed and gradients.stage(self._set_gradients)]

    def take(self, inputs: Sequence[Tensor | np.ndarray]) -> None:
        for (tensor, array), value in zip(self._inputs, inputs, strict=True):
            if isinstance(value, Tensor):
                tensor.copy_(value)
            else:
                array[...] = value

    def memory(self) -> tuple[list[Any], Any]:
        """An array for each input, and the results as the tensors that each run overwrites."""
        return [array for _, array in self._inputs], pytree.tree_map_only(View, self._tensor, self._outputs)

    def _set_gradients(self) -> None:
        """Leaves each `.grad` as the function would have."""
        for leaf, grad in zip(self._leaves, self._grads, strict=True):
            leaf.grad = grad

    def _tensor(self, view: View) -> Tensor:
        raise NotImplementedError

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


def _unless_unchanged(function: Callable[[], Any], reads: list[Read]) -> Stage:
    def call() -> None:
        function()
        watch.expect([value if _is_constant(value) else _UNKNOWN for value in watch.read()])

    watch = Watch(reads, [_UNKNOWN] * len(reads))
    return watch.stage(call)


def _is_constant(value: Any) -> bool:
    """Unlike a tensor or a list, which can change and stay the same object."""
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (float, int, np.float64)


def tensor_on(storage: torch.UntypedStorage, view: View, start: int = 0) -> Tensor:
    """`view`, of a buffer that begins `start` bytes into `storage`."""
    offset = start // view.dtype.itemsize + view.offset
    return torch.empty(0, dtype=view.dtype, device=storage.device).set_(storage, offset, view.shape, view.strides)


def _store(namespace: dict[str, Any], key: str, tensor: Tensor) -> None:
    namespace[key] = tensor.clone()


def _array_of(tensor: Tensor) -> Any:
    try:
        return tensor.numpy()
    except TypeError:  # a dtype that NumPy lacks, or another device, so the input was never an array
        return None
