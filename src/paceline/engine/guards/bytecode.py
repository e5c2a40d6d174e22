"""Finds, without running it, which variables and attributes a piece of Python code may use."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_OPS = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"}
_REFLECTION = {"getattr", "hasattr", "setattr", "attrgetter", "vars", "asdict", "astuple"}


class Chain(NamedTuple):
    """`root.a.b`. The root is None if the object comes from a call or other expression."""

    root: str | None
    is_global: bool
    attributes: tuple[str, ...]


class Uses(NamedTuple):
    chains: tuple[Chain, ...]
    imports: tuple[str, ...]
    reflects: bool
    """It takes attributes by a name that is a value, as `getattr` does."""


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType, skipped: frozenset[CodeType]) -> Uses:
    """What `code` may use, with the lambdas and comprehensions within it that are not `skipped`."""
    chains: list[Chain] = []
    imports: list[str] = []
    reflects = False
    for part in _parts(code, skipped):
        instructions = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        chains += _chains(instructions, {*part.co_cellvars, *part.co_freevars})
        imports += [each.argval for each in instructions if each.opname == "IMPORT_NAME"]
        if _REFLECTION.intersection(part.co_names):
            reflects = True
            names = [constant for constant in part.co_consts if isinstance(constant, str) and constant.isidentifier()]
            chains.append(Chain(None, False, tuple(names)))
    return Uses(tuple(dict.fromkeys(chains)), tuple(imports), reflects)


def _parts(code: CodeType, skipped: frozenset[CodeType]) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and constant not in skipped:
            yield from _parts(constant, skipped)


def _chains(instructions: list[dis.Instruction], cells: set[str]) -> list[Chain]:
    found: list[Chain] = []
    is_open = False
    for instruction in instructions:
        op, name = instruction.opname, instruction.argval
        if op in _ATTRIBUTE_OPS:
            # At a jump target the object may come from either branch: `(a if c else b).x`.
            if not is_open or instruction.is_jump_target:
                found.append(Chain(None, False, ()))
            found[-1] = found[-1]._replace(attributes=(*found[-1].attributes, name))
            is_open = op == "LOAD_ATTR"
        elif op in _GLOBAL_OPS or "LOAD_FAST" in op or op in ("LOAD_DEREF", "STORE_DEREF"):
            names = name if isinstance(name, tuple) else [name]  # newer versions load two at once
            for each in names:
                # Since Python 3.13, LOAD_FAST also hands a cell to an inner function, which reads nothing.
                if is_open := not ("LOAD_FAST" in op and each in cells):
                    found.append(Chain(each, op in _GLOBAL_OPS, ()))
        else:
            is_open = False
    return found
