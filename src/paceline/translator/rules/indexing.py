"""Indexing arrays: by numbers and slices, which gives views, and by arrays, which gathers and scatters."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.translator.builder import Word
from paceline.translator.calls import call, rule
from paceline.translator.code import Code
from paceline.translator.kinds import UNKNOWN, Array, Record, Scalar
from paceline.translator.rules.arrays import operand
from paceline.translator.rules.objects import plain
from paceline.translator.rules.sequences import checked_index, unpack
from paceline.translator.rules.views import (
    View,
    array_of,
    assign,
    broadcast,
    copy_view,
    element_for,
    for_elements,
    load,
    map_elements,
    require_writable,
    store,
    view_of,
)
from paceline.translator.values import Value, integer, of

_OFFSETS = np.dtype(np.int64)


def _with_index(code: Code, array: Value, index: Value, action: Callable[[View, View | None, bool], Any]) -> Value:
    """`action` gets the view that the numbers and slices select, the offsets from it that the arrays do, and whether
    the result is one element."""
    if not issubclass(index.cls, tuple):
        parts = [index]
    elif index.parts is not None:
        parts = list(index.parts)
    else:
        ndim = len(array.kind.shape)
        code.assume(
            code.compare("eq", code.word(call(code, len, index)), ndim), "this index must have a part for each axis"
        )
        parts = unpack(code, index, ndim)
    # An index that is one of several kinds of integer needs no case for each.
    parts = [call(code, operator.index, each) if _is_integer(each) else each for each in parts]

    def as_arrays(*each: Value) -> Value:
        is_sequence = [one.cls in (list, range) or (isinstance(one.kind, Record) and one.cls is tuple) for one in each]
        made = [call(code, _index_array, one) if flag else one for one, flag in zip(each, is_sequence, strict=True)]
        return code.split(made, lambda *final: action(*_select(code, view_of(code, array), list(final))))

    return code.split(parts, as_arrays)


def _index_array(items: Any) -> Any:
    return np.asarray(items) if len(items) else np.zeros(0, np.int64)


def _is_integer(value: Value) -> bool:
    return all(issubclass(kind.cls, int | np.integer) and kind.cls is not bool for kind in value.type)


def _select(code: Code, view: View, parts: list[Value]) -> tuple[View, View | None, bool]:
    def axes_taken(part: Value) -> int:
        is_mask = isinstance(part.kind, Array) and part.kind.dtype == bool
        return len(part.kind.shape) if is_mask else int(part.known not in (None, ...))

    spare = len(view.shape) - sum(map(axes_taken, parts))
    code.require(int(spare >= 0), IndexError)
    has_ellipsis = any(part.known is ... for part in parts)
    data, axis, dense = view.data, 0, view.dense
    shape: list[Word] = []
    strides: list[Word] = []
    picks: list[tuple[View, Word, Word]] = []
    places: list[int] = []
    """For each number or array in the index, how many axes of the result come before it."""
    for part in parts if has_ellipsis else [*parts, code.lift(...)]:
        if part.known is ...:
            shape, strides = shape + view.shape[axis : axis + spare], strides + view.strides[axis : axis + spare]
            axis, spare = axis + spare, 0
        elif part.known is None:
            shape, strides = [*shape, 1], [*strides, 0]
        elif part.cls is slice:
            start, step, length = _bounds(code, part, view.shape[axis])
            dense &= step == 1 and (not shape or length == view.shape[axis])
            data = code.op("add", data, code.op("mul", start, view.strides[axis]))
            shape, strides, axis = [*shape, length], [*strides, code.op("mul", view.strides[axis], step)], axis + 1
        elif isinstance(part.kind, Array) and part.kind.shape:
            places.append(len(shape))
            for indices in _indices_in(code, part, view.shape[axis:]):
                picks.append((indices, view.shape[axis], view.strides[axis]))
                axis += 1
        else:
            if part.cls in (bool, np.bool_):
                code.refuse("an array is indexed with a bool. Use int()")
            code.require(int(hasattr(part.cls, "__index__")), IndexError)
            at = checked_index(code, code.word(call(code, operator.index, part)), view.shape[axis])
            places.append(len(shape))
            data, axis, dense = (
                code.op("add", data, code.op("mul", at, view.strides[axis])),
                axis + 1,
                dense and not shape,
            )
    rest = replace(view, data=data, shape=shape, strides=strides, dense=dense and not picks)
    if not picks:
        return rest, None, not shape and not has_ellipsis
    return (*_spread(code, rest, _offsets(code, picks), places[0] if len(set(places)) == 1 else 0), False)


def _bounds(code: Code, part: Value, size: Word) -> tuple[Word, Word, Word]:
    """The start, the step and the length."""
    if part.known == slice(None):
        return 0, 1, size
    if part.known is not UNKNOWN and type(size) is int:
        indices = range(*part.known.indices(size))
        return indices.start if indices else 0, indices.step, len(indices)
    start, stop, step = call(code, slice.indices, part, integer(size)).parts
    length = code.word(call(code, len, call(code, range, start, stop, step)))
    return code.word(start), 1 if part.parts[2].known is None else code.word(step), length


def _indices_in(code: Code, part: Value, sizes: list[Word]) -> list[View]:
    if part.kind.dtype != bool:
        code.require(int(part.kind.dtype.kind in "iu"), IndexError)
        return [view_of(code, part)]
    for mine, its in zip(view_of(code, part).shape, sizes, strict=False):
        code.require(code.compare("eq", mine, its), IndexError)
    return [view_of(code, each) for each in call(code, np.nonzero, part).parts]


def _offsets(code: Code, picks: list[tuple[View, Word, Word]]) -> View:
    def offset(*indices: Value) -> Value:
        total: Word = 0
        for index, (_, size, stride) in zip(indices, picks, strict=True):
            total = code.op("add", total, code.op("mul", checked_index(code, code.word(index), size), stride))
        return of(Scalar(np.int64), total)

    return map_elements(code, _OFFSETS, [indices for indices, _, _ in picks], offset)


def _spread(code: Code, rest: View, offsets: View, place: int) -> tuple[View, View]:
    """Gives both the result's shape, in which the offsets' axes stand at `place`."""
    shape = rest.shape[:place] + offsets.shape + rest.shape[place:]
    own = rest.strides[:place] + [0] * len(offsets.shape) + rest.strides[place:]
    picked = [0] * place + offsets.strides + [0] * (len(rest.shape) - place)
    return replace(rest, shape=shape, strides=own), replace(offsets, shape=shape, strides=picked, dense=False)


@rule(np.ndarray.__getitem__, split=False)
def _get(code: Code, array: Value, index: Value) -> Value:
    def get(view: View, offsets: View | None, is_element: bool) -> Value:
        if offsets is None:
            return load(code, view.dtype, view.data) if is_element else array_of(code, view)
        result = view_of(
            code, call(code, np.zeros, Value((Record(tuple, ()),), parts=tuple(map(integer, view.shape))), view.dtype)
        )

        def gather(target: Word, source: Word, offset: Word) -> None:
            code.move(target, code.op("add", source, code.load(offset)), view.dtype.itemsize)

        for_elements(code, [result, view, offsets], gather)
        return array_of(code, result)

    index = call(code, operator.index, index) if _is_integer(index) else index
    return code.split([index], lambda one: _with_index(code, array, one, get))


@rule(np.ndarray.__setitem__, split=False)
def _set(code: Code, array: Value, index: Value, value: Value) -> None:
    dtype = array.kind.dtype

    def put(view: View, offsets: View | None, is_element: bool, given: Value) -> None:
        given = code.lift(np.nan) if given.known is None and dtype.kind == "f" else given
        is_ready = isinstance(plain(code, given).kind, Scalar | Array)
        source = operand(code, given if is_ready else call(code, np.asarray, given, dtype))
        if is_element and isinstance(source, View):
            code.refuse("an array is assigned to one element. Assign its item")
        if offsets is None:
            return assign(code, view, source)
        require_writable(code, view)
        if isinstance(source, Value):
            source = view_of(code, call(code, np.asarray, element_for(code, source, dtype, checked=True), dtype))

        def scatter(target: Word, offset: Word, origin: Word) -> None:
            code.remember(target := code.op("add", target, code.load(offset)), dtype.itemsize)
            store(code, dtype, load(code, dtype, origin), target)

        return for_elements(code, [view, offsets, broadcast(code, copy_view(code, source, dtype), view.shape)], scatter)

    def on_selection(view: View, offsets: View | None, is_element: bool) -> None:
        code.split([value], lambda given: put(view, offsets, is_element, given))

    index = call(code, operator.index, index) if _is_integer(index) else index
    code.split([index], lambda one: _with_index(code, array, one, on_selection))
