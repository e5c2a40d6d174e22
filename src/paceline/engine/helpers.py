"""Threads that sleep until a tape asks for their help, and the timing that tells whether to ask."""

import os
import queue
import threading

import numpy as np
import torch

from paceline.engine.codes import Shared

_MOST_THREADS = 8 if os.name == "posix" else 1  # elsewhere the kernels have no way to offer a core while they wait
_SPELL_SECONDS, _SPELL_RUNS = 0.008, 3  # at least, for one timing
_MOST_SPELLS_BETWEEN_TRIALS = 32
_WORTHWHILE = 0.92  # of the time alone


def thread_count() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


class _Helpers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._shared = np.zeros(Shared.SIZE // 8, np.int64)
        self._shared[Shared.FREE // 8] = 1
        self._address = self._shared.ctypes.data
        self._invitations: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._invited: list[None] = []
        """An item for each helper that is looking for work, or about to."""

    def invite(self, wanted: int) -> int:
        """Gives the address of the shared memory in which they look for work. They may come late, or never."""
        while len(self._invited) < wanted and (len(self._threads) > len(self._invited) or self._hire()):
            self._invited.append(None)
            self._invitations.put(None)
        return self._address

    def _hire(self) -> bool:
        thread = threading.Thread(target=self._serve, name="paceline-helper", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system allows no more
            return False
        self._threads.append(thread)
        return True

    def _serve(self) -> None:
        from paceline.engine.kernels.walk import run_rows

        while True:
            self._invitations.get()
            run_rows(0, 0, 0, self._address)
            self._invited.pop()


helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=helpers.forget)


class Trials:
    """Whether help pays depends on what else is running, and on how far apart the cores are. Both can change.

    So a table keeps to the way that was faster, and tries the other ever more rarely. The results are the same.
    """

    def __init__(self) -> None:
        self.wants_help = self._help_won = True
        self._winners_time = self._seconds = 0.0
        self._runs = self._spells = 0
        self._spells_between_trials = 2

    def note(self, seconds: float) -> None:
        """That a run took, in the way that `wants_help` said."""
        self._seconds += seconds
        self._runs += 1
        if self._seconds >= _SPELL_SECONDS and self._runs >= _SPELL_RUNS:
            self._end_spell(self._seconds / self._runs / (_WORTHWHILE if self.wants_help else 1))
            self._seconds = self._runs = 0

    def _end_spell(self, time: float) -> None:
        if self.wants_help == self._help_won:
            self._winners_time, self._spells = time, self._spells + 1
        elif time < self._winners_time:
            self._help_won, self._winners_time, self._spells, self._spells_between_trials = self.wants_help, time, 0, 2
        else:
            self._spells = 0
            self._spells_between_trials = min(4 * self._spells_between_trials, _MOST_SPELLS_BETWEEN_TRIALS)
        self.wants_help = self._help_won != (self._spells >= self._spells_between_trials)
