"""Finds, without running it, which variables and attributes a piece of Python code may use."""

import dis
import functools
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_OPS = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR"}
_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"}


class Chain(NamedTuple):
    """`root.a.b`. The root is None if the object comes from a call or other expression."""

    root: str | None
    is_global: bool
    attributes: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def chains(code: CodeType) -> tuple[Chain, ...]:
    """The distinct chains in `code`, and in the lambdas and comprehensions within it."""
    found: list[Chain] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op == "EXTENDED_ARG":
            continue
        if op in _ATTRIBUTE_OPS:
            # At a jump target the object may come from either branch: `(a if c else b).x`.
            if not is_open or instruction.is_jump_target:
                found.append(Chain(None, False, ()))
            found[-1] = found[-1]._replace(attributes=(*found[-1].attributes, name))
            is_open = op == "LOAD_ATTR"
        elif op in _GLOBAL_OPS or "LOAD_FAST" in op or op in ("LOAD_DEREF", "STORE_DEREF"):
            names = name if isinstance(name, tuple) else [name]  # newer versions load two at once
            found += [Chain(each, op in _GLOBAL_OPS, ()) for each in names]
            is_open = True
        else:
            is_open = False
    nested = [chain for constant in code.co_consts if isinstance(constant, CodeType) for chain in chains(constant)]
    return tuple(dict.fromkeys(found + nested))
