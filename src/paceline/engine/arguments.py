"""Splits a captured function's arguments into inputs, which vary freely, and all else, which is baked in."""

import copy
import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine.internals import version_of

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, torch.dtype, torch.device)
_NESTED = (tuple, list, dict)


def _is_input(value: Any) -> bool:
    """Parameters are not: gradients must reach the very object that was passed. Nor is a tensor with attributes."""
    return isinstance(value, np.ndarray) or (type(value) is Tensor and not value.requires_grad and not value.__dict__)


def signature(args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """Equal for calls that one tape can serve. Appends the call's inputs to `inputs`."""
    described = [id(value) if _is_opaque(value.__class__) else _describe(value, inputs) for value in args]
    return described, kwargs and _describe(kwargs, inputs)


def goes_by_identity(value: Any) -> bool:
    """Whether an argument's part in a signature follows from its `id`."""
    return value is None or type(value) is bool or _is_opaque(value.__class__)


@functools.lru_cache(maxsize=256)
def _is_opaque(cls: type) -> bool:
    return not issubclass(cls, (*_NESTED, *PLAIN, np.ndarray, Tensor))


def _describe(value: Any, inputs: list[Any]) -> Any:
    if value is True or value is False or value is None:
        return type(value), value
    if isinstance(value, _NESTED):
        attributes = () if type(value) in _NESTED else _describe(getattr(value, "__dict__", None), [])
        if isinstance(value, dict):
            return type(value), attributes, [(type(key), key, _describe(item, inputs)) for key, item in value.items()]
        return type(value), attributes, [_describe(item, inputs) for item in value]
    if _is_input(value):
        for position, earlier in enumerate(inputs):
            if earlier is value:
                return "the same as input", position
        inputs.append(value)
        if isinstance(value, np.ndarray):
            return np.ndarray, value.shape, value.dtype
        return (
            Tensor,
            value.shape,
            value.dtype,
            value.is_cpu or value.device,
            value.layout is torch.strided and value.stride(),
        )
    if isinstance(value, float):
        return type(value), value.hex()  # which tells -0.0 from 0.0, and makes NaN equal itself
    # An object's id stays its own, because the tape keeps its arguments.
    return (type(value), value) if isinstance(value, PLAIN) else id(value)


class Substitution:
    """A call's arguments, with `replace(value)` in place of each input."""

    def __init__(self, args: Any, kwargs: Any, replace: Callable[[Any], Tensor]) -> None:
        self._replace = replace
        self.tensors: list[Tensor] = []
        self._inputs: list[Any] = []
        self._containers: list[tuple[Any, Any, list[Any]]] = []
        """The caller's list or dict, the one made to stand for it, and what that held at first."""
        self.args, self.kwargs = self._substitute((args, kwargs))

    @property
    def made(self) -> list[Any]:
        """What the function gets that is not the caller's."""
        return [*self.tensors, *(substitute for _, substitute, _ in self._containers)]

    @property
    def has_arrays(self) -> bool:
        return any(isinstance(value, np.ndarray) for value in self._inputs)

    def were_changed(self) -> bool:
        """Whether the function did something to its arguments that a tape would keep from the caller."""
        has_gradient = any(tensor.is_leaf and tensor.grad is not None for tensor in self.tensors)
        return has_gradient or bool(self._changed_containers())

    def hand_back_tensors(self) -> None:
        """Does to the caller's inputs what the function did to their copies."""
        for value, tensor in zip(self._inputs, self.tensors, strict=True):
            original = as_tensor(value)
            if version_of(tensor):
                (original if original.shape == tensor.shape else original.resize_(tensor.shape)).copy_(tensor)
            if tensor.requires_grad and tensor.is_leaf:
                original.requires_grad_().grad = tensor.grad

    def hand_back_containers(self) -> None:
        originals = {id(tensor): value for tensor, value in zip(self.tensors, self._inputs, strict=True)}
        originals.update((id(substitute), original) for original, substitute, _ in self._containers)
        for original, substitute in self._changed_containers():
            original.clear()
            if isinstance(original, dict):
                original.update((key, originals.get(id(item), item)) for key, item in substitute.items())
            else:
                original.extend(originals.get(id(item), item) for item in substitute)

    def _changed_containers(self) -> list[tuple[Any, Any]]:
        return [(old, new) for old, new, contents in self._containers if not _identical(contents, _contents(new))]

    def _substitute(self, value: Any) -> Any:
        if _is_input(value):
            for earlier, tensor in zip(self._inputs, self.tensors, strict=True):
                if earlier is value:
                    return tensor
            self._inputs.append(value)
            self.tensors.append(self._replace(value))
            return self.tensors[-1]
        if not isinstance(value, _NESTED):
            return value
        old = list(value.values() if isinstance(value, dict) else value)
        new = [self._substitute(item) for item in old]
        if _identical(old, new):
            return value
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(new)
        substitute = copy.copy(value)  # which keeps a subclass and its attributes
        for key, item in zip(value if isinstance(value, dict) else range(len(new)), new, strict=True):
            substitute[key] = item
        self._containers.append((value, substitute, _contents(substitute)))
        return substitute


def _contents(container: list[Any] | dict[Any, Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _identical(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    if isinstance(value, Tensor):
        return value
    shareable = value.flags.writeable and all(stride >= 0 for stride in value.strides)
    return torch.from_numpy(value if shareable else value.copy())


def private_copy(value: Tensor | np.ndarray) -> Tensor:
    """With the strides of a tensor, since code can ask for them."""
    with torch.inference_mode(False):  # the tape goes on writing to it, in any mode
        if isinstance(value, np.ndarray) or 0 in value.stride() or not value.numel():
            return as_tensor(value).clone(memory_format=torch.contiguous_format)
        span = 1 + sum((length - 1) * stride for length, stride in zip(value.shape, value.stride(), strict=True))
        return value.as_strided([span], [1]).clone().as_strided(value.shape, value.stride()).data
