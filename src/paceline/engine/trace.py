"""The record of one call of a function: its operations, and what it did to gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.engine.internals import OpOverload, address_of, pytree
from paceline.engine.program import Buffer, View
from paceline.engine.schema import schema_of


@dataclass(eq=False, slots=True)
class Node:
    """One operation, with a `View` in place of each tensor."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    place: str
    operands: list[View]
    written: list[View]
    results: list[View | None] = field(default_factory=list)
    grad_enabled: bool = False

    @property
    def is_python(self) -> bool:
        return not isinstance(self.op, OpOverload)

    @property
    def name(self) -> str:
        return self.op.__qualname__ if self.is_python else schema_of(self.op).name

    @property
    def is_random(self) -> bool:
        return not self.is_python and schema_of(self.op).is_random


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
    stores: list[tuple[dict[str, Any], str, View]] = field(default_factory=list)
    """The tensors that it left in attributes and dicts."""
    gradients: list[Gradient] = field(default_factory=list)
    prologue: dict[Callable[[], bool], Callable[[], list[Any]]] = field(default_factory=dict)
    """The arguments of `before_each_run`."""
    identities: dict[Buffer, Any] = field(default_factory=dict)
    """What tells a buffer from others across recordings: an address, contents, or its order of appearance."""

    def fingerprint(self) -> list[Any]:
        """Equal for two recordings that would give the same tape. One entry a node, then the outputs."""

        def describe(values: Iterable[Any]) -> list[Any]:
            return [
                (identities[x.buffer], x.dtype, x.shape, x.strides, x.offset) if type(x) is View else plain(x)
                for x in values
            ]

        def plain(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return describe(x)
            if isinstance(x, torch.Generator):
                return address_of(x)
            return x.hex() if isinstance(x, float) else x

        identities = self.identities
        entries = [
            (node.name if node.is_python else node.op, describe((*node.args, *node.kwargs.items(), *node.results)))
            for node in self.nodes
        ]
        return [*entries, describe([*pytree.tree_leaves(self.outputs), *(view for *_, view in self.stores)])]
