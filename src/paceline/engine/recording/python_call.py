"""Shows a function that is marked as `uncaptured` what it would see in eager code."""

from collections.abc import Callable

import torch
from torch import Tensor

from paceline.engine.internals import DisableTorchFunction


class PythonCall:
    """Called by a tape with the function's tensors, followed by the gradients of `with_grad`."""

    def __init__(
        self, function: Callable[..., None], transient: list[bool], with_grad: list[Tensor], without_grad: list[Tensor]
    ) -> None:
        self.__qualname__ = getattr(function, "__qualname__", type(function).__name__)
        self._function = function
        self._transient = transient
        self._leaves = with_grad + without_grad

    def __call__(self, *tensors: Tensor) -> None:
        count = len(self._transient)
        grads: list[Tensor | None] = [*tensors[count:]]
        grads += [None] * (len(self._leaves) - len(grads))
        outer_grads = [leaf.grad for leaf in self._leaves]
        self._set_grads(grads)
        try:
            self._call(tensors[:count])
            if any(leaf.grad is not grad for leaf, grad in zip(self._leaves, grads, strict=True)):
                raise RuntimeError(f"{self.__qualname__} replaces a .grad: do that outside uncaptured()")
        finally:
            self._set_grads(outer_grads)

    def _call(self, tensors: tuple[Tensor, ...]) -> None:
        # The function may keep what it gets, while the tape uses a transient tensor's memory again.
        given = [x.clone() if transient else x for x, transient in zip(tensors, self._transient, strict=True)]
        with DisableTorchFunction():
            self._function(*given)
        for tensor, copy in zip(tensors, given, strict=True):
            if copy is not tensor and not _same_values(copy, tensor):
                tensor.copy_(copy.detach())

    def _set_grads(self, grads: list[Tensor | None]) -> None:
        for leaf, grad in zip(self._leaves, grads, strict=True):
            leaf.grad = grad


def _same_values(x: Tensor, y: Tensor) -> bool:
    return torch.equal(x, y) or torch.allclose(x, y, rtol=0, atol=0, equal_nan=True)
