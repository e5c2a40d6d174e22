"""NumPy: sums and extremes, searching and sorting, and products."""

import bisect
import math
from typing import Any

import numpy as np

from paceline.translator.library.containers import stable_order
from paceline.translator.library.shapes import checked_axis, with_size, without_axis
from paceline.translator.program import PURE, implements
from paceline.translator.rules.arrays import multiply_into, on_arrays, strided
from paceline.translator.rules.primitives import for_each_kind, is_known, leave_to_python, tabulate, unsupported

_BLOCK = 128


def _rows(a: Any, axis: int) -> Any:
    """A dense array with a row for each line along that axis."""
    return np.moveaxis(a, axis, -1).ravel().reshape(math.prod(without_axis(a.shape, axis)), a.shape[axis])


def _reduced(function: Any, a: Any, axis: Any, dtype: Any, keepdims: bool) -> Any:
    """`function` makes one number of a dense row."""
    if axis is None or (a.ndim == 1 and not isinstance(axis, tuple)):
        checked_axis(axis or 0, max(a.ndim, 1))
        return np.full((1,) * a.ndim, function(a.ravel()), dtype) if keepdims else function(a.ravel())
    if isinstance(axis, tuple):
        if len(axis) != 2 or keepdims:
            unsupported("one axis or two can be reduced at once")
        low, high = sorted(checked_axis(each, a.ndim) for each in axis)
        moved = np.moveaxis(np.moveaxis(a, high, -1), low, -2)
        return _reduced(function, moved.reshape(*moved.shape[:-2], moved.shape[-2] * moved.shape[-1]), -1, dtype, False)
    i = checked_axis(axis, a.ndim)
    rows = _rows(a, i)
    result = np.zeros(len(rows), dtype)
    for k in range(len(rows)):
        result[k] = function(rows[k])
    return result.reshape(with_size(a.shape, i, 1) if keepdims else without_axis(a.shape, i))


def _pairwise_sum(x: Any, start: int, n: int) -> Any:
    """In NumPy's order, which decides the rounding."""
    if n > _BLOCK:
        half = n // 2 - n // 2 % 8
        return _pairwise_sum(x, start, half) + _pairwise_sum(x, start + half, n - half)
    total, whole = x.dtype.type(0), n - n % 8
    if whole:
        sums = x[start : start + 8].copy()
        for i in range(8, whole):
            sums[i % 8] += x[start + i]
        total = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]))
    for i in range(whole, n):
        total += x[start + i]
    return total


def _sum_dtype(a: Any, dtype: Any) -> Any:
    return np.dtype(
        dtype
        if dtype is not None
        else a.dtype
        if a.dtype.kind == "f"
        else np.uint64
        if a.dtype.kind == "u"
        else np.int64
    )


def _folded(ufunc: Any, x: Any, result: Any) -> Any:
    for item in x:
        result = ufunc(result, type(result)(item))
    return result


