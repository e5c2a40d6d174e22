"""How values lie in memory. Compiled code and Python both follow this.

Memory is made of 64-bit words. A *slot* is two: a tag, which is odd for a pointer, and the value. An object starts with
a header, `words << 3 | form`, where `words` counts what follows it.

    tuple, object   slots, one for each item or attribute
    list, deque     slots: LENGTH, ENTRIES (more slots), START (the first one in use), EXTRA (maxlen)
    dict            slots: LENGTH, ENTRIES (hash, key and value for each), INDEX (raw: a hash table), EXTRA (factory)
    set             slots: LENGTH, ENTRIES (hash and key for each place, as in CPython), FILL, EXTRA (where pop looks)
    string          raw: its hash, or -1 until that is needed, and a word for each character
    array           BASE (what owns the memory), DATA, ACCESS, and then its shape and its strides
"""

import struct
from typing import Any

import numpy as np

SLOTS, RAW, ARRAY, SHARED, MOVED = 0, 1, 2, 4, 7
"""The forms of objects. SHARED has slots, and more than one subject can reach it."""
NO_TAG, POINTER_TAG = 0, 1
"""For an attribute that is missing or a word that needs no tag, and for the parts of an object."""

LENGTH, ENTRIES, START, EXTRA = 16, 32, 48, 64
"""Where the values of a container's four slots are, in bytes."""
INDEX = FILL = START
HASH, CHARACTERS = 8, 16
BASE, DATA, ACCESS, SHAPE = 8, 16, 24, 32
WRITABLE, READ_ONLY, PERHAPS_A_VIEW = 0, 1, 2
"""The last is for a copy where NumPy might have made a view, so that writing to it is left to Python."""
SCATTER = 0x9E3779B97F4A7C15 - 2**64
"""A key is first looked for at the upper half of its hash times this."""
UNINDEXED = 8
"""A dict of up to this many keys has no hash table."""

# The registers: the words of the context that every compiled function gets.
(
    FREE,  # the next address to allocate
    LOG,  # the last entry of the undo log, which grows down towards FREE
    YOUNG,  # FREE when the call began. Writes to younger objects need no undoing.
    SPACE,  # where the space in use begins
    SPARE,  # where the other begins, into which the collector copies
    SIZE,  # of each, in bytes
    ROOTS,  # the addresses of the objects from Python that may be written, ending with 0
    CONSTANTS,  # slots
    SUBJECTS,  # slots
    FUNCTION,  # what to call on each subject
    CURSOR,  # the next subject
    STOP,  # the subject to stop before
    COUNTDOWN,  # the calls until one is to be repeated in Python
    HELD,  # whether Python has some of the state, so that nothing may run
    STATUS,  # why the last run stopped
    FUEL,  # rounds of `while` left to this call
    DEPTH,  # of recursion
    SKEW,  # how much further the clock is put forward each time that it is read, in seconds
    READINGS,  # how often the clock was read
    WATCHED,  # rows of a dict and a key, or of a function and 0, and then the object that must come; 0 ends them
    ATTENDED,  # whether Python must start and end each run
    CALLS,  # how many have been made since Python last looked
) = range(REGISTERS := 22)

DONE, NO_MEMORY, CHECK_DUE, IS_HELD, FIRST_SITE = range(5)
"""Statuses. From FIRST_SITE on, they number the places at which compiled code can leave a call to Python."""
SITE_BITS = 24


def word_of(number: Any) -> int:
    """Integers are extended to 64 bits, and floats are held as doubles."""
    if isinstance(number, float | np.floating):
        return struct.unpack("q", struct.pack("d", number))[0]
    whole = int(number)
    return whole - 2**64 if whole >= 2**63 else whole


def number_of(cls: Any, word: int) -> Any:
    if issubclass(cls, float | np.floating):
        return cls(struct.unpack("d", struct.pack("q", word))[0])
    return cls(word % 2**64 if cls is np.uint64 else word)
