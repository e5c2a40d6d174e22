"""Making arrays, their attributes, and ufuncs."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.translator.builder import Word
from paceline.translator.calls import call, rule
from paceline.translator.code import Code
from paceline.translator.kinds import (
    NUMBERS,
    NUMPY_NUMBERS,
    TEXTS,
    UNKNOWN,
    Array,
    Container,
    Record,
    Scalar,
    Type,
    name_of,
)
from paceline.translator.layout import PERHAPS_A_VIEW
from paceline.translator.program import LIBRARY, PURE, Cause
from paceline.translator.rules.numbers import apply_ufunc, cast, dtype_of, resolve, run_loop
from paceline.translator.rules.objects import plain
from paceline.translator.rules.primitives import flag_of, known
from paceline.translator.rules.sequences import known_items
from paceline.translator.rules.views import (
    View,
    array_of,
    assign,
    broadcast,
    copy_view,
    dense_strides,
    element_for,
    load,
    map_elements,
    new_view,
    size_of,
    view_of,
)
from paceline.translator.survey import SEQUENCES, is_element
from paceline.translator.values import NONE, Value, integer, record

MAX_ELEMENTS = 2**31
PURE.update({np.dtype, np.iinfo, np.finfo, np.issubdtype, np.can_cast, np.promote_types, np.result_type})


def dtype_from(code: Code, value: Value) -> np.dtype:
    try:
        dtype = np.dtype(known(code, value, "a dtype"))
    except TypeError:
        code.throw(TypeError)
    if not is_element(dtype) or not dtype.itemsize:
        code.refuse(f"arrays of {dtype} aren't supported")
    return np.dtype(dtype.str)


def words_in(code: Code, value: Value) -> list[Word]:
    """Those of a shape, which may also be one number."""
    items = [value] if value.cls in NUMBERS else known_items(code, value)
    if items is None:
        code.refuse("the number of dimensions must be the same every time. Give the shape as a tuple")
    return [code.word(call(code, operator.index, each)) for each in items]


def _tuple_of(words: list[Word]) -> Value:
    return record(tuple, [integer(word) for word in words])


def on_arrays(*originals: Any) -> Any:
    """Registers a function of the library, which gets its first argument as an array of one kind."""

    def register(function: Any) -> Any:
        def with_array(code: Code, first: Value, /, *arguments: Value, **keywords: Value) -> Value:
            is_array = all(isinstance(kind, Array) for kind in first.type)
            array = first if is_array else call(code, np.asarray, first)
            return code.split([array], lambda one: call(code, function, one, *arguments, **keywords))

        rule(*originals, split=False)(with_array)
        return function

    return register


@rule()
def as_shape(code: Code, value: Value) -> Value:
    return _tuple_of(words_in(code, value))


@rule(np.zeros, np.empty)
def zeros(code: Code, shape: Value, dtype: Value = NONE) -> Value:
    sizes, total = words_in(code, shape), 1
    for size in sizes:
        total = code.op("mul", total, size)
        fits = code.both(code.compare("ult", size, MAX_ELEMENTS), code.compare("ult", total, MAX_ELEMENTS))
        code.assume(fits, "a dimension is negative, or the array is huge", Cause.ERROR)
    view = new_view(code, dtype_from(code, dtype), sizes)
    code.clear(view.data, code.op("mul", total, view.dtype.itemsize))
    return array_of(code, view)


@rule()
def converted(code: Code, array: Value, dtype: Value) -> Value:
    """A dense copy."""
    return array_of(code, copy_view(code, view_of(code, array), dtype_from(code, dtype)))


@rule()
def strided(code: Code, array: Value, offset: Value, shape: Value, strides: Value) -> Value:
    view = view_of(code, array)
    data = code.op("add", view.data, code.word(offset))
    return array_of(
        code, replace(view, data=data, shape=words_in(code, shape), strides=words_in(code, strides), dense=False)
    )


@rule()
def reshaped(code: Code, array: Value, shape: Value, perhaps_a_view: Value = NONE) -> Value:
    """Of an array that is contiguous, and has that many elements."""
    view, sizes = view_of(code, array), words_in(code, shape)
    view = replace(view, shape=sizes, strides=dense_strides(code, sizes, view.dtype.itemsize), dense=True)
    return array_of(code, replace(view, access=PERHAPS_A_VIEW) if perhaps_a_view.known else view)


@rule()
def is_contiguous(code: Code, array: Value) -> Value:
    view, flag = view_of(code, array), 1
    if not view.dense:
        wanted = dense_strides(code, view.shape, view.dtype.itemsize)
        for size, stride, expected in zip(view.shape, view.strides, wanted, strict=True):
            flag = code.both(flag, code.either(code.compare("sle", size, 1), code.compare("eq", stride, expected)))
    return code.boolean(flag)


@rule()
def data_of(code: Code, array: Value) -> Value:
    return integer(view_of(code, array).data)


def write_output(target: np.ndarray, source: Any) -> None:
    """`target[...] = source`, for a result that nothing reads before it is written, and that so needs no undoing."""
    target[...] = source


@rule(write_output)
def _write_output(code: Code, target: Value, source: Value) -> None:
    code.require(int(isinstance(source.kind, Scalar | Array)), TypeError)
    assign(code, view_of(code, target), operand(code, source), is_logged=False)


@rule(np.broadcast_to)
def broadcast_to(code: Code, array: Value, shape: Value) -> Value:
    def spread(one: Value) -> Value:
        return array_of(
            code, replace(broadcast(code, view_of(code, one), words_in(code, shape)), access=PERHAPS_A_VIEW)
        )

    return code.split([call(code, np.asarray, array)], spread)


@rule(np.ndarray.view)
def _view(code: Code, array: Value, dtype: Value = NONE) -> Value:
    view = view_of(code, array)
    wanted = view.dtype if dtype.known is None else dtype_from(code, dtype)
    if wanted.itemsize != view.dtype.itemsize or (wanted.kind == "b" and view.dtype.kind != "b"):
        code.refuse("a view is supported for numbers of the same size. Use astype")
    return array_of(code, replace(view, dtype=wanted))


for _name, _getter in {
    "shape": lambda code, view: _tuple_of(view.shape),
    "strides": lambda code, view: _tuple_of(view.strides),
    "size": lambda code, view: integer(size_of(code, view.shape)),
    "ndim": lambda code, view: integer(len(view.shape)),
    "dtype": lambda code, view: code.lift(view.dtype),
    "itemsize": lambda code, view: integer(view.dtype.itemsize),
    "__len__": lambda code, view: integer(view.shape[0]) if view.shape else code.throw(TypeError),
}.items():
    rule(vars(np.ndarray)[_name])((lambda get: lambda code, array: get(code, view_of(code, array)))(_getter))

for _name in ("shape", "size", "ndim", "dtype"):
    rule(vars(np.generic)[_name])((lambda name: lambda code, x: code.lift(getattr(np.zeros((), x.cls), name)))(_name))


@rule(split=False)
def depth_of(code: Code, value: Value) -> Value:
    """How many dimensions an array made from it has."""
    depths = _depths(code, value.type, 0)
    if len(depths) > 1:
        code.refuse("an array is made from items that are nested to different depths")
    return integer(depths.pop() if depths else 1)


def _depths(code: Code, type_: Type, above: int) -> set[int]:
    found: set[int] = set()
    for kind in type_ if above < 8 else ():
        if isinstance(kind, Array):
            found.add(above + len(kind.shape))
        elif kind.cls is range:
            found.add(above + 1)
        elif isinstance(kind, Record) or (isinstance(kind, Container) and kind.cls in SEQUENCES):
            parts = kind.parts if isinstance(kind, Record) else [code.cell(kind, "item")]
            found |= set().union(*(_depths(code, each, above + 1) for each in parts)) or {above + 1}
        elif isinstance(kind, Scalar) or issubclass(kind.cls, int):
            found.add(above)
        elif kind.cls is not type(None) or len(type_) == 1:
            code.refuse(f"an array can't be made of {name_of(kind.cls)}")
    return found


@rule()
def element_dtype(code: Code, value: Value) -> Value:
    """That of an array of just this scalar."""
    value = plain(code, value)
    if value.cls in TEXTS and value.known is UNKNOWN:
        return call(code, LIBRARY[np.flexible, "dtype"], value)
    if value.cls not in NUMBERS | TEXTS:
        code.refuse(f"an array can't be made of {name_of(value.cls)}")
    return code.lift(np.asarray(value.known).dtype if value.cls in TEXTS else dtype_of(value.cls))


def operand(code: Code, value: Value) -> View | Value:
    """As a ufunc takes it."""
    value = plain(code, value)
    if isinstance(value.kind, Scalar):
        return value
    view = view_of(code, value)
    return view if view.shape else load(code, view.dtype, view.data)


def _class_of(each: View | Value) -> Any:
    return each.dtype.type if isinstance(each, View) else each.cls


def with_arrays(code: Code, values: Any, action: Any) -> Value:
    """Does something with the values as operands, once lists have been made arrays."""
    ready = (Scalar, Array)
    arrays = [v if isinstance(v.kind, ready) or issubclass(v.cls, int) else call(code, np.asarray, v) for v in values]
    return code.split(arrays, lambda *each: action(*(operand(code, one) for one in each)))


@rule((np.ufunc, "call"))
def call_ufunc(code: Code, callee: Value, /, *arguments: Value, out: Value = NONE, dtype: Value = NONE) -> Value:
    ufunc = callee.known
    if ufunc.signature or ufunc.nout != 1 or len(arguments) != ufunc.nin:
        code.refuse(f"this use of {ufunc.__name__} isn't supported")
    if dtype.known is not None:
        arguments = tuple(call(code, np.asarray, each, dtype) for each in arguments)

    def compute(*operands: Any) -> Value:
        classes = [_class_of(each) for each in operands]
        if all(cls in NUMBERS for cls in classes):
            used, strided = resolve(code, ufunc, classes), [isinstance(each, View) for each in operands]
            result, one = dtype_of(used[-1]), lambda *values: apply_ufunc(code, ufunc, list(values), used, strided)
        elif ufunc in (np.equal, np.not_equal) and not any(cls in NUMBERS for cls in classes):
            test = operator.eq if ufunc is np.equal else operator.ne
            result, one = dtype_of(bool), lambda *values: cast(code, call(code, test, *values), np.bool_)
        else:
            code.refuse(f"{ufunc.__name__} isn't supported for strings")
        is_single = not any(isinstance(each, View) for each in operands)
        found: Any = one(*operands) if is_single else map_elements(code, result, operands, one)
        if out.known is None:
            return found if is_single else array_of(code, found)
        if not np.can_cast(result, out.kind.dtype, "same_kind"):
            code.throw(TypeError)
        code.require(int(is_single or len(found.shape) <= len(out.kind.shape)), ValueError)
        assign(code, view_of(code, out), cast(code, found, out.kind.dtype.type) if is_single else found)
        return out

    return with_arrays(code, arguments, compute)


@rule(np.where)
def _where(code: Code, condition: Value, *choices: Value) -> Value:
    if not choices:
        return call(code, np.nonzero, condition)

    def compute(*operands: Any) -> Value:
        classes = [_class_of(each) for each in operands[1:]]
        if len(choices) != 2 or not all(cls in NUMBERS for cls in classes):
            code.refuse("np.where is supported for two choices of numbers")
        dtype = np.result_type(*(cls() for cls in classes))

        def one(test: Value, *pair: Value) -> Value:
            yes, no = (element_for(code, each, dtype, checked=each.cls is int) for each in pair)
            return Value((Scalar(dtype.type),), code.select(flag_of(code, test), code.word(yes), code.word(no)))

        if not any(isinstance(each, View) for each in operands):
            return call(code, np.asarray, one(*operands))
        return array_of(code, map_elements(code, dtype, operands, one))

    return with_arrays(code, [condition, *choices], compute)


@rule()
def multiply_into(code: Code, ufunc: Value, a: Value, b: Value, out: Value) -> None:
    """NumPy's own `vecdot` or `matmul`, for arrays of one dtype and of fitting shapes."""
    views = [view_of(code, each) for each in (a, b, out)]
    dimensions = [1, *views[0].shape, *views[1].shape[1:]]
    steps = [0, 0, 0, *(stride for view in views for stride in view.strides)]
    run_loop(code, ufunc.known, [view.dtype for view in views], [view.data for view in views], dimensions, steps)


def _scalar_class(cls: Any) -> None:
    def construct(code: Code, value: Value | None = None) -> Value:
        value = plain(code, value or integer(0))
        if value.cls in NUMBERS:
            return cast(code, value, cls, checked=value.cls not in NUMPY_NUMBERS)
        array = call(code, np.asarray, value, cls)
        return array if array.kind.shape else call(code, operator.getitem, array, ())

    rule(cls)(construct)


for _cls in NUMPY_NUMBERS:
    _scalar_class(_cls)
