"""One thread's share of a machine: some subjects, the memory in which their objects live, and the registers."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.translator import layout, linking, native
from paceline.translator.layout import COUNTDOWN, CURSOR, FREE, HELD, NO_MEMORY, SIZE, SPACE, SPARE, STOP
from paceline.translator.program import NotCompiled, Program
from paceline.translator.runtime import collector

NEVER = 2**62
_FIRST_SPACE, _MAX_SPACE = 2**18, 2**33
_ENTRIES = ("run", "run_alone", "has_changed", "undo", "collect")
_WORDS = (ctypes.c_int64,) * 3


@functools.cache
def _runtime() -> Any:
    program = Program()
    with linking.deep_stack():
        entries = {name: linking.entry_for(program, getattr(collector, name)) for name in _ENTRIES}
    return native.load(linking.link(entries, gives_status=False))


def address_of(name: str) -> int:
    """Of that function of `runtime.collector`, as `int64 function(int64 context, int64 argument)`."""
    return _runtime().get_function_address(name)


class Lane:
    def __init__(self, indices: range) -> None:
        self.indices = indices
        self.registers = registers = (ctypes.c_int64 * layout.REGISTERS)()
        self.context = ctypes.addressof(registers)
        registers[HELD] = 1
        self.rewind()
        self.run, self.run_alone = self._entry("run"), self._entry("run_alone")
        self.has_changed, self.undo = self._entry("has_changed"), self._entry("undo")
        self.run_without_gil = self._entry("run", ctypes.CFUNCTYPE)
        self._tables: dict[int, np.ndarray] = {}

    def _entry(self, name: str, kind: Any = ctypes.PYFUNCTYPE) -> Callable[[], int]:
        return functools.partial(kind(*_WORDS)(address_of(name)), self.context, 0)

    def rewind(self) -> None:
        self.registers[CURSOR], self.registers[STOP] = self.indices.start, self.indices.stop

    def point(self, register: int, table: np.ndarray) -> None:
        self._tables[register], self.registers[register] = table, table.ctypes.data

    def clear(self) -> None:
        """Drops all of compiled code's own objects."""
        self._spaces = [np.empty(self.registers[SIZE] or _FIRST_SPACE, np.uint8) for _ in range(2)]
        self.registers[SPACE], self.registers[SPARE] = (space.ctypes.data for space in self._spaces)
        self.registers[FREE], self.registers[SIZE] = self.registers[SPACE], self._spaces[0].nbytes

    def grow(self) -> None:
        size = 4 * self.registers[SIZE]
        if size > _MAX_SPACE:
            raise NotCompiled(f"Compiled code needs more than {_MAX_SPACE >> 30} GiB. Does a list grow without end?")
        spaces = [np.empty(size, np.uint8) for _ in range(2)]
        ctypes.PYFUNCTYPE(*_WORDS)(address_of("collect"))(self.context, spaces[0].ctypes.data)
        self._spaces, self.registers[SPARE], self.registers[SIZE] = spaces, spaces[1].ctypes.data, size

    def run_next(self) -> int:
        """Makes only the call at the cursor, and leaves that there. Gives its status."""
        registers = self.registers
        before = registers[CURSOR], registers[STOP], registers[COUNTDOWN]
        registers[STOP], registers[COUNTDOWN] = registers[CURSOR] + 1, NEVER
        while (status := self.run()) == NO_MEMORY:
            self.grow()
        registers[CURSOR], registers[STOP], registers[COUNTDOWN] = before
        return status
