"""What a tape and a graph share: taking inputs, giving results, and leaving gradients as eager code would."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine.internals import pytree
from paceline.engine.program import Buffer, View
from paceline.engine.trace import Trace

_grad_of = operator.attrgetter("grad")


def output_buffers(trace: Trace) -> set[Buffer]:
    outputs = [*pytree.tree_leaves(trace.outputs), *(view for *_, view in trace.stores)]
    return {leaf.buffer for leaf in outputs if isinstance(leaf, View)}


class Runner:
    """Runs a trace, as `stages` that work at fixed addresses. Not thread-safe by itself."""

    def __init__(self, trace: Trace, stages: list[Callable[[], Any]]) -> None:
        self.uses_torch_generator = any(node.is_random or node.is_python for node in trace.nodes)
        stores = [functools.partial(_store, holder, key, self._tensor(view)) for holder, key, view in trace.stores]
        self._stages: list[Callable[[], Any]] = [*trace.prologue, *stages, *stores]
        self._inputs = [(tensor, _array_of(tensor)) for tensor in trace.inputs]
        self._results = None if trace.outputs is None else self._copier(trace.outputs)
        changed = [grad for grad in trace.gradients if grad.after is not grad.before or grad.overwritten]
        self._leaves, self._grads = [grad.leaf for grad in changed], [grad.after for grad in changed]

    def run(self, inputs: Sequence[Tensor | np.ndarray]) -> Any:
        if inputs:
            for (tensor, array), value in zip(self._inputs, inputs, strict=True):
                if isinstance(value, Tensor):
                    tensor.copy_(value)
                else:
                    array[...] = value
        for stage in self._stages:
            stage()
        if self._leaves:
            self._set_gradients()
        return self._results and self._results()

    def _set_gradients(self) -> None:
        """Leaves each `.grad` as the function would have."""
        if not all(map(operator.is_, map(_grad_of, self._leaves), self._grads)):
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
