"""Arrays as the translator sees them: an address, a shape and strides."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.translator.builder import Word
from paceline.translator.calls import call
from paceline.translator.code import Code
from paceline.translator.kinds import NUMBERS, Array, Opaque, name_of
from paceline.translator.layout import ACCESS, ARRAY, BASE, DATA, RAW, SHAPE, WRITABLE
from paceline.translator.program import LIBRARY, Cause
from paceline.translator.rules.numbers import cast, load_number, store_number
from paceline.translator.rules.objects import plain
from paceline.translator.values import Value, integer, of


@dataclass
class View:
    dtype: np.dtype
    base: Word
    data: Word
    shape: list[Word]
    strides: list[Word]
    dense: bool
    access: Word = WRITABLE


def dense_strides(code: Code, shape: Sequence[Word], itemsize: int) -> list[Word]:
    strides: list[Word] = [itemsize]
    for size in reversed(shape):
        strides.insert(0, code.op("mul", strides[0], size))
    return strides[1:]


def size_of(code: Code, shape: Sequence[Word]) -> Word:
    return functools.reduce(functools.partial(code.op, "mul"), shape, 1)


def view_of(code: Code, array: Value) -> View:
    kind, at = array.kind, array.word
    if isinstance(kind, Opaque):
        code.refuse(kind.complaint)
    shape = [code.load(at, SHAPE + 8 * i) if size is None else size for i, size in enumerate(kind.shape)]
    if kind.dense:
        strides = dense_strides(code, shape, kind.dtype.itemsize)
    else:
        strides = [code.load(at, SHAPE + 8 * (len(shape) + i)) for i in range(len(shape))]
    access = WRITABLE if kind.writable else code.load(at, ACCESS)
    return View(kind.dtype, code.load(at, BASE), code.load(at, DATA), shape, strides, kind.dense, access)


def array_of(code: Code, view: View) -> Value:
    words = [view.base, view.data, view.access, *view.shape, *view.strides]
    address = code.allocate(len(words), ARRAY)
    for i, word in enumerate(words):
        code.store(word, address, BASE + 8 * i)
    shape = tuple(size if type(size) is int else None for size in view.shape)
    return of(Array(view.dtype, shape, view.dense, view.access == WRITABLE), address)


def new_view(code: Code, dtype: np.dtype, shape: list[Word]) -> View:
    """Its memory isn't cleared."""
    size = code.op("mul", size_of(code, shape), dtype.itemsize)
    buffer = code.allocate(code.op("lshr", code.op("add", size, 7), 3) if type(size) is str else (size + 7) // 8, RAW)
    return View(dtype, buffer, code.op("add", buffer, 8), shape, dense_strides(code, shape, dtype.itemsize), True)


def load(code: Code, dtype: np.dtype, address: Word) -> Value:
    if dtype.kind in "SU":
        return call(code, LIBRARY[np.flexible, "load"], integer(address), dtype)
    return load_number(code, dtype, address)


def element_for(code: Code, value: Value, dtype: np.dtype, checked: bool) -> Value:
    """A value as an array of that dtype would hold it."""
    value = plain(code, value)
    if dtype.kind in "SU" and value.cls in (str, bytes):
        return value
    if dtype.kind in "SU" or value.cls not in NUMBERS:
        code.refuse(f"{name_of(value.cls)} can't be an element of an array of {dtype}")
    return cast(code, value, dtype.type, checked)


def store(code: Code, dtype: np.dtype, element: Value, address: Word) -> None:
    if dtype.kind in "SU":
        call(code, LIBRARY[np.flexible, "store"], integer(address), dtype, element)
    else:
        store_number(code, element, address)


def require_writable(code: Code, view: View) -> None:
    reason = "it writes to an array that is read-only, or may be a view of another. Write to a copy"
    code.assume(code.compare("eq", view.access, WRITABLE), reason, Cause.ERROR)


def common_shape(code: Code, views: Sequence[View]) -> list[Word]:
    shape: list[Word] = [1] * max(len(view.shape) for view in views)
    for view in views:
        for i, size in enumerate(view.shape, len(shape) - len(view.shape)):
            if type(shape[i]) is not int or shape[i] == 1:
                keeps = type(size) is not int and shape[i] != 1
                shape[i] = code.select(code.compare("eq", size, 1), shape[i], size) if keeps or size == 1 else size
    return shape


def broadcast(code: Code, view: View, shape: list[Word]) -> View:
    extra = len(view.shape) - len(shape)
    for size in view.shape[: max(extra, 0)]:
        code.require(code.compare("eq", size, 1), ValueError)
    if view.shape == shape:
        return view
    strides: list[Word] = [0] * len(shape)
    for i in range(max(-extra, 0), len(shape)):
        size, stride = view.shape[i + extra], view.strides[i + extra]
        is_one = 0 if size == shape[i] else code.compare("eq", size, 1)
        code.require(1 if size == shape[i] else code.either(is_one, code.compare("eq", size, shape[i])), ValueError)
        strides[i] = code.select(is_one, 0, stride)
    return View(view.dtype, view.base, view.data, shape, strides, False, view.access)


def for_elements(code: Code, views: Sequence[View], action: Callable[..., Any]) -> None:
    """Gives `action` the addresses of the views' elements, in C's order. They have one shape."""
    shape, strides = views[0].shape, [view.strides for view in views]
    if all(view.dense for view in views):
        shape, strides = [size_of(code, shape)], [[view.dtype.itemsize] for view in views]

    def along(axis: int, addresses: list[Word]) -> None:
        def at(index: Word) -> None:
            moved = [code.op("add", a, code.op("mul", index, s[axis])) for a, s in zip(addresses, strides, strict=True)]
            along(axis + 1, moved)

        action(*addresses) if axis == len(shape) else code.count(shape[axis], at)

    along(0, [view.data for view in views])


def map_elements(code: Code, dtype: np.dtype, operands: Sequence[Any], function: Callable[..., Value]) -> View:
    """A new array from those operands that are views, broadcast together, and those that are single values."""
    views = [each for each in operands if isinstance(each, View)]
    result = new_view(code, dtype, common_shape(code, views))

    def one(target: Word, *sources: Word) -> None:
        loaded = iter([load(code, view.dtype, source) for view, source in zip(views, sources, strict=True)])
        store(code, dtype, function(*(next(loaded) if isinstance(each, View) else each for each in operands)), target)

    for_elements(code, [result, *(broadcast(code, view, result.shape) for view in views)], one)
    return result


def copy_view(code: Code, view: View, dtype: np.dtype) -> View:
    if view.dense and view.dtype == dtype:
        result = new_view(code, dtype, view.shape)
        code.move(result.data, view.data, code.op("mul", size_of(code, view.shape), dtype.itemsize))
        return result
    return map_elements(code, dtype, [view], lambda value: element_for(code, value, dtype, checked=False))


def assign(code: Code, target: View, source: View | Value, is_logged: bool = True) -> None:
    require_writable(code, target)
    dtype, size = target.dtype, code.op("mul", size_of(code, target.shape), target.dtype.itemsize)
    if target.dense and is_logged:
        code.remember(target.data, size)
    elif is_logged:
        code.choose(code.is_young(target.base), lambda: None, lambda: _remember_each(code, target))
    if isinstance(source, Value):
        element = element_for(code, source, dtype, checked=True)
        return for_elements(code, [target], lambda address: store(code, dtype, element, address))

    def by_elements() -> None:
        # The two may overlap, unless one is in memory that this call has made, and the other isn't in the same.
        is_new = code.either(code.is_young(target.base), code.is_young(source.base))
        is_apart = code.both(is_new, code.compare("ne", target.base, source.base))
        whole = code.choose(
            is_apart, lambda: array_of(code, source), lambda: array_of(code, copy_view(code, source, source.dtype))
        )
        spread = broadcast(code, replace(view_of(code, whole), shape=source.shape), target.shape)

        def put(address: Word, origin: Word) -> None:
            store(code, dtype, element_for(code, load(code, source.dtype, origin), dtype, checked=False), address)

        for_elements(code, [target, spread], put)

    is_alike = int(target.dense and source.dense and dtype == source.dtype and len(source.shape) == len(target.shape))
    for mine, its in zip(target.shape, source.shape, strict=False):
        is_alike = code.both(is_alike, code.compare("eq", mine, its))
    code.choose(is_alike, lambda: code.move(target.data, source.data, size), by_elements)
    return None


def _remember_each(code: Code, view: View) -> None:
    for_elements(code, [view], lambda address: code.remember(address, view.dtype.itemsize))