@on_arrays(np.sum, np.ndarray.sum, np.generic.sum)
def total(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    wanted = _sum_dtype(a, dtype)
    # Along any other axis, NumPy adds whole rows, one after another.
    is_pairwise = wanted.kind == "f" and (
        axis is None or isinstance(axis, tuple) or abs(a.strides[axis]) <= min(map(abs, a.strides))
    )

    def add_up(x: Any) -> Any:
        return _pairwise_sum(np.asarray(x, wanted), 0, len(x)) if is_pairwise else _folded(np.add, x, wanted.type(0))

    return _reduced(add_up, a, axis, wanted, keepdims)


@on_arrays(np.prod, np.ndarray.prod)
def product(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _reduced(
        lambda x: _folded(np.multiply, x, _sum_dtype(a, dtype).type(1)), a, axis, _sum_dtype(a, dtype), False
    )


@on_arrays(np.mean, np.ndarray.mean, np.generic.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    sums = total(a, axis, np.float64 if dtype is None and a.dtype.kind != "f" else dtype, keepdims=keepdims)
    return (sums / np.int64(a.size // max(sums.size, 1))).astype(sums.dtype)


@on_arrays(np.var, np.ndarray.var)
def variance(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    sums = np.square(a - mean(a, axis, keepdims=True)).sum(axis, keepdims=keepdims)
    return (sums / np.int64(max(a.size // max(sums.size, 1) - ddof, 0))).astype(sums.dtype)


@on_arrays(np.std, np.ndarray.std)
def deviation(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(variance(a, axis, ddof=ddof, keepdims=keepdims))


on_arrays(np.average)(lambda a, weights=None: a.mean() if weights is None else (a * weights).sum() / np.sum(weights))
on_arrays(np.nansum)(lambda a, axis=None: np.where(a != a, 0, a).sum(axis))


def _extreme(ufunc: Any) -> Any:
    def of_row(x: Any) -> Any:
        if len(x) == 0:
            raise ValueError
        return _folded(ufunc, x, x[0])

    return lambda a, axis=None, keepdims=False: _reduced(of_row, a, axis, a.dtype, keepdims)


def _truth(test: Any) -> Any:
    return lambda a, axis=None, keepdims=False: _reduced(lambda x: np.bool_(test(x)), a, axis, bool, keepdims)


def _position_of(is_better: Any) -> Any:
    def of_row(x: Any) -> Any:
        if len(x) == 0:
            raise ValueError
        best = 0
        for i in range(len(x)):
            if x[i] != x[i] or (x.dtype == bool and is_better(x[i], ~x[i])):
                return np.int64(i)
            best = i if is_better(x[i], x[best]) else best
        return np.int64(best)

    return lambda a, axis=None: _reduced(of_row, a, axis, np.int64, False)


on_arrays(np.max, np.amax, np.ndarray.max, np.generic.max)(_extreme(np.maximum))
on_arrays(np.min, np.amin, np.ndarray.min, np.generic.min)(_extreme(np.minimum))
on_arrays(np.argmax, np.ndarray.argmax)(_position_of(np.greater))
on_arrays(np.argmin, np.ndarray.argmin)(_position_of(np.less))
on_arrays(np.ptp)(lambda a, axis=None: a.max(axis) - a.min(axis))
on_arrays(np.any, np.ndarray.any, np.generic.any)(_truth(any))
on_arrays(np.all, np.ndarray.all, np.generic.all)(_truth(all))
_COUNT = type(np.count_nonzero(np.ones(1)))
on_arrays(np.count_nonzero)(lambda a, axis=None: _COUNT((a != 0).sum()) if axis is None else (a != 0).sum(axis))
implements(np.ndarray.__contains__)(lambda a, item: np.any(a == item))


def _running(ufunc: Any, a: Any, axis: Any, dtype: Any) -> Any:
    result = (a.ravel() if axis is None else a).astype(dtype)
    lines = result if result.ndim == 1 else np.moveaxis(result, axis, 0)
    for i in range(1, len(lines)):
        lines[i] = ufunc(lines[i - 1], lines[i])
    return result


on_arrays(np.cumsum, np.ndarray.cumsum)(
    lambda a, axis=None, dtype=None: _running(np.add, a, axis, _sum_dtype(a, dtype))
)
on_arrays(np.cumprod, np.ndarray.cumprod)(lambda a, axis=None: _running(np.multiply, a, axis, _sum_dtype(a, None)))
implements(np.ufunc.accumulate)(lambda ufunc, a, axis=0: _running(ufunc, np.asarray(a), axis, _result_of(ufunc, a)))


def _result_of(ufunc: Any, a: Any) -> Any:
    return (
        _sum_dtype(np.asarray(a), None)
        if ufunc is np.add or ufunc is np.multiply
        else ufunc(np.asarray(a)[:0], np.asarray(a)[:0]).dtype
    )


implements(np.ufunc.reduce)(
    lambda ufunc, a, axis=0: np.sum(a, axis) if ufunc is np.add else np.take(ufunc.accumulate(a, axis), -1, axis)
)


@on_arrays(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        lines = np.moveaxis(a, axis, 0)
        a = np.moveaxis(lines[1:] != lines[:-1] if a.dtype == bool else lines[1:] - lines[:-1], 0, axis).copy()
    return a


@on_arrays(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    flat, count = a.ravel(), 0
    found = np.zeros(len(flat), np.int64)
    for i in range(len(flat)):
        if flat[i]:
            found[count], count = i, count + 1
    return found[:count]


@on_arrays(np.nonzero, np.ndarray.nonzero)
def nonzero(a: Any) -> Any:
    if a.ndim == 0:
        raise ValueError
    flat = flatnonzero(a)
    return (flat,) if a.ndim == 1 else tabulate(a.ndim, lambda k: flat // math.prod(a.shape[k + 1 :]) % a.shape[k])


on_arrays(np.argwhere)(lambda a: np.stack(nonzero(a), 1))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any) -> bool:
    if a1 is None or a2 is None:
        return a1 is None and a2 is None
    return for_each_kind(lambda a, b: a.shape == b.shape and bool(np.all(a == b)), np.asarray(a1), np.asarray(a2))


@implements(np.isclose)
def is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    y = b if np.isscalar(b) else np.asarray(b) * 1.0
    return (np.abs(np.subtract(a, y)) <= atol + rtol * abs(y)) & np.isfinite(y) | np.equal(a, y)


implements(np.allclose)(lambda a, b, rtol=1e-5, atol=1e-8: bool(np.all(is_close(a, b, rtol, atol))))


@implements(np.clip, np.ndarray.clip, np.generic.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = np.positive(a) if type(a) in (int, float) else a
    x = x if low is None else np.maximum(x, low)
    return np.positive(x, out=out) if high is None else np.minimum(x, high, out=out)


@implements(np.round, np.around, np.ndarray.round, np.generic.round)
def rounded(a: Any, decimals: int = 0) -> Any:
    return for_each_kind(_rounded, np.positive(a), decimals)


def _rounded(x: Any, decimals: int) -> Any:
    if x.dtype.kind != "f":
        return x if decimals >= 0 else leave_to_python()
    scale = 10.0 ** abs(decimals)
    return np.rint(x * scale) / scale if decimals >= 0 else np.rint(x / scale) * scale


@on_arrays(np.nan_to_num)
def nan_to_num(a: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = a.copy()
    if a.dtype.kind == "f":
        flat, limits = result.ravel(), np.finfo(a.dtype)
        for i, x in enumerate(flat):
            if not np.isfinite(x):
                flat[i] = (
                    nan
                    if x != x
                    else (limits.max if posinf is None else posinf)
                    if x > 0
                    else (limits.min if neginf is None else neginf)
                )
    return result[()]


def _order(x: Any, kind: Any) -> Any:
    order = stable_order(x)
    if (x != x).any() or (kind not in ("stable", "mergesort") and (x[order[1:]] == x[order[:-1]]).any()):
        unsupported("argsort meets equal numbers, whose order depends on the processor. Pass kind='stable'")
    return order


def _by_rows(function: Any, a: Any, axis: int, dtype: Any) -> Any:
    i = checked_axis(axis, a.ndim)
    rows = _rows(a, i)
    result = np.zeros(rows.shape, dtype)
    for k in range(len(rows)):
        result[k] = function(rows[k])
    return np.moveaxis(result.reshape(*without_axis(a.shape, i), a.shape[i]), -1, i).copy()


on_arrays(np.argsort, np.ndarray.argsort)(
    lambda a, axis=-1, kind=None: _by_rows(lambda x: _order(x, kind), a, axis, np.int64)
)
on_arrays(np.sort)(lambda a, axis=-1, kind=None: _by_rows(lambda x: x[_order(x, "stable")], a, axis, a.dtype))
implements(np.ndarray.sort)(lambda a, axis=-1, kind=None: a.__setitem__(..., np.sort(a, axis)))
on_arrays(np.median)(lambda a: np.sort(a.ravel())[(a.size - 1) // 2 : a.size // 2 + 1].mean())


@on_arrays(np.quantile)
def quantile(a: Any, q: Any) -> Any:
    if not (isinstance(q, int | float) and 0 <= q <= 1 and a.size and a.dtype != np.float32):
        unsupported("a quantile is supported for one number, and not for float32")
    ordered, place = np.sort(a.ravel()).astype(float), (a.size - 1) * q
    low, high, share = ordered[int(place)], ordered[min(int(place) + 1, a.size - 1)], place - int(place)
    return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


implements(np.percentile)(lambda a, q: np.quantile(a, q / 100))


@on_arrays(np.unique)
def unique(a: Any, *, return_counts: bool = False) -> Any:
    ordered, is_first = np.sort(a.ravel()), np.ones(a.size, bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return (
        (ordered[is_first], np.diff(np.append(np.flatnonzero(is_first), a.size)))
        if return_counts
        else ordered[is_first]
    )


def _mapped(function: Any, a: Any, dtype: Any) -> Any:
    result = np.zeros(a.size, dtype)
    for i, item in enumerate(a.ravel()):
        result[i] = function(item)
    return result.reshape(a.shape)


@on_arrays(np.isin)
def is_in(a: Any, test_elements: Any, *, invert: bool = False) -> Any:
    pool = np.ravel(test_elements)
    return _mapped(lambda item: any(item == each for each in pool) != invert, a, bool)


on_arrays(np.setdiff1d)(lambda a, b: unique(a)[~is_in(unique(a), b)])
on_arrays(np.intersect1d)(lambda a, b: np.unique(np.append(unique(a)[is_in(unique(a), b)], np.ravel(b)[:0])))


@on_arrays(np.searchsorted, np.ndarray.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    search = bisect.bisect_left if side == "left" else bisect.bisect_right
    return _mapped(lambda x: search(a, x) if x == x else leave_to_python(), np.asarray(v), np.int64)[()]


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    if (np.diff(bins) < 0).any():
        unsupported("digitize is supported for rising bins only")
    return np.searchsorted(bins, x, "left" if right else "right")


@on_arrays(np.bincount)
def bincount(a: Any, weights: Any = None, minlength: int = 0) -> Any:
    if a.size and a.min() < 0:
        raise ValueError
    counts = np.zeros(max(int(a.max()) + 1 if a.size else 0, minlength), np.int64 if weights is None else float)
    for i in range(len(a)):
        counts[int(a[i])] += 1 if weights is None else weights[i]
    return counts


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any) -> Any:
    xs, ys = np.asarray(xp, float), np.asarray(fp, float)

    def at(point: Any) -> Any:
        j = bisect.bisect_right(xs, point) - 1
        if j < 0 or j == len(xs) - 1 or xs[j] == point:
            return ys[max(j, 0)] if point == point else point
        return (ys[j + 1] - ys[j]) / (xs[j + 1] - xs[j]) * (point - xs[j]) + ys[j]

    return _mapped(at, np.asarray(x, float), float)[()]


@implements(np.matmul, np.dot, np.ndarray.dot)
def matmul(a: Any, b: Any) -> Any:
    return for_each_kind(_matmul, np.asarray(a), np.asarray(b))


def _matmul(a: Any, b: Any) -> Any:
    if not (0 < a.ndim < 3 and 0 < b.ndim < 3):
        unsupported("products are supported for vectors and matrices only")
    if a.shape[-1] != b.shape[0]:
        raise ValueError
    dtype = np.promote_types(a.dtype, b.dtype)
    left, right = np.atleast_2d(np.asarray(a, dtype)), np.asarray(b if b.ndim == 2 else b[:, None], dtype)
    result = np.zeros((len(left), right.shape[1]), dtype)
    multiply_into(np.matmul, left, right, result)
    return result.reshape(a.shape[:-1] + b.shape[1:])[()]


implements(np.outer)(lambda a, b: np.ravel(a)[:, None] * np.ravel(b))
implements(np.inner, np.vdot)(
    lambda a, b: matmul(a, b) if np.ndim(a) == np.ndim(b) == 1 else unsupported("this needs two vectors")
)


def _letters(subscripts: str) -> tuple[str, ...]:
    """Those of each operand, then the result's, and then all, with the summed ones first."""
    given, _, result = subscripts.replace(" ", "").partition("->")
    is_plain = "->" in subscripts and "." not in subscripts
    return (*given.split(","), result, "".join(sorted(set(given) - {",", *result})) + result) if is_plain else ()


PURE.add(_letters)


def _spread(a: Any, own: str, everyone: str) -> Any:
    """With an axis for each of everyone's letters, of size 1 where it has none."""
    if a.ndim != len(own) or any(tabulate(a.ndim, lambda k: own.count(own[k]) > 1)):
        leave_to_python()
    axes = tabulate(len(everyone), lambda k: own.find(everyone[k]))
    shape = tabulate(len(axes), lambda k: a.shape[axes[k]] if axes[k] >= 0 else 1)
    return strided(a, 0, shape, tabulate(len(axes), lambda k: a.strides[axes[k]] if axes[k] >= 0 else 0))


@implements(np.einsum)
def einsum(subscripts: str, a: Any, b: Any) -> Any:
    if not is_known(subscripts) or len(_letters(subscripts)) != 4 or (a[:0] * b.dtype.type(0)).dtype.kind != "f":
        unsupported("einsum is supported for two arrays of floats, with constant subscripts that have a ->")
    first, second, result, everyone = _letters(subscripts)
    terms = _spread(a, first, everyone) * _spread(b, second, everyone)
    return terms.reshape(-1, *terms.shape[len(everyone) - len(result) :]).sum(0)


@on_arrays(np.cross)
def cross(a: Any, b: Any) -> Any:
    if a.shape != (3,) or np.shape(b) != (3,):
        unsupported("cross is supported for two vectors of three numbers")
    return np.roll(a, -1) * np.roll(b, -2) - np.roll(a, -2) * np.roll(b, -1)


@on_arrays(np.linalg.norm)
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = a if a.dtype.kind == "f" else a.astype(float)
    if axis is None and not keepdims and (ord is None or (ord == 2 and x.ndim == 1)):
        return np.sqrt(x.ravel() @ x.ravel())
    if (axis is None and x.ndim != 1) or ord not in (None, 1, 2, np.inf):
        unsupported("norm is supported for vectors, with ord 1, 2 or inf")
    if ord is None or ord == 2:
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    return abs(x).sum(axis, keepdims=keepdims) if ord == 1 else abs(x).max(axis, keepdims=keepdims)
