"""The record of one call of a function: its operations, and what it did to gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree

from paceline.engine.program import Buffer, View


@dataclass(eq=False)
class Node:
    """One operation, with a `View` in place of each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: str
    operands: list[View]
    written: list[View]
    results: list[View | None] = field(default_factory=list)
    grad_enabled: bool = False

    @property
    def is_python(self) -> bool:
        return not isinstance(self.op, torch._ops.OpOverload)

    @property
    def name(self) -> str:
        if self.is_python:
            return getattr(self.op, "__qualname__", repr(self.op))
        return self.op._schema.name.removeprefix("aten::").replace("::", ".")

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ())


@dataclass(eq=False)
class Gradient:
    """A leaf tensor's `.grad` before and after the call."""

    leaf: torch.Tensor
    before: torch.Tensor | None
    after: torch.Tensor | None = None
    looked_at: bool = False
    overwritten: bool = False
    """It was assigned before anything could see it."""
    needs_before: bool = False
    """The trace holds only if `.grad` starts out as `before`."""
    needs_any: bool = False
    """The trace holds only if `.grad` starts out as some tensor, not None."""


@dataclass(eq=False)
class Trace:
    nodes: list[Node] = field(default_factory=list)
    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: Any = None
    """What the function returned, with views for tensors."""
    gradients: list[Gradient] = field(default_factory=list)
    prologue: list[Callable[[], bool]] = field(default_factory=list)
    identities: dict[Buffer, Any] = field(default_factory=dict)
    """What tells a buffer from others across recordings: an address, contents, or its order of appearance."""

    def fingerprint(self) -> list[Any]:
        """Equal for two recordings that would give the same tape. One entry a node, then the outputs."""

        def describe(x: Any) -> Any:
            if isinstance(x, View):
                return self.identities[x.buffer], x.dtype, x.shape, x.strides, x.offset
            if isinstance(x, torch.Generator):
                return x._cdata  # type: ignore[attr-defined]
            return x.hex() if isinstance(x, float) else x

        parts = [(node.name, node.args, node.kwargs, node.results) for node in self.nodes]
        parts.append(self.outputs)
        return [[describe(leaf) for leaf in pytree.tree_leaves(part)] for part in parts]
