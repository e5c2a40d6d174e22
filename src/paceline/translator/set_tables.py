"""Reads and writes the table of a CPython set, since the order of its items depends on more than what they are."""

import ctypes
from typing import Any, NamedTuple

from paceline.translator.kinds import MISSING

DELETED = -1


class Table(NamedTuple):
    places: list[tuple[int, Any]]
    """A hash and a key for each. The key is MISSING where there is none, and the hash then 0 or DELETED."""
    finger: int
    """Where `pop` looks first."""


class _Entry(ctypes.Structure):
    _fields_ = (("key", ctypes.c_void_p), ("hash", ctypes.c_ssize_t))


class _Set(ctypes.Structure):
    """As in setobject.h."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("fill", ctypes.c_ssize_t),
        ("used", ctypes.c_ssize_t),
        ("mask", ctypes.c_ssize_t),
        ("table", ctypes.c_void_p),
        ("hash", ctypes.c_ssize_t),
        ("finger", ctypes.c_ssize_t),
        ("small", _Entry * 8),
    )


_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_Calloc", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", ctypes.pythonapi))


def _deleted_key() -> int | None:
    """What marks a deleted key. None if this Python's sets aren't laid out as expected."""
    probe = {1, 2}
    probe.discard(2)
    fields = _Set.from_address(id(probe))
    is_known = (fields.fill, fields.used, fields.mask, fields.table) == (2, 1, 7, ctypes.addressof(fields.small))
    return fields.small[2].key if is_known and (fields.small[1].key, fields.small[2].hash) == (id(1), DELETED) else None


_DELETED_KEY = _deleted_key()
IS_KNOWN = _DELETED_KEY is not None


def read(items: Any) -> Table:
    fields, keys = _Set.from_address(id(items)), {id(key): key for key in items}
    entries = (_Entry * (fields.mask + 1)).from_address(fields.table)
    return Table([(entry.hash, keys.get(entry.key, MISSING)) for entry in entries], fields.finger)


def arrange(items: Any, table: Table) -> None:
    """Puts the keys of a set, which must be just those of the table, in the table's places."""
    fields, size = _Set.from_address(id(items)), len(table.places)
    if sorted(map(id, items)) != sorted(id(key) for _, key in table.places if key is not MISSING):
        return  # some have become equal, which the next comparison with Python reports
    small, old = ctypes.addressof(fields.small), fields.table
    new = small if size == len(fields.small) else _allocate(size, ctypes.sizeof(_Entry))
    for entry, (code, key) in zip((_Entry * size).from_address(new), table.places, strict=True):
        entry.key, entry.hash = id(key) if key is not MISSING else _DELETED_KEY if code == DELETED else None, code
    fields.fill = sum(key is not MISSING or code == DELETED for code, key in table.places)
    fields.table, fields.mask, fields.finger = new, size - 1, table.finger
    if old != small:
        _free(old)


def write(items: Any, table: Table) -> Any:
    """Gives the set, which is a new one if it is frozen."""
    keys = [key for _, key in table.places if key is not MISSING]
    if isinstance(items, frozenset):
        items = frozenset(keys)
    else:
        items.clear()
        items.update(keys)
    if keys or not isinstance(items, frozenset):
        arrange(items, table)
    return items
