"""Pickled schedules as `Schedule`s, where what they compute is certain without running them."""

import re
from typing import Any, NamedTuple

from paceline.common.legacy.pickles import Inert
from paceline.policies.recipes import LostSchedule
from paceline.schedules import Schedule


class _Instructions(NamedTuple):
    """Patterns of bytecode. A group holds the number of a literal."""

    start: bytes
    load_x: bytes
    load_c: bytes
    multiply: bytes
    return_value: bytes
    return_literal: bytes


_PYTHON_3_6_TO_3_12 = _Instructions(
    start=rb"(?:\x95\x01)?(?:\x97\x00)?",
    load_x=rb"\x7c\x00",
    load_c=rb"(?:\x64([\x00-\x02])|\x88\x00|\x89\x01)",
    multiply=rb"(?:\x14\x00|\x7a\x05\x00\x00)",
    return_value=rb"\x53\x00",
    return_literal=rb"\x79([\x00-\x02])",
)
_PYTHON_3_13 = _Instructions(
    start=rb"(?:\x3e\x01)?\x95\x00",
    load_x=rb"\x55\x00",
    load_c=rb"(?:\x53([\x00-\x02])|\x54\x01)",
    multiply=rb"\x2d\x05\x00\x00",
    return_value=rb"\x24\x00",
    return_literal=rb"\x67([\x00-\x02])",
)
# The whole bytecode of `lambda x: c`, and of `x * c` and `c * x`, where c is a literal or an enclosed variable.
_CONSTANTS = [
    re.compile(each.start + body)
    for each in (_PYTHON_3_6_TO_3_12, _PYTHON_3_13)
    for body in (each.load_c + each.return_value, each.return_literal)
]
_PRODUCTS = [
    re.compile(each.start + factors + each.multiply + each.return_value)
    for each in (_PYTHON_3_6_TO_3_12, _PYTHON_3_13)
    for factors in (each.load_x + each.load_c, each.load_c + each.load_x)
]


def as_schedule(saved: Any) -> Any:
    """A number, a `Schedule`, or a `LostSchedule` for code that would have to be run."""
    if not isinstance(saved, Inert):
        return saved
    module, name, variables, code = _parts(saved)
    is_theirs = module.startswith("stable_baselines") or (module.startswith("rl_zoo3") and not code)
    match variables if is_theirs else None:
        case {"value_schedule": inner}:
            return as_schedule(inner)
        case {"val": int() | float() as constant}:
            return constant
        case {"start": start, "end": end, "end_fraction": share} if share > 1:
            return Schedule.linear(start, start + (end - start) / share)
        case {"start": start, "end": end, "end_fraction": share}:
            return Schedule.linear(start, end, share)
        case {"initial_value": start} if name == "SimpleLinearSchedule":
            return Schedule.linear(start)
    for pattern in _CONSTANTS:
        if (value := _operand(pattern, code, variables)) is not None:
            return value
    for pattern in _PRODUCTS:
        if (value := _operand(pattern, code, variables)) is not None:
            return Schedule.linear(value)
    return LostSchedule(f"{module:.100}.{name:.100}")


def _parts(saved: Inert) -> tuple[str, str, dict[str, Any], tuple[Any, ...]]:
    """Its module and name, its attributes or enclosed variables, and the fields of its code if it is a function."""
    match saved.args, saved.state:
        case (Inert(name="CodeType", args=tuple(code)), *_), (_, {"__closure__": cells, **slots}):  # cloudpickle 1.3
            values = [cell.args[0] if cell.args else None for cell in cells or ()]
            return str(slots["__module__"]), str(slots["__qualname__"]), dict(zip(code[-2], values, strict=True)), code
        case (Inert(name="CodeType", args=tuple(code)), *_), {"closure_values": values, **state}:
            name = str(state.get("qualname", "function"))
            return str(state.get("module")), name, dict(zip(code[-2], values or (), strict=True)), code
    return saved.module, saved.name, saved.attributes, ()


def _operand(pattern: re.Pattern[bytes], code: tuple[Any, ...], enclosed: dict[str, Any]) -> float | None:
    """c, if the function has that bytecode and c is a number."""
    # The fields of a code object differ between versions, but the bytecode is the first bytes, before the literals.
    position = next((i for i, field in enumerate(code) if isinstance(field, bytes)), None)
    if position is None or not (found := pattern.fullmatch(code[position])):
        return None
    value = code[position + 1][ord(found[1])] if found[1] else next(iter(enclosed.values()), None)
    return value if isinstance(value, int | float) else None
