"""NumPy: making arrays, and turning them back into Python's values."""

import math
import operator
from typing import Any

import numpy as np

from paceline.translator.program import implements
from paceline.translator.rules.arrays import as_shape, converted, depth_of, element_dtype, strided
from paceline.translator.rules.primitives import for_each_kind, leave_to_python, tabulate, unsupported


def _shape(thing: Any, depth: int) -> Any:
    if depth == 0 or isinstance(thing, np.ndarray):
        return thing.shape if depth else ()
    if depth > 1 and len(thing) == 0:
        unsupported("an array is made from an empty list that otherwise holds rows. Test for that first")
    return (len(thing), *(_shape(thing[0], depth - 1) if depth > 1 else ()))


def _dtype(thing: Any, depth: int, found: Any) -> Any:
    """That of all its items together, and of what was found before them."""
    if depth == 0 or isinstance(thing, np.ndarray):
        own = thing.dtype if isinstance(thing, np.ndarray) else element_dtype(thing)
        return own if found is None else for_each_kind(np.promote_types, found, own)
    for item in thing:
        found = _dtype(item, depth - 1, found)
    return found


def _fill(flat: Any, at: int, thing: Any, shape: Any) -> int:
    if len(shape) == 0:
        flat[at] = thing
        return at + 1
    if len(thing) != shape[0]:
        raise ValueError
    for item in thing:
        at = _fill(flat, at, item, shape[1:])
    return at


def _from_nested(thing: Any, dtype: Any) -> Any:
    result = np.zeros(_shape(thing, depth_of(thing)), dtype)
    _fill(result.ravel(), 0, thing, result.shape)
    return result


def _from_one_kind(thing: Any, dtype: Any, copy: Any) -> Any:
    if isinstance(thing, np.ndarray):
        is_unchanged = dtype is None or thing.dtype == dtype
        return thing if is_unchanged and not copy else converted(thing, thing.dtype if is_unchanged else dtype)
    if hasattr(type(thing), "to_numpy"):
        return _from_one_kind(thing.to_numpy(), dtype, copy)
    if dtype is None or dtype is str:
        found = _dtype(thing, depth_of(thing), None)
        return for_each_kind(_from_nested, thing, np.dtype(float) if found is None else found)
    return _from_nested(thing, dtype)


@implements(np.array)
def array(object: Any, dtype: Any = None, *, copy: Any = True) -> Any:
    return for_each_kind(_from_one_kind, object, dtype, copy)


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None) -> Any:
    return for_each_kind(_from_one_kind, a, dtype, False)


@implements(np.ndarray.astype, np.generic.astype)
def astype(a: Any, dtype: Any, *, copy: bool = True) -> Any:
    return np.array(a, dtype, copy=copy) if isinstance(a, np.ndarray) else np.asarray(a).astype(dtype)[()]


implements(np.copy, np.ndarray.copy, np.ndarray.__copy__)(lambda a: np.array(a))
implements(np.generic.copy)(lambda a: a)
implements(np.ascontiguousarray)(lambda a, dtype=None: np.asarray(a, dtype).ravel().reshape(np.shape(a)))
implements(np.fromiter)(lambda items, dtype: np.array(list(items), dtype))
implements(np.shape)(lambda a: np.asarray(a).shape)
implements(np.ndim)(lambda a: np.asarray(a).ndim)
implements(np.size)(lambda a, axis=None: np.asarray(a).size if axis is None else np.shape(a)[axis])
implements(np.ndarray.fill)(lambda a, value: operator.setitem(a, ..., value))
implements(np.ones)(lambda shape, dtype=float: np.full(shape, 1, dtype))
implements(np.identity)(lambda n, dtype=float: np.eye(n, dtype=dtype))


@implements(np.copyto)
def copy_to(dst: Any, src: Any) -> None:
    np.positive(src, out=dst) if dst.dtype != bool else np.logical_or(src, False, out=dst)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    if dtype is None:
        return for_each_kind(lambda value: full(shape, value, value.dtype), np.asarray(fill_value))
    result = np.zeros(shape, dtype)
    result[...] = fill_value
    return result


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return for_each_kind(lambda x: full(x.shape, fill_value, x.dtype if dtype is None else dtype), np.asarray(a))


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Any, dtype: Any = None) -> Any:
    return for_each_kind(lambda x: np.zeros(x.shape, x.dtype if dtype is None else dtype), np.asarray(a))


