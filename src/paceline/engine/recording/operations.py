"""What a recording must know of an ATen operation and of its tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.engine import primitives
from paceline.engine.guards.known import Role, role_of
from paceline.engine.internals import get_frame, is_zero_tensor
from paceline.engine.lowering import has_rule
from paceline.engine.places import place
from paceline.engine.schema import Schema, schema_of
from paceline.engine.trace import Node

aten = torch.ops.aten
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
"""Their schemas hide that they update the running statistics."""
_VALIDATORS = (torch.distributions.constraints.__file__, torch.distributions.distribution.__file__)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list):
            tensors += tensors_in(value)
    return tensors


def written_by(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if schema.name in _BATCH_NORMS and args[5]:
        return tensors_in([*args[3:5], *kwargs.values()])
    if not schema.writes:
        return []
    return tensors_in(args[position] if position < len(args) else kwargs.get(name) for position, name in schema.writes)


def generator_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator:
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
    return given[0] if given else torch.default_generator


def shape_depends_on_data(node: Node) -> bool:
    if node.op is aten.index.Tensor:  # tagged as such, but that is true of masks only
        return any(index.dtype in (torch.bool, torch.uint8) for index in node.operands[1:])
    return schema_of(node.op).has_dynamic_shape


def is_validating() -> bool:
    """Whether the code in progress is a check of `torch.distributions` on its arguments."""
    frame = get_frame(1)
    while role_of(frame.f_code.co_filename) in (Role.SEALED, Role.OPERATION) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename in _VALIDATORS


def may_fail(node: Node) -> bool:
    """Whether other values could make it raise, as a bad index or a singular matrix would."""
    has_indices = any(view.dtype is torch.int64 for view in node.operands)
    return has_indices or node.op is primitives.require or not has_rule(node)


def obstacle_in(tensor: Tensor, device: torch.device) -> str | None:
    """Why no tape for `device` can hold `tensor`."""
    if tensor.device != device:
        return f"it uses the device {tensor.device} at {place()}, and was captured for {device}"
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized or tensor.is_nested:
        return f"it uses a sparse, nested, complex or quantised tensor at {place()}"
    if type(tensor) not in (Tensor, nn.Parameter) or is_zero_tensor(tensor) or tensor.is_neg():
        return f"it uses a tensor subclass at {place()}"
    return None
