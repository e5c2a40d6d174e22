"""Who holds each subject's state, Python or compiled code, and the code that fits its types.

Compiled code holds the state until Python touches a subject, which is then *lent* to Python until the next run.
"""

import random
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from paceline.translator import layout, linking, native
from paceline.translator.exporting import Exporter, read_words
from paceline.translator.importing import Copy, Importer
from paceline.translator.kinds import NUMBERS, Fixed, TooDeep
from paceline.translator.lanes import Lane
from paceline.translator.program import NotCompiled, Program
from paceline.translator.snapshots import Snapshot
from paceline.translator.survey import fingerprint
from paceline.translator.watching import Tripwires, Watch

_SPARE_WORDS = 2**20
"""What is imported again and again leaves garbage, which goes once there is this much."""


class Twins:
    def __init__(self, function: Callable[[Any], None], subjects: Sequence[Any], guarded: tuple[type, ...]) -> None:
        self.function, self._guarded = function, guarded
        self.program: Program | None = None
        self._varying: set[Hashable] = set()
        self._wires: dict[int, Tripwires] = {}
        self._lent: set[int] = set()
        self._is_following = False
        self.loans = 0
        self.subjects: list[Any] = []
        self.seat(subjects, 1)
        weakref.finalize(self, _clear, self._wires)

    def seat(self, subjects: Sequence[Any], threads: int) -> None:
        """Takes other subjects. What has been translated is kept, as far as it fits them."""
        self.lend_all()
        self.subjects, count = list(subjects), len(subjects)
        self._importer: Importer | None = None
        self._lent = set(range(count))
        self._reached: dict[int | None, list[Copy]] = {}
        self._arrays: dict[int | None, set[int]] = {}
        self._wires.clear()
        self.lanes = [Lane(range(i * count // threads, (i + 1) * count // threads)) for i in range(threads)]
        self.can_run_apart = False
        """Whether no two lanes can reach the same array."""
        self._generators: list[Copy] = []

    def lend(self, index: int) -> Any:
        """Gives the subject, up to date."""
        if index not in self._lent:
            self._wires[index].clear()
            self._lent.add(index)
            self._hold(True)
            self.loans += 1
            if not self._is_following:
                self.require_unaltered(index)
            self.export(index)
        return self.subjects[index]

    def lend_all(self) -> None:
        for index in range(len(self.subjects)):
            self.lend(index)

    def _hold(self, is_held: bool) -> None:
        for lane in self.lanes:
            lane.registers[layout.HELD] = is_held

    def tripwires(self, index: int) -> Tripwires:
        return self._wires[index]

    def read(self, index: int, name: str) -> Any:
        """An attribute of a subject, to look at, for less than lending costs."""
        if index in self._lent:
            return getattr(self.subjects[index], name)
        tag, address = self._slot(index)
        return self._exporter(detached=True).attribute(tag, address, name)

    def export(self, index: int) -> None:
        """Brings Python's objects up to date, while compiled code keeps its own."""
        with linking.deep_stack():
            (exporter := self._exporter()).thing(*self._slot(index))
            for copy in self._written(index):  # the subject may have dropped one that someone else still holds
                exporter.thing(copy.tag, copy.address)
        self.export_generators()

    def export_generators(self) -> None:
        """`random.gauss` keeps a spare number in an attribute, which is the one global that code may write."""
        for copy in self._generators:
            self._exporter().thing(copy.tag, copy.address)

    def _written(self, index: int) -> list[Copy]:
        return [copy for copy in self._reached[index] if copy.is_written]

    def snapshot(self, index: int) -> Snapshot:
        """Of a subject and of the globals that the code uses, as Python has them."""
        assert self.program is not None
        others = [*self.program.constants, *(copy.thing for copy in self._written(index))]
        return Snapshot([self.subjects[index], others], self.program.survey.tables)

    def _exporter(self, detached: bool = False) -> Exporter:
        assert self.program is not None
        assert self._importer is not None
        return Exporter(self.program, self._importer, detached)

    def _slot(self, index: int) -> list[int]:
        return read_words(self.lanes[0].registers[layout.SUBJECTS] + 16 * index, 2)

    def require_unaltered(self, index: int) -> None:
        """Python may have changed an object without touching the subject, through a reference that it kept."""
        for copy in self._reached[index] + self._reached[None]:
            is_table = copy.fingerprint is not None
            if type(copy.thing) is random.Random:
                continue
            if fingerprint(copy.thing) != copy.fingerprint if is_table else copy.is_altered():
                if not copy.is_written and self.lanes[0].has_changed():
                    return  # since the last run, so nothing has missed it
                raise NotCompiled(
                    f"The {type(copy.thing).__name__} {copy.thing!r:.100} was changed from outside, which compiled "
                    "code didn't see. Change it through set_attr or a method of the env."
                )

    def prepare(self) -> None:
        """Takes back what Python has, and translates again if types or globals have changed."""
        if self._importer is not None and (self.lanes[0].has_changed() or self._has_other_spare()):
            self._is_following = True
            try:
                self.lend_all()
            finally:
                self._is_following = False
        if not self._lent:
            return
        with linking.deep_stack():
            try:
                self._take_back()
            except BaseException as error:  # the translation is half done
                self.lend_all()
                self.program = self._importer = None
                if not isinstance(error, TooDeep | RecursionError):
                    raise
                raise NotCompiled(
                    "Its types nest without end, as when a tuple is put into another again and again. Use a list."
                ) from None

    def _has_other_spare(self) -> bool:
        is_altered = any(copy.is_altered() for copy in self._generators)
        self._generators = [] if is_altered else self._generators  # so that the old one isn't exported over it
        return is_altered

    def _take_back(self) -> None:
        if self.program is not None and not self._update_bindings(self.program):
            self.lend_all()
            self.program = self._importer = None
        if self.program is not None and self._importer is not None:
            self._survey(self.program)
            if not linking.is_stale(self._entry) and self._importer.size < 2 * self._first_size + _SPARE_WORDS:
                return self._load(self.program, self._importer)
            self.lend_all()
        return self._build()

    def _update_bindings(self, program: Program) -> bool:
        """Whether the code is still right for the globals and the classes."""
        holds = True
        for key, (read, before) in list(program.bindings.items()):
            if (now := read()) is not before:
                if key in program.varying:
                    program.follow(key)
                elif not (type(now) is type(before) and type(now) in NUMBERS and repr(now) == repr(before)):
                    holds = False
                    self._varying.update([] if callable(now) else [key])
        return holds

    def _survey(self, program: Program) -> None:
        surveyed: set[int] = set()
        while waiting := sorted(self._lent - surveyed):  # one subject may lead to another's objects, which lends it
            for index in waiting:
                program.survey.admit(program.roots, "subject", self.subjects[index], index)
            surveyed.update(waiting)
        program.survey.admit_all(program.roots, enumerate(program.constants), None)

    def _build(self) -> None:
        self._importer, self._generators = None, []
        if self.program is None:
            self.program = Program(frozenset(self._varying))
            self.program.roots.widen("function", (Fixed(self.function),))
            self._survey(self.program)
            self._entry = linking.entry_for(self.program, linking.on_subject)
        program = self.program
        program.survey.forget_objects()
        for _ in range(2):  # kinds that a survey has merged may have more attributes in the next
            self._survey(program)
        while linking.is_stale(self._entry):
            linking.update(self._entry)
            for _ in range(2):
                self._survey(program)
        self._engine = native.load(linking.link({"entry": self._entry}, gives_status=True))
        self._subject_slots = np.zeros(2 * len(self.subjects), np.int64)
        for lane in self.lanes:
            lane.registers[layout.FUNCTION] = self._engine.get_function_address("entry")
            lane.point(layout.SUBJECTS, self._subject_slots)
            lane.clear()
        self._importer = importer = Importer(program)
        self._load(program, importer)
        self._first_size = importer.size

    def _load(self, program: Program, importer: Importer) -> None:
        constants = np.array(importer.load(program.constants), np.int64)
        self._reached[None] = importer.reached
        self._arrays[None] = importer.arrays
        for index in sorted(self._lent):
            self._subject_slots[2 * index : 2 * index + 2] = importer.load([self.subjects[index]])
            self._reached[index], self._arrays[index] = importer.reached, importer.arrays
            own = [copy for copy in importer.reached if id(copy.thing) not in program.survey.shared]
            self._wires[index] = Tripwires(own, self._guarded, _alarm(self, index))
        self._generators = [x for x in self._reached[None] if type(x.thing) is random.Random and x.is_written]
        covered = self._wires[0].covered()
        unguarded = [copy for copy in self._reached[0] + self._reached[None] if id(copy.thing) not in covered]
        self._watch = Watch(program, dict.fromkeys(copy for copy in unguarded if not copy.is_written))
        for lane in self.lanes:
            copies = (copy for index in (None, *lane.indices) for copy in self._reached[index])
            lane.point(layout.ROOTS, np.array([*{at: None for copy in copies for at in copy.roots()}, 0], np.int64))
            lane.registers[layout.ATTENDED] = len(self.lanes) > 1 or bool(self._generators)
            lane.point(layout.CONSTANTS, constants)
            lane.point(layout.WATCHED, self._watch.table)
        self.can_run_apart = len(self.lanes) > 1 and self._are_apart()
        for index in self._lent:
            self._wires[index].set()
        self._lent.clear()
        self._hold(False)

    def _are_apart(self) -> bool:
        seen: set[int] = set()
        for lane in self.lanes:
            own = {address for index in lane.indices for address in self._arrays[index]}
            if not seen.isdisjoint(own):
                return False
            seen |= own
        return not self._arrays[None]


def _alarm(twins: Twins, index: int) -> Callable[[], None]:
    reference = weakref.ref(twins)
    return lambda: reference().lend(index)  # type: ignore[union-attr]


def _clear(wires: dict[int, Tripwires]) -> None:
    for each in wires.values():
        each.clear()
