"""NumPy: views of arrays in other shapes, and joining and repeating them."""

import math
import operator
from typing import Any

import numpy as np

from paceline.translator.program import implements
from paceline.translator.rules.arrays import as_shape, converted, is_contiguous, on_arrays, reshaped, strided
from paceline.translator.rules.primitives import for_each_kind, is_known, leave_to_python, tabulate, unsupported


def checked_axis(axis: Any, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        leave_to_python()
    return operator.index(axis) % ndim


@on_arrays(np.ravel, np.ndarray.ravel)
def ravel(a: Any) -> Any:
    return reshaped(a if is_contiguous(a) else converted(a, a.dtype), (a.size,))


implements(np.ndarray.flatten, np.generic.flatten)(lambda a: np.array(a).ravel())
implements(np.ndarray.flat)(lambda a: a.reshape(-1))


@on_arrays(np.reshape, np.ndarray.reshape, np.generic.reshape)
def reshape(a: Any, *sizes: Any) -> Any:
    given = as_shape(sizes[0] if len(sizes) == 1 else sizes)
    rest = math.prod(tabulate(len(given), lambda k: 1 if given[k] == -1 else given[k]))
    shape = tabulate(len(given), lambda k: a.size // max(rest, 1) if given[k] == -1 else given[k])
    if math.prod(shape) != a.size or given.count(-1) > 1 or rest < 0:
        raise ValueError
    return reshaped(a, shape) if is_contiguous(a) else reshaped(converted(a, a.dtype), shape, True)


def _permuted(a: Any, source_of: Any) -> Any:
    order = tabulate(a.ndim, source_of)
    return strided(a, 0, tabulate(a.ndim, lambda k: a.shape[order[k]]), tabulate(a.ndim, lambda k: a.strides[order[k]]))


@on_arrays(np.transpose, np.ndarray.transpose, np.ndarray.T)
def transpose(a: Any, *order: Any, axes: Any = None) -> Any:
    axes = axes if len(order) == 0 else order[0] if len(order) == 1 else order
    if axes is None:
        return _permuted(a, lambda k: a.ndim - 1 - k)
    if len(axes) != a.ndim or sum(1 << checked_axis(axis, a.ndim) for axis in axes) != 2**a.ndim - 1:
        raise ValueError
    return _permuted(a, lambda k: axes[k])


@on_arrays(np.swapaxes, np.ndarray.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    i, j = checked_axis(axis1, a.ndim), checked_axis(axis2, a.ndim)
    return _permuted(a, lambda k: j if k == i else i if k == j else k)


@on_arrays(np.moveaxis)
def moveaxis(a: Any, source: int, destination: int) -> Any:
    i, j = checked_axis(source, a.ndim), checked_axis(destination, a.ndim)
    if i == j:
        return a[...]
    return _permuted(a, lambda k: i if k == j else k - (k > j) + (k - (k > j) >= i))


def with_size(shape: Any, axis: int, size: int) -> Any:
    return tabulate(len(shape), lambda k: size if k == axis else shape[k])


def without_axis(shape: Any, axis: int) -> Any:
    return tabulate(len(shape) - 1, lambda k: shape[k + (k >= axis)])


def along(a: Any, axis: int, start: int, length: int) -> Any:
    """A slice on that axis, which must lie within it."""
    return strided(a, start * a.strides[axis], with_size(a.shape, axis, length), a.strides)


@on_arrays(np.expand_dims)
def expand_dims(a: Any, axis: int) -> Any:
    return moveaxis(a[None], 0, axis)


@on_arrays(np.squeeze, np.ndarray.squeeze, np.generic.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    if axis is not None:
        if a.shape[axis] != 1:
            raise ValueError
        return moveaxis(a, axis, 0)[0, ...]
    for k in tabulate(a.ndim, lambda k: k):
        if is_known(a.shape[k]) and a.shape[k] == 1:
            return squeeze(squeeze(a, k))
    if 1 in a.shape:
        unsupported("which axes squeeze removes must be the same every time. Give the axis")
    return a


on_arrays(np.atleast_1d)(lambda a: a if a.ndim else a[None])
on_arrays(np.atleast_2d)(lambda a: a if a.ndim > 1 else np.atleast_1d(a)[None])


@on_arrays(np.flip)
def flip(a: Any, axis: Any = None) -> Any:
    for each in tabulate(a.ndim, lambda k: k) if axis is None else axis if isinstance(axis, tuple) else (axis,):
        i = checked_axis(each, a.ndim)
        a = strided(a, (a.shape[i] - 1) * a.strides[i], a.shape, with_size(a.strides, i, -a.strides[i]))
    return a


on_arrays(np.flipud)(lambda a: a[::-1])
on_arrays(np.fliplr)(lambda a: a[:, ::-1])


@on_arrays(np.rot90)
def rot90(a: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    i, j = axes
    if k % 2 == 0:
        return a[...] if k % 4 == 0 else flip(flip(a, i), j)
    return swapaxes(flip(a, j), i, j) if k % 4 == 1 else flip(swapaxes(a, i, j), j)


@on_arrays(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    if isinstance(axis, tuple | list):
        for k in range(len(axis)):
            a = np.roll(a, shift if np.isscalar(shift) else shift[k], axis[k])
        return a
    i, result = checked_axis(axis, a.ndim), np.zeros_like(a)
    size = a.shape[i]
    moved = operator.index(shift) % max(size, 1)
    along(result, i, moved, size - moved)[...] = along(a, i, 0, size - moved)
    along(result, i, 0, moved)[...] = along(a, i, size - moved, moved)
    return result


def _each(function: Any, arrays: Any) -> Any:
    if isinstance(arrays, tuple) and is_known(len(arrays)):
        return tabulate(len(arrays), lambda k: function(arrays[k]))
    return [function(each) for each in arrays]


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    parts = _each(np.ravel if axis is None else np.asarray, arrays)
    if len(parts) == 0:
        raise ValueError
    common = parts[0].dtype
    for part in parts:
        common = for_each_kind(np.promote_types, common, part.dtype)
    result = for_each_kind(_joined, parts, parts[0], 0 if axis is None else axis, common if dtype is None else dtype)
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError
    np.copyto(out, result)
    return out


def _joined(parts: Any, first: Any, axis: int, dtype: Any) -> Any:
    i, start = checked_axis(axis, first.ndim), 0
    result = np.zeros(with_size(first.shape, i, sum(part.shape[i] for part in parts)), dtype)
    for part in parts:
        start = for_each_kind(_place, result, part, i, start)
    return result


def _place(result: Any, part: Any, axis: int, start: int) -> int:
    if part.ndim != result.ndim or without_axis(part.shape, axis) != without_axis(result.shape, axis):
        raise ValueError
    if axis == 0:
        result[start : start + len(part)] = part
    else:
        along(result, axis, start, part.shape[axis])[...] = part
    return start + part.shape[axis]


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    return concatenate(_each(lambda part: np.expand_dims(part, axis), arrays), axis, out, dtype=dtype)


@implements(np.hstack)
def hstack(arrays: Any, *, dtype: Any = None) -> Any:
    parts = _each(np.atleast_1d, arrays)
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


def _as_column(a: Any) -> Any:
    return a if np.ndim(a) > 1 else np.atleast_1d(a)[:, None]


implements(np.vstack)(lambda arrays, dtype=None: concatenate(_each(np.atleast_2d, arrays), dtype=dtype))
implements(np.column_stack)(lambda arrays: concatenate(_each(_as_column, arrays), 1))
implements(np.dstack)(
    lambda arrays: concatenate(_each(lambda a: a if np.ndim(a) > 2 else np.atleast_2d(a)[..., None], arrays), 2)
)
implements(np.append)(lambda arr, values, axis=None: concatenate((arr, values), axis))


@on_arrays(np.take, np.ndarray.take)
def take(a: Any, indices: Any, axis: Any = None) -> Any:
    if axis is None:
        return a.ravel()[indices]
    picked = moveaxis(a, axis, 0)[np.asarray(indices)]
    if np.ndim(indices) > 1 and axis != 0:
        unsupported("take with nested indices is supported on the first axis only")
    return picked.copy() if np.ndim(indices) != 1 else moveaxis(picked, 0, axis).copy()


@on_arrays(np.delete)
def delete(a: Any, obj: Any, axis: Any = None) -> Any:
    keeps = np.ones(a.size if axis is None else a.shape[axis], bool)
    keeps[list(obj) if isinstance(obj, tuple) else obj] = False
    return take(a, np.flatnonzero(keeps), axis)


@on_arrays(np.insert)
def insert(a: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    rows, at = moveaxis(a.ravel() if axis is None else a, axis or 0, 0), operator.index(obj)
    if not -len(rows) <= at <= len(rows):
        raise IndexError
    if rows.ndim > 1 and np.ndim(values) >= rows.ndim:
        unsupported("insert is supported for one row at a time")
    added = np.asarray(values, a.dtype).ravel() if rows.ndim == 1 else np.full((1, *rows.shape[1:]), values, a.dtype)
    return moveaxis(concatenate((rows[:at], added, rows[at:])), 0, axis or 0).copy()


@on_arrays(np.repeat, np.ndarray.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    counts = np.broadcast_to(repeats, (a.size if axis is None else a.shape[axis],))
    if (counts < 0).any():
        raise ValueError
    picks, at = np.zeros(counts.sum(), np.int64), 0
    for i, count in enumerate(counts):
        picks[at : at + count], at = i, at + int(count)
    return take(a, picks, axis)


@on_arrays(np.tile)
def tile(a: Any, reps: Any) -> Any:
    counts = as_shape(reps)
    ndim = max(a.ndim, len(counts))
    shape, counts = (1,) * (ndim - a.ndim) + a.shape, (1,) * (ndim - len(counts)) + counts
    result = np.zeros(tabulate(2 * ndim, lambda k: (shape if k % 2 else counts)[k // 2]), a.dtype)
    result[...] = a.reshape(tabulate(2 * ndim, lambda k: shape[k // 2] if k % 2 else 1))
    return result.reshape(tabulate(ndim, lambda k: shape[k] * counts[k]))


@on_arrays(np.pad)
def pad(a: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    widths, fills = np.broadcast_to(pad_width, (a.ndim, 2)), np.broadcast_to(constant_values, (a.ndim, 2))
    if mode not in ("constant", "edge", "wrap") or widths.min() < 0:
        unsupported("pad is supported in the modes constant, edge and wrap")
    for axis in range(a.ndim):
        before, after, size = int(widths[axis, 0]), int(widths[axis, 1]), a.shape[axis]
        places = np.arange(-before, size + after)
        if mode != "constant":
            a = take(a, places % size if mode == "wrap" else places.clip(0, size - 1), axis)
            continue
        padded = np.full(with_size(a.shape, axis, len(places)), fills[axis, 1], a.dtype)
        along(padded, axis, 0, before)[...] = fills[axis, 0]
        along(padded, axis, before, size)[...] = a
        a = padded
    return a


@on_arrays(np.split)
def split(a: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    i = checked_axis(axis, a.ndim)
    if np.isscalar(indices_or_sections):
        if a.shape[i] % indices_or_sections:
            raise ValueError
        cuts = [k * (a.shape[i] // int(indices_or_sections)) for k in range(indices_or_sections + 1)]
    else:
        cuts = [0, *(int(cut) for cut in indices_or_sections), a.shape[i]]
    return [moveaxis(moveaxis(a, i, 0)[cuts[k] : cuts[k + 1]], 0, i) for k in range(len(cuts) - 1)]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    sizes, flat = as_shape(shape), np.asarray(indices, np.int64)
    if np.any((flat < 0) | (flat >= math.prod(sizes))):
        raise ValueError
    return tabulate(len(sizes), lambda k: flat // math.prod(sizes[k + 1 :]) % sizes[k])


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    if len(multi_index) != len(dims):
        raise ValueError
    flat = np.zeros_like(multi_index[0], np.int64)[()]
    for k in range(len(dims)):
        index = np.asarray(multi_index[k])[()]
        if np.any((index < 0) | (index >= dims[k])):
            raise ValueError
        flat = flat * dims[k] + index
    return flat
