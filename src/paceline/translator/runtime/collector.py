"""Runs calls so that each can be undone, and collects the garbage between them."""

import ctypes

from paceline.translator.layout import (
    ARRAY,
    ATTENDED,
    BASE,
    CALLS,
    CHECK_DUE,
    COUNTDOWN,
    CURSOR,
    DATA,
    DEPTH,
    DONE,
    FREE,
    FUEL,
    FUNCTION,
    HELD,
    IS_HELD,
    LOG,
    MOVED,
    NO_MEMORY,
    ROOTS,
    SIZE,
    SLOTS,
    SPACE,
    SPARE,
    STATUS,
    STOP,
    WATCHED,
    YOUNG,
)
from paceline.translator.program import link_c
from paceline.translator.rules.primitives import call_c, call_entry, get_register, move, peek, poke, set_register

MAX_ROUNDS = 2**28
link_c(ctypes.pythonapi, "python.", "PyDict_GetItem", "PyObject_CallNoArgs", "Py_DecRef", "PyErr_Clear")


def run(_: int) -> int:
    """Calls the function on each subject from CURSOR to STOP. Where it stops short, CURSOR is the one that is next."""
    status = IS_HELD if get_register(HELD) else DONE
    while status == DONE and get_register(CURSOR) < get_register(STOP):
        status = _attempt() if get_register(COUNTDOWN) > 0 else CHECK_DUE
        if status == NO_MEMORY:
            collect(0)
            is_roomy = 3 * (get_register(FREE) - get_register(SPACE)) < get_register(SIZE)
            status = _attempt() if is_roomy else NO_MEMORY
        if status == DONE:
            set_register(CURSOR, get_register(CURSOR) + 1)
            set_register(COUNTDOWN, get_register(COUNTDOWN) - 1)
            set_register(CALLS, get_register(CALLS) + 1)
    if status == DONE:
        set_register(CURSOR, 0)  # so that a machine of one lane needs no Python between its runs
    set_register(STATUS, status)
    return status


def has_changed(_: int) -> int:
    """Whether Python has changed what the code was translated for. It needs the GIL."""
    row = get_register(WATCHED)
    while peek(row):
        if peek(row + 8):
            found = call_c("python.PyDict_GetItem", int, peek(row), peek(row + 8))
        else:
            found = call_c("python.PyObject_CallNoArgs", int, peek(row))
            call_c("python.Py_DecRef", None, found)
        if found != peek(row + 16):
            call_c("python.PyErr_Clear", None)
            return 1
        row += 24
    return 0


def run_alone(_: int) -> int:
    """As `run`, unless Python must prepare or follow that."""
    if get_register(HELD) or get_register(ATTENDED) or has_changed(0):
        set_register(STATUS, IS_HELD)
        return IS_HELD
    return run(0)


def _attempt() -> int:
    set_register(YOUNG, get_register(FREE))
    set_register(LOG, get_register(SPACE) + get_register(SIZE))
    set_register(FUEL, MAX_ROUNDS)
    set_register(DEPTH, 0)
    status = call_entry(get_register(FUNCTION), get_register(CURSOR))
    if status != DONE:
        undo(0)
    return status


def undo(_: int) -> int:
    """Of the last call."""
    entry, end = get_register(LOG), get_register(SPACE) + get_register(SIZE)
    while entry < end:
        move(peek(entry), entry + 16, peek(entry + 8))
        entry += (peek(entry + 8) + 23) & -8
    set_register(LOG, end)
    set_register(FREE, get_register(YOUNG))
    return 0


def collect(larger_space: int) -> int:
    """Cheney's algorithm: copies what the roots reach into the spare space, or into a larger one."""
    scanned = target = larger_space or get_register(SPARE)
    set_register(FREE, target)
    root = get_register(ROOTS)
    while peek(root):
        _scan(peek(root))
        root += 8
    while scanned < get_register(FREE):
        _scan(scanned)
        scanned += 8 + (peek(scanned) & -8)
    set_register(SPARE, get_register(SPACE))
    set_register(SPACE, target)
    return 0


def _scan(at: int) -> None:
    if peek(at) & 3 == SLOTS:
        for slot in range(at + 8, at + 8 + (peek(at) & -8), 16):
            if peek(slot) & 1:
                poke(slot + 8, _moved(peek(slot + 8)))
    elif peek(at) & 3 == ARRAY:
        base = _moved(peek(at + BASE))
        poke(at + DATA, peek(at + DATA) + base - peek(at + BASE))
        poke(at + BASE, base)


def _moved(at: int) -> int:
    if not 0 <= at - get_register(SPACE) < get_register(SIZE):
        return at
    if peek(at) & 7 != MOVED:
        target, size = get_register(FREE), 8 + (peek(at) & -8)
        move(target, at, size)
        set_register(FREE, target + size)
        poke(at, target | MOVED)
    return peek(at) & -8
