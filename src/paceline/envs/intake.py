"""Describes a space's arrays to the kernel that copies a value of that space into them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from paceline.spaces import Layout, Tree


class Known(IntEnum):
    """The places in `KNOWN` of objects that kernels compare with. Cached code can't hold their addresses."""

    NONE, TRUE, FALSE, NUMPY_FALSE, ARRAY, TUPLE, LIST = range(7)
    INT, INT64, FLOAT, FLOAT64, FLOAT32 = range(7, 12)
    OF_FLOAT64, OF_FLOAT32, OF_BOOL, OF_INT8, OF_UINT8 = range(12, 17)


_OBJECTS: list[Any] = [
    None,
    True,
    False,
    np.False_,
    np.ndarray,
    tuple,
    list,
    int,
    np.int64,
    float,
    np.float64,
    np.float32,
]
_OBJECTS += [np.dtype(name) for name in ("float64", "float32", "bool", "int8", "uint8")]
KNOWN = np.array([*map(id, _OBJECTS)], np.int64)


class Leaf(IntEnum):
    """The words of a line in an `Intake`'s table."""

    PATH, DTYPE, RANK, SHAPE, SIZE, BYTES, BOUNDS, TARGET, SECOND_TARGET = range(9)


class Intake:
    """`table` has a line for each leaf. A kernel takes only values that need no conversion, or leaves them to Python.

    Each of the one or two `targets` has a row for each env.
    """

    def __init__(self, layout: Layout, targets: Sequence[Tree], leading: tuple[int, ...] = ()) -> None:
        """A value has the `leading` dimensions before each leaf's own."""
        self._kept: list[Any] = []
        lines = []
        for (name, path), *arrays in zip(layout.paths, *map(layout.flatten, targets), strict=True):
            leaf, bounds = layout.leaves[name], layout.categories.get(name)
            dtype, shape = np.dtype(leaf.dtype.type), np.array((*leading, *leaf.shape), np.int64)
            is_plain = dtype == leaf.dtype and (bounds is None or dtype == np.int64)
            limits = None if bounds is None else np.array([np.broadcast_to(each, shape) for each in bounds], np.int64)
            self._kept.append((path, dtype, shape, limits, arrays))
            line = [id(path), id(dtype) if is_plain else -1, len(shape), shape.ctypes.data, size := shape.prod()]
            line += [size * dtype.itemsize, 0 if limits is None else limits.ctypes.data]
            lines.append([*line, arrays[0].ctypes.data, arrays[1].ctypes.data if len(arrays) > 1 else 0])
        self.table = np.array(lines, np.int64)
