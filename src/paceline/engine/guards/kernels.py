"""Compiled code for guards. It touches Python's objects, so it holds the GIL."""

import numpy as np

from paceline.engine.codes import Lookup
from paceline.engine.jit import compiled
from paceline.engine.kernels import objects
from paceline.engine.kernels.memory import pointer


def _first_broken(groups: int, group_count: int, rows: int) -> int:
    """1 + the first row that doesn't find what it expects, or 0. A row has an address or a key, and what is expected.

    A group is the rows of one dict or class. It is skipped while that keeps the version in which all were right.
    """
    for index in range(group_count):
        group = pointer(groups + 48 * index, np.int64)
        kind, owner, version_address, last_version = group[0], group[1], group[2], group[3]
        if last_version != 0 and pointer(version_address, np.int64)[0] == last_version:
            continue
        for row in range(group[4], group[5]):
            key, expected = pointer(rows, np.int64)[2 * row], pointer(rows, np.int64)[2 * row + 1]
            if kind == Lookup.WORD:
                found = pointer(key, np.int64)[0]
            else:
                found = objects.in_class(owner, key) if kind == Lookup.CLASS else objects.in_dict(owner, key)
            if found != expected:
                return 1 + row
        if version_address != 0:
            group[3] = pointer(version_address, np.int64)[0]
    return 0


def _count_run(counts: np.ndarray, versions: int, version_count: int) -> int:
    """Gives 1, and does nothing, once the runs have reached their limit. `counts` holds those two numbers."""
    if counts[0] >= counts[1]:
        return 1
    counts[0] += 1
    for index in range(version_count):
        pointer(pointer(versions, np.int64)[index], np.uint32)[0] += 1
    return 0


first_broken = compiled(_first_broken, "int64(int64, int64, int64)", nogil=False)
count_run = compiled(_count_run, "int64(int64[::1], int64, int64)", nogil=False)
