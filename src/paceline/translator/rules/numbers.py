"""Arithmetic on one number: by Python's rules for its own numbers, and by NumPy 2's if one is NumPy's."""

import ctypes
import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.translator.builder import Word
from paceline.translator.calls import call, rule
from paceline.translator.code import Code
from paceline.translator.kinds import FLOAT, UNKNOWN, Scalar
from paceline.translator.layout import word_of
from paceline.translator.program import LIBRARY, PURE, RULES, Cause, link_c
from paceline.translator.ufunc_loops import loop_of
from paceline.translator.values import Value, integer, of

FLOATS = (float, np.float64, np.float32)
_BOOLS = (bool, np.bool_)
_ORDERS = {"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
_FLOAT_OPS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_FLOAT_INTRINSICS = {
    "absolute": "fabs",
    "fabs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "rint": "rint",
}
_INTEGER_OPS = {"add": "add", "subtract": "sub", "multiply": "mul", "bitwise_and": "and", "bitwise_or": "or"}
_INTEGER_OPS |= {"bitwise_xor": "xor", "logical_and": "and", "logical_or": "or", "logical_xor": "xor"}
_C_MATH = """sin cos tan asin acos atan atan2 sinh cosh tanh exp expm1 log log2 log10 log1p sqrt pow fabs fmod copysign
erf erfc"""
_OVERFLOW = "an integer outgrows 64 bits"


@functools.cache
def dtype_of(cls: Any) -> np.dtype:
    return np.dtype(cls)


def real(code: Code, value: Value) -> str:
    return code.emit(f"bitcast i64 {code.word(value)} to double")


def from_real(code: Code, double: str, cls: Any = float) -> Value:
    """A float32 is held as a double. Rounding after each operation gives just what its own arithmetic does."""
    if cls is np.float32:
        double = code.emit(f"fpext float {code.emit(f'fptrunc double {double} to float')} to double")
    return of(Scalar(cls), code.emit(f"bitcast double {double} to i64"))


def _wrapped(code: Code, word: Word, cls: Any) -> Word:
    dtype = dtype_of(cls)
    if dtype.itemsize == 8:
        return word
    narrow = code.emit(f"trunc i64 {word} to i{8 * dtype.itemsize}")
    return code.emit(f"{'sext' if dtype.kind == 'i' else 'zext'} i{8 * dtype.itemsize} {narrow} to i64")


def cast(code: Code, value: Value, cls: Any, checked: bool = False) -> Value:
    """With `checked`, an integer must fit. Otherwise it wraps around."""
    source, word = value.cls, code.word(value)
    if source is cls:
        return value
    if value.known is not UNKNOWN and source in (bool, int, float):
        try:
            with np.errstate(all="raise"):
                return code.lift(cls(value.known))
        except (ArithmeticError, ValueError):
            pass
    if cls in _BOOLS:
        flag = (
            code.emit(f"fcmp une double {real(code, value)}, 0.0") if source in FLOATS else code.compare("ne", word, 0)
        )
        return of(Scalar(cls), code.word(code.boolean(flag)))
    if cls in FLOATS:
        if source in FLOATS:
            return from_real(code, real(code, value), cls) if cls is np.float32 else of(Scalar(cls), word)
        conversion = "uitofp" if source is np.uint64 else "sitofp"
        if cls is np.float32 and source is not int:  # in one rounding
            return from_real(
                code, code.emit(f"fpext float {code.emit(f'{conversion} i64 {word} to float')} to double"), cls
            )
        return from_real(code, code.emit(f"{conversion} i64 {word} to double"), cls)
    if source in FLOATS:
        double = real(code, value)
        fits = code.emit(f"fcmp olt double {_intrinsic(code, 'fabs', double)}, {2.0**63:.1f}")
        code.assume(fits, "a float is too large for an integer, or isn't a number", Cause.ERROR)
        word, source, checked = code.emit(f"fptosi double {double} to i64"), np.int64, True
    if np.can_cast(source, cls):
        return of(Scalar(cls), word)
    result = _wrapped(code, word, cls)
    if checked:
        is_positive = code.compare("sge", word, 0) if np.uint64 in (source, cls) else 1
        code.assume(
            code.both(code.compare("eq", result, word), is_positive),
            f"a number doesn't fit {cls.__name__}",
            Cause.ERROR,
        )
    return of(Scalar(cls), result)


def _intrinsic(code: Code, name: str, double: str) -> str:
    return code.external(f"llvm.{name}.f64", "double", ("double", double))


def load_number(code: Code, dtype: np.dtype, address: Word) -> Value:
    cls, bits = dtype.type, 8 * dtype.itemsize
    if bits == 64:
        return of(Scalar(cls), code.load(address))
    if dtype.kind == "f":
        double = code.emit(f"fpext float {code.emit(f'load float, ptr {code.pointer(address)}')} to double")
        return of(Scalar(cls), code.emit(f"bitcast double {double} to i64"))
    narrow = code.emit(f"load i{bits}, ptr {code.pointer(address)}")
    return of(Scalar(cls), code.emit(f"{'sext' if dtype.kind == 'i' else 'zext'} i{bits} {narrow} to i64"))


def store_number(code: Code, value: Value, address: Word) -> None:
    dtype = dtype_of(value.cls)
    if dtype.itemsize == 8:
        code.store(code.word(value), address)
    elif dtype.kind == "f":
        code.do(f"store float {code.emit(f'fptrunc double {real(code, value)} to float')}, ptr {code.pointer(address)}")
    else:
        form = f"i{8 * dtype.itemsize}"
        code.do(f"store {form} {code.emit(f'trunc i64 {code.word(value)} to {form}')}, ptr {code.pointer(address)}")


def resolve(code: Code, ufunc: np.ufunc, classes: list[Any]) -> tuple[Any, ...]:
    """The classes in which NumPy computes, the result's last. Python's ints and floats adapt to the others."""
    try:
        return _resolve(ufunc, tuple(classes))
    except (TypeError, ValueError):
        code.refuse(f"{ufunc.__name__} isn't supported for {' and '.join(cls.__name__ for cls in classes)}")


@functools.cache
def _resolve(ufunc: np.ufunc, classes: tuple[Any, ...]) -> tuple[Any, ...]:
    is_weak = any(cls not in (int, float) for cls in classes) and not ufunc.__name__.startswith("logical")
    dtypes = ufunc.resolve_dtypes(
        (*(cls if is_weak and cls in (int, float) else np.dtype(cls) for cls in classes), None)
    )
    if any(dtype.kind not in "biuf" or dtype == np.float16 for dtype in dtypes):
        raise TypeError
    if ufunc.__name__ in _ORDERS and int in classes and dtypes[0].kind in "iu":  # compared exactly, whatever its size
        return (
            *(np.int64 if cls is int else dtype.type for cls, dtype in zip(classes, dtypes, strict=False)),
            np.bool_,
        )
    return tuple(np.dtype(dtype.str).type for dtype in dtypes)


def apply_ufunc(code: Code, ufunc: np.ufunc, values: list[Value], classes: tuple[Any, ...], strided: Any = ()) -> Value:
    """On one element. `strided` tells which of the values come from arrays, since NumPy's loops have shortcuts."""
    name, result = ufunc.__name__, classes[-1]
    if name.startswith("logical"):
        classes = (np.bool_,) * len(classes)
    values = [cast(code, value, cls, checked=value.cls is int) for value, cls in zip(values, classes, strict=False)]
    if name in _ORDERS:
        return of(Scalar(np.bool_), code.word(code.boolean(compare(code, _ORDERS[name], *values))))
    if name in ("minimum", "maximum"):
        a, b = values
        keeps_first = code.either(compare(code, "lt" if name == "minimum" else "gt", a, b), compare(code, "ne", a, a))
        return of(Scalar(result), code.select(keeps_first, code.word(a), code.word(b)))
    if name == "square":
        name, values = "multiply", values * 2
    found = _on_floats(code, name, values) if classes[0] in FLOATS else _on_integers(code, name, values)
    return found or _by_numpy(code, ufunc, values, result, strided)


def compare(code: Code, order: str, a: Value, b: Value) -> Word:
    if a.cls in FLOATS:
        return code.emit(f"fcmp {'une' if order == 'ne' else 'o' + order} double {real(code, a)}, {real(code, b)}")
    if np.uint64 in (a.cls, b.cls) and a.cls is not b.cls:
        a, b = (cast(code, each, np.uint64, checked=True) for each in (a, b))
    sign = "" if order in ("eq", "ne") else "u" if a.cls is np.uint64 else "s"
    return code.compare(sign + order, code.word(a), code.word(b))


def _on_floats(code: Code, name: str, values: list[Value]) -> Value | None:
    cls, doubles = values[0].cls, [real(code, value) for value in values]
    if name in _FLOAT_OPS:
        return from_real(code, code.emit(f"{_FLOAT_OPS[name]} double {doubles[0]}, {doubles[1]}"), cls)
    if name in _FLOAT_INTRINSICS:
        return from_real(code, _intrinsic(code, _FLOAT_INTRINSICS[name], doubles[0]), cls)
    if name == "negative":
        return from_real(code, code.emit(f"fneg double {doubles[0]}"), cls)
    return values[0] if name == "positive" else None


def _on_integers(code: Code, name: str, values: list[Value]) -> Value | None:
    cls, words = values[0].cls, [code.word(value) for value in values]
    if cls is np.bool_ and name in ("add", "invert", "logical_not"):
        word = code.op("or", *words) if name == "add" else code.op("xor", words[0], 1)
    elif name in _INTEGER_OPS:
        word = code.op(_INTEGER_OPS[name], *words)
    elif name in ("negative", "invert"):
        word = code.op("sub", 0 if name == "negative" else -1, words[0])
    elif name == "absolute" and dtype_of(cls).kind == "i":
        word = code.select(code.compare("slt", words[0], 0), code.op("sub", 0, words[0]), words[0])
    elif name in ("floor_divide", "remainder") and cls is not np.uint64:
        by_zero = code.compare("eq", words[1], 0)
        word = code.select(by_zero, 0, _divide(code, words[0], code.select(by_zero, 1, words[1]))[name == "remainder"])
    else:
        if name == "power":
            code.assume(code.compare("sge", words[1], 0), "an integer is raised to a negative power", Cause.ERROR)
        return None
    return of(Scalar(cls), _wrapped(code, word, cls))


def _divide(code: Code, a: Word, b: Word) -> tuple[Word, Word]:
    """The quotient, rounded down, and the remainder."""
    code.assume(code.either(code.compare("ne", b, -1), code.compare("ne", a, -(2**63))), _OVERFLOW)
    quotient, rest = code.op("sdiv", a, b), code.op("srem", a, b)
    overshoots = code.both(code.compare("ne", rest, 0), code.compare("slt", code.op("xor", rest, b), 0))
    return code.op("sub", quotient, code.select(overshoots, 1, 0)), code.op("add", rest, code.select(overshoots, b, 0))


def _by_numpy(code: Code, ufunc: np.ufunc, values: list[Value], result: Any, strided: Any) -> Value:
    """Calls NumPy's own inner loop, so that `np.exp` has NumPy's last bit, which isn't C's."""
    dtypes = [dtype_of(cls) for cls in (*(value.cls for value in values), result)]
    cells = [code.scratch([0] * 8) for _ in dtypes]
    for value, cell in zip(values, cells, strict=False):
        store_number(code, value, cell)
    steps = [dtype.itemsize if i >= len(strided) or strided[i] else 0 for i, dtype in enumerate(dtypes)]
    run_loop(code, ufunc, dtypes, cells, [1], steps)
    return load_number(code, dtypes[-1], cells[-1])


def run_loop(code: Code, ufunc: np.ufunc, dtypes: list[np.dtype], *lists: list[Word]) -> None:
    """The lists are the operands' addresses, the dimensions and the steps."""
    if (name := loop_of(ufunc, tuple(dtypes))) is None:
        code.refuse(f"{ufunc.__name__} isn't supported for {dtypes[0]}")
    code.declarations[f"{name}.data"] = f"@{name}.data = external global i64"
    data = code.emit(f"load i64, ptr @{name}.data")
    code.external(name, "void", *(("i64", word) for word in (*map(code.scratch, lists), data)))


def on_python_numbers(code: Code, op: Callable[..., Any], ufunc: np.ufunc, values: list[Value]) -> Value:
    name, classes = ufunc.__name__, {value.cls for value in values}
    if float not in classes and name != "divide":
        return _on_python_integers(code, op, ufunc, values)
    if name in _ORDERS or float not in classes:  # Python does these exactly
        for value in values:
            if value.cls is int:
                code.assume(code.compare("ult", code.op("add", code.word(value), 2**53), 2**54), _OVERFLOW, Cause.ERROR)
    values = [cast(code, value, float) for value in values]
    if name in _ORDERS:
        return code.boolean(compare(code, _ORDERS[name], *values))
    if name in ("divide", "floor_divide", "remainder"):
        code.require(compare(code, "ne", values[1], code.lift(0.0)), ZeroDivisionError)
    if name == "power":
        return call(code, math.pow, *values)
    classes_used = resolve(code, ufunc, [np.float64] * len(values))
    return cast(code, apply_ufunc(code, ufunc, values, classes_used), float)


def _on_python_integers(code: Code, op: Callable[..., Any], ufunc: np.ufunc, values: list[Value]) -> Value:
    name, words = ufunc.__name__, [code.word(value) for value in values]
    if name in _ORDERS:
        return code.boolean(compare(code, _ORDERS[name], *values))
    if name == "negative":
        name, words = "subtract", [0, *words]
    if name in ("add", "subtract", "multiply") and not code.frame.source.is_runtime:
        pair = code.external(f"llvm.s{_INTEGER_OPS[name]}.with.overflow.i64", "{i64, i1}", *(("i64", w) for w in words))
        code.assume(code.negate(code.emit(f"extractvalue {{i64, i1}} {pair}, 1")), _OVERFLOW)
        return integer(code.emit(f"extractvalue {{i64, i1}} {pair}, 0"))
    if name in _INTEGER_OPS:
        stays_bool = name.startswith("bitwise") and all(value.cls is bool for value in values)
        return of(Scalar(bool if stays_bool else int), code.op(_INTEGER_OPS[name], *words))
    if name in ("floor_divide", "remainder"):
        code.require(code.compare("ne", words[1], 0), ZeroDivisionError)
        return integer(_divide(code, *words)[name == "remainder"])
    if name in ("left_shift", "right_shift"):
        code.assume(code.compare("ult", words[1], 64), "a shift is negative, or by 64 bits or more", Cause.ERROR)
        word = code.op("shl" if name == "left_shift" else "ashr", *words)
        if name == "left_shift" and not code.frame.source.is_runtime:
            code.assume(code.compare("eq", code.op("ashr", word, words[1]), words[0]), _OVERFLOW)
        return integer(word)
    if name in ("invert", "positive"):
        return integer(code.op("xor", words[0], -1) if name == "invert" else words[0])
    return call(code, LIBRARY[op, int], *map(integer, words))


def c_math(code: Code, name: str, values: list[Value], cls: Any = float) -> Value:
    """The C library's function, by a name that keeps LLVM from rewriting it."""
    form = "float" if cls is np.float32 else "double"
    symbol = f"libm.{name}{'f' if cls is np.float32 else ''}"
    link_c(_libm(), "libm.", symbol.removeprefix("libm."))
    words = [real(code, value) for value in values]
    words = [code.emit(f"fptrunc double {word} to float") for word in words] if cls is np.float32 else words
    result = code.external(symbol, form, *((form, word) for word in words), attributes="nounwind memory(none)")
    return from_real(code, code.emit(f"fpext float {result} to double") if cls is np.float32 else result, cls)


@functools.cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _is_finite(code: Code, value: Value) -> Word:
    return code.compare("slt", code.op("and", code.word(value), 2**63 - 1), word_of(math.inf))


def _math(name: str) -> None:
    def function(code: Code, *arguments: Value) -> Value:
        if name == "log" and len(arguments) == 2:
            return call(code, operator.truediv, *(call(code, math.log, each) for each in arguments))
        if len(arguments) != (2 if name in ("pow", "atan2", "fmod", "copysign") else 1):
            code.refuse(f"these arguments of math.{name} aren't supported")
        if any(each.cls is str for each in arguments):
            code.throw(TypeError)
        values = [call(code, float, each) for each in arguments]
        is_intrinsic = name in ("sqrt", "fabs")
        result = (
            from_real(code, _intrinsic(code, name, real(code, values[0])))
            if is_intrinsic
            else c_math(code, name, values)
        )
        were_finite = functools.reduce(code.both, (_is_finite(code, value) for value in values))
        is_error = code.both(were_finite, code.negate(_is_finite(code, result)))
        is_error = code.either(
            is_error, code.both(compare(code, "ne", result, result), compare(code, "eq", *values[:1] * 2))
        )
        code.assume(code.negate(is_error), f"{name} is outside its domain or range", Cause.ERROR)
        return of(FLOAT, result.word)

    function.__name__ = name
    rule(getattr(math, name))(function)


for _name in _C_MATH.split():
    _math(_name)
PURE.update(each for each in vars(math).values() if callable(each) and (each in RULES or each.__name__ != "factorial"))
