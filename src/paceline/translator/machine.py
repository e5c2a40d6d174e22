"""A Python function, compiled for some live objects, its *subjects*, and called on each in turn.

A call that compiled code can't finish is undone and made in Python, which also raises whatever it should. Now and then
a call is made both ways, and any difference is an error.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from paceline.translator import lanes, layout
from paceline.translator.lanes import Lane
from paceline.translator.layout import CALLS, COUNTDOWN, CURSOR, READINGS, SKEW, STATUS
from paceline.translator.program import NotCompiled, Site
from paceline.translator.twins import Twins

_CHECKING_SHARE = 0.01
"""Of the time that passes."""
_LEAST_FOR_A_THREAD = 2
_CALLS_A_LOAN = 100
"""Lending a subject and taking it back takes about as long as so many calls in Python."""
_LOANS_BEFORE_RESTING, _RUNS_A_REST = 30, 10_000
_ROOT_NAMES = ["", " (a global)"]


class Machine:
    """Objects of the `guarded` classes are brought up to date on any touch, even if the code never writes to them."""

    def __init__(
        self, function: Callable[[Any], None], subjects: Sequence[Any], guarded: tuple[type, ...] = ()
    ) -> None:
        if int(np.__version__.partition(".")[0]) < 2:
            raise NotCompiled('Compiled code follows the arithmetic of NumPy 2. Run: pip install "numpy>=2"')
        self._twins = Twins(function, subjects, guarded)
        self.lend, self.lend_all, self.read = self._twins.lend, self._twins.lend_all, self._twins.read
        self.on_escape: Callable[[Site, int], None] = lambda site, index: None
        """Is told before a call is made in Python, and on which subject."""
        self.describe: Callable[[int, str], str] = lambda index, path: f"subject {index}{path}"
        """Names the place that a path such as ".state[0]" leads to."""
        self.may_rest = False
        self._debt = self._runs_to_rest = 0
        self.may_depend_on_clock: Callable[[str], bool] = lambda path: True
        self.entry = np.array([lanes.address_of("run_alone"), self._twins.lanes[0].context])
        """A C function that does what `run` does, and its first argument. Unless it gives 0, call `finish`."""
        self._pool: ThreadPoolExecutor | None = None
        self._checked_at, self._checks = time.perf_counter(), 0
        self.check_after(0)

    def seat(self, subjects: Sequence[Any], threads: int = 1) -> None:
        """Goes on with other subjects. It uses up to so many threads, if the code is heavy enough to gain by them."""
        is_heavy = self._twins.program is not None and self._twins.program.is_heavy
        threads = max(1, min(threads, len(subjects) // _LEAST_FOR_A_THREAD)) if is_heavy else 1
        self._twins.seat(subjects, threads)
        self.entry[1] = self._twins.lanes[0].context
        self._pool = (self._pool or ThreadPoolExecutor(threads - 1)) if threads > 1 else None
        self.check_after(0)

    def run(self) -> None:
        if self._twins.lanes[0].run_alone():
            self.finish()

    def _start_apart(self, pool: ThreadPoolExecutor) -> None:
        first, *others = self._twins.lanes
        self._twins.prepare()
        for lane in others:
            lane.registers[STATUS] = layout.IS_HELD
        if self._twins.can_run_apart:
            running = [pool.submit(lane.run_without_gil) for lane in others]
            try:
                first.run_without_gil()
            finally:
                wait(running)

    def finish(self) -> None:
        """Completes a run that compiled code has stopped short, or hasn't started."""
        if self._should_rest():
            for index in range(len(self._twins.subjects)):
                self._twins.function(self.lend(index))
            return
        try:
            if self._pool is not None:
                self._start_apart(self._pool)
            for lane in self._twins.lanes:
                while status := lane.registers[STATUS]:
                    if status == layout.CHECK_DUE:
                        self._check_and_schedule(lane)
                    elif status == layout.NO_MEMORY:
                        lane.grow()
                    elif status != layout.IS_HELD:
                        self._call_in_python(lane, status)
                    self._twins.prepare()
                    lane.run()
                    self._twins.export_generators()
        finally:
            for lane in self._twins.lanes:
                lane.rewind()

    def _should_rest(self) -> bool:
        """Where Python touches the subjects all the time, it is faster to leave the whole runs to it for a while."""
        twins, first = self._twins, self._twins.lanes[0]
        if not self.may_rest or first.registers[CURSOR]:
            return False
        calls = sum(lane.registers[CALLS] for lane in twins.lanes)
        self._debt = max(0, self._debt + _CALLS_A_LOAN * twins.loans - calls)
        twins.loans = 0
        for lane in twins.lanes:
            lane.registers[CALLS] = 0
        if self._debt > _LOANS_BEFORE_RESTING * _CALLS_A_LOAN * len(twins.subjects):
            self._debt, self._runs_to_rest = 0, _RUNS_A_REST
        self._runs_to_rest -= 1
        return self._runs_to_rest >= 0

    def _call_in_python(self, lane: Lane, status: int) -> None:
        assert self._twins.program is not None
        index = lane.registers[CURSOR]
        self.on_escape(self._twins.program.site(status), index)
        self._twins.function(self.lend(index))
        lane.registers[CURSOR] += 1

    def check_after(self, calls: int) -> None:
        """Has the call that follows so many others made both ways."""
        self._interval = calls
        for lane in self._twins.lanes:
            lane.registers[COUNTDOWN] = calls

    def _check_and_schedule(self, lane: Lane) -> None:
        started = time.perf_counter()
        self._check(lane)
        now, interval = time.perf_counter(), self._interval + 1
        affordable = interval * (now - started) / (_CHECKING_SHARE * (started - self._checked_at))
        self._checked_at, self._checks = now, self._checks + 1
        # Not a round number, or the same subjects and moments would be picked each time.
        self._interval = int(min(affordable, 8 * interval)) + self._checks % 7 + 1
        lane.registers[COUNTDOWN] = self._interval

    def _check(self, lane: Lane) -> None:
        """Makes the call both ways, from the same state. Compiled code's result stands, so checks change nothing."""
        twins, index, readings = self._twins, lane.registers[CURSOR], lane.registers[READINGS]
        twins.tripwires(index).clear()
        try:
            twins.require_unaltered(index)
            twins.export(index)
            before = twins.snapshot(index)
            if lane.run_next():
                return  # it will be made in Python anyway
            timed = self._depending_on_clock(lane) if lane.registers[READINGS] != readings else set()
            twins.export(index)
            compiled = twins.snapshot(index)
            before.restore()
            try:
                twins.function(twins.subjects[index])
                python = twins.snapshot(index)
            except Exception as error:
                place = self.describe(index, "")
                raise NotCompiled(f"{place} raises {error!r} in Python, but not compiled.") from error
            finally:
                compiled.restore()
        finally:
            twins.tripwires(index).set()
        lane.registers[CURSOR] += 1
        for path, mine, its in compiled.differences(python, _ROOT_NAMES):
            if path not in timed or not self.may_depend_on_clock(path):
                cause = "It depends on the clock" if path in timed else "Either Paceline has a fault, or hidden state"
                raise NotCompiled(
                    f"{self.describe(index, path)} is {mine!r:.200} compiled, but {its!r:.200} in Python. {cause}."
                )

    def _depending_on_clock(self, lane: Lane) -> set[str]:
        """Found by making the last call again with a clock that jumps, and then once more as it was."""
        snapshots, index = [], lane.registers[CURSOR]
        for skew in (1000, 0):
            lane.undo()
            lane.registers[SKEW], lane.registers[READINGS] = skew, 0
            lane.run_next()
            self._twins.export(index)
            snapshots.append(self._twins.snapshot(index))
        return {path for path, _, _ in snapshots[0].differences(snapshots[1], _ROOT_NAMES)}
