"""Compiled code for stamps. It touches Python's objects, so it holds the GIL."""

import numpy as np
from numba import types

from paceline.engine.codes import Lookup
from paceline.engine.jit import compiled
from paceline.engine.kernels.memory import pointer

_in_dict = types.ExternalFunction("PyDict_GetItem", types.int64(types.int64, types.int64))
_in_class = types.ExternalFunction("_PyType_Lookup", types.int64(types.int64, types.int64))


def _first_broken(groups: int, group_count: int, rows: int) -> int:
    """The first row that doesn't find what it expects, or -1. A row has an address or a key, and what is expected.

    A group is the rows of one dict or class. It is skipped while that keeps the version in which all were right.
    """
    for index in range(group_count):
        group = pointer(groups + 48 * index, np.int64)
        kind, owner, version_address, last_version, start, end = (
            group[0],
            group[1],
            group[2],
            group[3],
            group[4],
            group[5],
        )
        if last_version != 0 and pointer(version_address, np.int64)[0] == last_version:
            continue
        for row in range(start, end):
            key, expected = pointer(rows, np.int64)[2 * row], pointer(rows, np.int64)[2 * row + 1]
            if kind == Lookup.WORD:
                found = pointer(key, np.int64)[0]
            else:
                found = _in_class(owner, key) if kind == Lookup.CLASS else _in_dict(owner, key)
            if found != expected:
                return row
        if version_address != 0:
            group[3] = pointer(version_address, np.int64)[0]
    return -1


def _increment(addresses: int, count: int) -> None:
    for index in range(count):
        pointer(pointer(addresses, np.int64)[index], np.uint32)[0] += 1


increment = compiled(_increment, "void(int64, int64)", nogil=False)
first_broken = compiled(_first_broken, "int64(int64, int64, int64)", nogil=False)
