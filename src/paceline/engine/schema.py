"""What the engine needs to know of a PyTorch operation, worked out once for each."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from paceline.engine.internals import ATTENTION, PACK_SEQUENCE, DispatchKey, has_kernel, schema_and_overload_of

COMPOSITE = DispatchKey.CompositeImplicitAutograd


class Schema(NamedTuple):
    name: str
    overload: str
    writes: tuple[tuple[int, str], ...]
    """The position and name of each argument that it changes."""
    has_out: bool
    is_composite: bool
    """It is defined by other operations, and autograd takes it apart."""
    is_random: bool
    reshapes_in_place: bool
    has_dynamic_shape: bool


@functools.cache
def schema_of(op: Any) -> Schema:
    declared, overload = schema_and_overload_of(op)
    arguments = declared.arguments
    return Schema(
        name=declared.name.removeprefix("aten::").replace("::", "."),
        overload=overload,
        writes=tuple((i, each.name) for i, each in enumerate(arguments) if each.alias_info and each.is_write),
        has_out=any(each.is_out for each in arguments),
        is_composite=op.namespace == "aten" and has_kernel(op.name(), COMPOSITE),
        is_random=torch.Tag.nondeterministic_seeded in op.tags and op is not ATTENTION,
        reshapes_in_place=torch.Tag.inplace_view in op.tags,
        has_dynamic_shape=torch.Tag.dynamic_output_shape in op.tags or op is PACK_SEQUENCE,
    )


def map_arguments(kind: type, function: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    """An operation's arguments, with `function` applied to those of one `kind`. Many times quicker than pytree."""
    return [
        function(x) if isinstance(x, kind) else map_arguments(kind, function, x) if isinstance(x, list) else x
        for x in values
    ]


def map_call(kind: type, function: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    mapped = map_arguments(kind, function, args)
    return mapped, kwargs and dict(zip(kwargs, map_arguments(kind, function, kwargs.values()), strict=True))
