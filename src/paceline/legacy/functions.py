"""Pickled schedules as `Schedule`s, where what they compute is certain without running them."""

import re
from typing import Any

from paceline.legacy.pickles import Inert
from paceline.policies.recipes import LostSchedule
from paceline.schedules import Schedule

# The whole bytecode of `lambda x: c`, `x * c` and `c * x` from Python 3.6 on, where c is a literal or enclosed.
_START, _X, _TIMES, _RETURN = rb"(?:\x95\x01)?(?:\x97\x00)?", rb"\|\x00", rb"(?:\x14\x00|z\x05\x00\x00)", rb"S\x00"
_C = rb"(?:d([\x00-\x02])|\x88\x00|\x89\x01)"
_CONSTANT = re.compile(_START + _C + _RETURN)
_PRODUCTS = [re.compile(_START + factors + _TIMES + _RETURN) for factors in (_X + _C, _C + _X)]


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
    if (value := _operand(_CONSTANT, code, variables)) is not None:
        return value
    for product in _PRODUCTS:
        if (value := _operand(product, code, variables)) is not None:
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
