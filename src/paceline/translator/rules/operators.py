"""Operators and conversions: on numbers, on arrays, and otherwise by the objects' special methods."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.translator.calls import call, rule
from paceline.translator.code import Code
from paceline.translator.kinds import NUMBERS, NUMPY_NUMBERS, TEXTS, UNKNOWN, Array, Fixed, Opaque, Scalar, name_of
from paceline.translator.program import LIBRARY, PURE
from paceline.translator.rules.attributes import find, method
from paceline.translator.rules.numbers import FLOATS, apply_ufunc, c_math, cast, on_python_numbers, resolve
from paceline.translator.rules.objects import is_, plain
from paceline.translator.rules.primitives import flag_of
from paceline.translator.values import FALSE, TRUE, Value

_ARITHMETIC: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
}
_ARITHMETIC |= {"mod": np.remainder, "pow": np.power, "lshift": np.left_shift, "rshift": np.right_shift}
_ARITHMETIC |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "matmul": np.matmul}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater}
_COMPARISONS |= {"ge": np.greater_equal}
_UNARY = {"neg": np.negative, "pos": np.positive, "invert": np.invert, "abs": np.absolute}
_UFUNCS: dict[str, Any] = _ARITHMETIC | _COMPARISONS | _UNARY
_REFLECTED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"} | {
    n: f"r{n}" for n in _ARITHMETIC
}
_SHORTCUTS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}
_MAX_CASES = 3


def _operator(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")


def _operate(name: str, code: Code, *values: Value) -> Value:
    cases = functools.reduce(operator.mul, (len(value.type) for value in values))
    if cases > _MAX_CASES and all(kind.cls in NUMBERS for value in values for kind in value.type):
        return call(code, _shared, name, *values)
    return operate(code, code.lift(name), *values)


def _shared(name: str, *values: Any) -> Any:
    """Numbers of many kinds make many cases, which are then compiled only once."""
    return operate(name, *values)


@rule(split=False)
def operate(code: Code, which: Value, *values: Value) -> Value:
    name = which.known

    def on_kinds(*each: Value) -> Value:
        is_mixed = any(value.cls not in NUMBERS and issubclass(value.cls, int | float | str) for value in each)
        if is_mixed and not any(_overrides(code, value, name) for value in each):
            each = tuple(plain(code, value) for value in each)
        return code.split(list(each), lambda *narrowed: _on_kinds(code, name, list(narrowed)))

    return code.split(list(values), on_kinds)


def _overrides(code: Code, value: Value, name: str) -> bool:
    return any(hasattr(find(code, value.cls, f"__{each}__")[0], "__code__") for each in (name, _REFLECTED.get(name)))


def _on_kinds(code: Code, name: str, values: list[Value]) -> Value:
    ufunc, classes = _UFUNCS[name], [value.cls for value in values]
    for value in values:
        if isinstance(value.kind, Opaque):
            code.refuse(value.kind.complaint)
    if (folded := _fold(code, name, values)) is not None:
        return folded
    if all(cls in NUMBERS for cls in classes):
        if NUMPY_NUMBERS.isdisjoint(classes):
            return on_python_numbers(code, _operator(name), ufunc, values)
        used = resolve(code, ufunc, classes)
        if name == "pow" and used[0] in FLOATS:
            return c_math(code, "pow", [cast(code, value, used[0]) for value in values], used[0])
        return apply_ufunc(code, ufunc, values, used)
    takes_sequence = not NUMPY_NUMBERS.isdisjoint(classes) and any(issubclass(cls, list | tuple) for cls in classes)
    if name in ("eq", "ne") and np.ndarray in classes and type(None) in classes:
        return call(code, np.full, call(code, np.shape, values[classes.index(np.ndarray)]), name == "ne")
    if np.ndarray in classes or (takes_sequence and name != "mul"):
        is_float_array = classes[0] is np.ndarray and values[0].kind.dtype.kind == "f"
        if name == "pow" and is_float_array and classes[1] in (int, float) and values[1].known in _SHORTCUTS:
            return call(code, _SHORTCUTS[values[1].known], values[0])
        return call(code, ufunc, *values)
    if len(values) == 1:
        return call(code, method(code, values[0], f"__{name}__") or code.throw(TypeError))
    return _by_methods(code, name, *values)


def _fold(code: Code, name: str, values: list[Value]) -> Value | None:
    known = [value.known for value in values]
    if any(each is UNKNOWN for each in known):
        return None
    if (
        name in ("pow", "lshift", "mul")
        and type(known[1]) is int
        and abs(known[1]) > 1000
        and type(known[0]) is not float
    ):
        return None
    try:
        with np.errstate(all="ignore"):
            result = _operator(name)(*known)
    except Exception:  # the general rule raises it where it belongs
        return None
    if type(result) is int and code.frame.source.is_runtime:
        result = (result + 2**63) % 2**64 - 2**63
    return None if isinstance(result, np.ndarray | complex) else code.lift(result)


def _by_methods(code: Code, name: str, a: Value, b: Value) -> Value:
    attempts = [(a, name, b), (b, _REFLECTED[name], a)]
    if b.cls is not a.cls and issubclass(b.cls, a.cls) and _overrides(code, b, _REFLECTED[name]):
        attempts.reverse()

    def attempt(i: int) -> Value:
        if i == len(attempts):
            if name in ("eq", "ne"):
                same = FALSE if a.kind.variant != b.kind.variant else is_(code, a, b)
                return same if name == "eq" else call(code, operator.not_, same)
            return code.refuse(f"{name} isn't supported for {name_of(a.cls)} and {name_of(b.cls)}")
        receiver, special, other = attempts[i]
        result = _try_method(code, receiver, special, other)
        return code.split([result], lambda one: attempt(i + 1) if one.known is NotImplemented else one)

    return attempt(0)


def _try_method(code: Code, receiver: Value, name: str, other: Value) -> Value:
    found, base = find(code, receiver.cls, f"__{name}__")
    if name == "ne" and not hasattr(found, "__code__"):
        equal = _try_method(code, receiver, "eq", other)
        return code.split([equal], lambda one: one if one.known is NotImplemented else call(code, operator.not_, one))
    is_plain = isinstance(receiver.kind, Fixed) or receiver.cls in NUMBERS
    if base in (None, object) or (is_plain and not isinstance(receiver.known, np.dtype)):
        return code.lift(NotImplemented)
    return call(code, method(code, receiver, f"__{name}__"), other)


def _in_place(name: str, code: Code, target: Value, value: Value) -> Value:
    if all(isinstance(kind, Scalar) for kind in target.type):
        return _operate(name, code, target, value)

    def on_one(one: Value) -> Value:
        if isinstance(one.kind, Array):
            return call(code, _UFUNCS[name], one, value, out=one)
        special = method(code, one, f"__i{name}__")
        return _operate(name, code, one, value) if special is None else call(code, special, value)

    return code.split([target], on_one)


for _name in _UFUNCS:
    rule(_operator(_name), *([abs] if _name == "abs" else []), split=False)(functools.partial(_operate, _name))
for _name in _ARITHMETIC:
    rule(_operator(f"i{_name}"), split=False)(functools.partial(_in_place, _name))
PURE.update({int, float, bool, str, abs, round, min, max, ord, chr, divmod, operator.index})


@rule(operator.not_, split=False)
def _not(code: Code, value: Value) -> Value:
    return code.boolean(code.negate(flag_of(code, value)))


@rule(bool)
def _bool(code: Code, value: Value = FALSE) -> Value:
    if value.cls in NUMBERS:
        return cast(code, value, bool)
    if isinstance(value.kind, Fixed):
        return code.lift(bool(value.known))
    if value.cls not in TEXTS and (inner := plain(code, value)) is not value:
        return call(code, bool, inner)
    if special := method(code, value, "__bool__"):
        return call(code, special)
    special = method(code, value, "__len__")
    return TRUE if special is None else call(code, operator.ne, call(code, special), 0)


def _conversion(function: Any, cls: type, special: str) -> None:
    def convert(code: Code, value: Value = FALSE) -> Value:
        if isinstance(value.kind, Scalar) and value.cls in TEXTS and function is not operator.index:
            return call(code, LIBRARY[cls, "parse"], value)
        if value.cls in NUMBERS:
            code.require(int(hasattr(value.cls, special)), TypeError)
            return cast(code, value, cls, checked=True)
        if (inner := plain(code, value)) is not value:
            return call(code, function, inner)
        if isinstance(value.kind, Opaque):
            code.refuse(value.kind.complaint)
        return call(code, method(code, value, special) or code.throw(TypeError))

    rule(function)(convert)


_conversion(int, int, "__int__")
_conversion(float, float, "__float__")
_conversion(operator.index, int, "__index__")


@rule(hash)
def _hash(code: Code, value: Value) -> Value:
    if isinstance(value.kind, Fixed):
        return call(code, object.__hash__, value)
    if (inner := plain(code, value)).cls in NUMBERS and not hasattr(find(code, value.cls, "__hash__")[0], "__code__"):
        return (
            call(code, LIBRARY[hash, float], call(code, float, inner))
            if inner.cls in FLOATS
            else call(code, LIBRARY[hash, int], call(code, int, inner))
        )
    return call(code, method(code, value, "__hash__") or code.throw(TypeError))
