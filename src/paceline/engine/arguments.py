"""Splits a captured function's arguments into inputs, which vary freely, and all else, which is baked in."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine.snapshots import PLAIN

_NESTED = (tuple, list, dict)


def _is_input(value: Any) -> bool:
    """Parameters are not: gradients must reach the very object that was passed."""
    return isinstance(value, np.ndarray) or (type(value) is Tensor and not value.requires_grad)


def signature(args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Any]) -> Any:
    """Equal for calls that one tape can serve. Appends the call's inputs to `inputs`."""
    mode = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    return (mode, _describe(args, inputs), kwargs and _describe(kwargs, inputs)) if args or kwargs else mode


def _describe(value: Any, inputs: list[Any]) -> Any:
    if isinstance(value, _NESTED):
        if isinstance(value, dict):
            return type(value), [(key, _describe(item, inputs)) for key, item in value.items()]
        return type(value), [_describe(item, inputs) for item in value]
    if _is_input(value):
        inputs.append(value)
        return type(value), value.shape, value.dtype, getattr(value, "is_cpu", True)
    # An object's id stays its own, because the tape's guards hold on to it.
    return (type(value), value) if isinstance(value, PLAIN) else id(value)


def _map(value: Any, function: Callable[[Any], Any]) -> Any:
    if not isinstance(value, _NESTED):
        return function(value)
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_map(item, function) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new, strict=True))
    return getattr(type(value), "_make", type(value))(new)


def replace_inputs(value: Any, replace: Callable[[Any], Tensor]) -> Any:
    return _map(value, lambda leaf: replace(leaf) if _is_input(leaf) else leaf)


def objects(value: Any) -> list[Any]:
    """What the function gets as it is, and so could change: all but the inputs and their containers."""
    inputs: list[Any] = []
    _describe(value, inputs)
    if not inputs and not isinstance(value, tuple):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, _NESTED) else ()
    return [found for item in items for found in objects(item)]


def as_tensor(value: Tensor | np.ndarray) -> Tensor:
    if isinstance(value, Tensor):
        return value
    shareable = value.flags.writeable and all(stride >= 0 for stride in value.strides)
    return torch.from_numpy(value if shareable else value.copy())