implements(np.ones_like)(lambda a, dtype=None: full_like(a, 1, dtype))


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    first, end = (0, start) if stop is None else (start, stop)
    if isinstance(first + end + step, int | np.integer):
        numbers = range(first, end, step)
        result = np.zeros(len(numbers), np.int64 if dtype is None else dtype)
        for i, number in enumerate(numbers):
            result[i] = number
        return result
    if dtype is not None and np.dtype(dtype) != np.float64:
        unsupported("arange with floats is supported for float64 only")
    result = first + np.arange(max(math.ceil((end - first) / step), 0)) * float(first + step - first)
    result[1:2] = first + step
    return result


@implements(np.linspace)
def linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None) -> Any:
    if num < 2 or isinstance(start + stop, np.float32) or (dtype is not None and np.dtype(dtype).kind != "f"):
        leave_to_python()
    result = np.arange(num) * ((float(stop) - float(start)) / (num - endpoint)) + float(start)
    if endpoint:
        result[-1] = stop
    return np.asarray(result, dtype)


@implements(np.eye)
def eye(N: int, M: Any = None, k: int = 0, dtype: Any = float) -> Any:
    result = np.zeros((N, N if M is None else M), dtype)
    diagonal(result, k).fill(1)
    return result


def diagonal(a: Any, offset: int) -> Any:
    if a.ndim != 2:
        unsupported("a diagonal needs two dimensions")
    rest = a[:, offset:] if offset >= 0 else a[-offset:]
    return strided(rest, 0, (min(rest.shape),), (a.strides[0] + a.strides[1],))


implements(np.diagonal, np.ndarray.diagonal)(
    lambda a, offset=0: np.broadcast_to(diagonal(np.asarray(a), offset), diagonal(np.asarray(a), offset).shape)
)
implements(np.trace, np.ndarray.trace)(lambda a, offset=0: np.diagonal(a, offset).sum())
implements(np.fill_diagonal)(lambda a, val: diagonal(a, 0).fill(val))


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    a = np.asarray(v)
    if a.ndim == 2:
        return a.diagonal(k)
    result = np.zeros((len(a) + abs(k), len(a) + abs(k)), a.dtype)
    diagonal(result, k)[:] = a
    return result


def _triangle(a: Any, k: int, is_upper: bool) -> Any:
    offsets = np.arange(a.shape[-1]) - np.arange(a.shape[-2])[:, None]
    return np.where(offsets >= k if is_upper else offsets <= k, a, np.zeros((), a.dtype))


implements(np.triu)(lambda m, k=0: _triangle(np.asarray(m), k, True))
implements(np.tril)(lambda m, k=0: _triangle(np.asarray(m), k, False))


@implements(np.meshgrid)
def meshgrid(x: Any, y: Any, indexing: str = "xy") -> Any:
    a, b = (np.ravel(x)[None], np.ravel(y)[:, None]) if indexing == "xy" else (np.ravel(x)[:, None], np.ravel(y)[None])
    shape = a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]
    return np.broadcast_to(a, shape).copy(), np.broadcast_to(b, shape).copy()


@implements(np.indices)
def indices(dimensions: Any) -> Any:
    shape = as_shape(dimensions)
    return np.stack(np.unravel_index(np.arange(math.prod(shape)), shape)).reshape(len(shape), *shape)


@implements(np.ndindex)
def each_index(*sizes: Any) -> Any:
    shape = as_shape(sizes[0] if len(sizes) == 1 else sizes)
    for i in range(math.prod(shape)):
        yield tabulate(len(shape), lambda k: i // math.prod(shape[k + 1 :]) % shape[k])  # noqa: B023


implements(np.ndenumerate)(lambda a: ((index, a[index]) for index in np.ndindex(a.shape)))


@implements(np.ndarray.item, np.generic.item)
def item(a: Any, *index: Any) -> Any:
    if isinstance(a, np.ndarray):
        if not index and a.size != 1:
            raise ValueError
        return _plain(a[index] if len(index) > 1 else a.ravel()[index[0] if index else 0])
    return _plain(a)


def _plain(x: Any) -> Any:
    return (
        bool(x)
        if isinstance(x, np.bool_)
        else int(x)
        if isinstance(x, np.integer)
        else float(x)
        if isinstance(x, np.floating)
        else x
    )


@implements(np.ndarray.tolist, np.generic.tolist)
def tolist(a: Any) -> Any:
    if not isinstance(a, np.ndarray) or a.ndim == 0:
        return a.item() if isinstance(a, np.ndarray) else _plain(a)
    return [tolist(part) for part in a]


def _only(a: Any) -> Any:
    return a[()] if a.ndim == 0 else leave_to_python()


implements(np.ndarray.__bool__)(lambda a: bool(a.item()))
implements(np.ndarray.__int__)(lambda a: int(_only(a)))
implements(np.ndarray.__float__)(lambda a: float(_only(a)))
implements(np.ndarray.__index__)(lambda a: operator.index(_only(a)))
