"""What a recording must know of an ATen operation and of its tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from paceline.engine.recording.places import place
from paceline.engine.trace import Node

aten = torch.ops.aten


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    written = []
    for position, argument in enumerate(op._schema.arguments):
        undeclared = op is aten.native_batch_norm.default and argument.name.startswith("running_") and args[5]
        if undeclared or (argument.alias_info is not None and argument.alias_info.is_write):
            written += pytree.tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
    return [tensor for tensor in written if tensor is not None]


def generator_of(node: Node) -> torch.Generator:
    given = [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, torch.Generator)]
    return given[0] if given else torch.default_generator


def shape_depends_on_data(node: Node) -> bool:
    if node.op is aten.index.Tensor:  # tagged as such, but that is true of masks only
        return any(index.dtype in (torch.bool, torch.uint8) for index in node.operands[1:])
    return torch.Tag.dynamic_output_shape in node.op.tags or node.op is aten._pack_padded_sequence.default


def obstacle_in(tensor: Tensor) -> str | None:
    """Why no tape can hold `tensor`."""
    if not tensor.is_cpu:
        return f"it uses the device {tensor.device} at {place()}, and tapes run on the CPU only"
    if tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized or tensor.is_nested:
        return f"it uses a sparse, nested, complex or quantised tensor at {place()}"
    if type(tensor) not in (Tensor, nn.Parameter) or tensor._is_zerotensor() or tensor.is_neg():
        return f"it uses a tensor subclass at {place()}"
    return None
