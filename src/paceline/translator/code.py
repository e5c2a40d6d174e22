"""One function as it is being translated: its variables, its branches and loops, and its ways out to Python."""

import ast
import contextlib
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from paceline.translator.builder import Block, Word
from paceline.translator.kinds import ABSENT, NUMBERS, TEXTS, Type, is_storable, join, join_all, without_values
from paceline.translator.layout import NO_MEMORY
from paceline.translator.memory import Memory
from paceline.translator.program import SYNTAX, Cause, NotCompiled, Site
from paceline.translator.source import Source
from paceline.translator.values import NONE, UNBOUND, UNUSABLE, Value

Key = tuple[int, str]
"""A variable: its frame's number and its name."""
_RESULT = -1, "result"
MAX_BLOCKS = 60_000


class Dead(Exception):
    """Control never gets past this point."""


@dataclass
class Path:
    """Where one path through the code has got to. It goes on when it is merged with others."""

    block: Block
    variables: dict[Key, Value]


@dataclass(eq=False)
class Frame:
    """A call of a function or a comprehension. Many are inlined into one compiled function."""

    number: int
    source: Source
    function: Any
    """The Python function whose globals it reads."""
    names: frozenset[str]
    caller: "Frame | None" = None
    parent: "Frame | None" = None
    """The frame in which it was defined."""
    closure: Value | None = None
    receiver: Value | None = None
    node: Any = None
    passed_on: frozenset[str] = frozenset()
    """The variables of the function around it, which a recursive one needs for its next call."""
    loops: list[tuple[list[Path], list[Path]]] = field(default_factory=list)
    """The paths that break, and those that continue."""
    returns: list[Path] = field(default_factory=list)
    handlers: list[tuple[Any, list[Path] | None]] = field(default_factory=list)
    """The exceptions that are caught here, innermost last, with the paths that raise them. None leaves it to Python."""
    on_yield: Callable[[Value], None] | None = None

    def callers(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.caller


class Code(Memory):
    frame: Frame

    def __init__(self, program: Any, function: Any) -> None:
        super().__init__(program, function)
        self.variables: dict[Key, Value] = {}
        self.assigned: list[Iterable[Key]] = []
        """The variables that each open `for` assigns, for the loops of the generators that it consumes."""
        self.depth = 0
        self.failures: list[tuple[Word, str]] = []
        self.failure = self.new_block()
        self._visits: Counter[Hashable] = Counter()

    def evaluate(self, node: ast.AST) -> Any:
        frame = self.frame
        outer, frame.node = frame.node, node
        try:
            if type(node) not in SYNTAX:
                self.refuse(f"this kind of statement or expression ({type(node).__name__}) isn't translated")
            return SYNTAX[type(node)](self, node)
        except (AttributeError, LookupError, TypeError, ValueError, AssertionError) as error:
            if isinstance(error, NotCompiled):
                raise
            site = self.site(Cause.UNKNOWN, "the translator has a fault here. Write it in another way, and report it")
            raise NotCompiled(f"{site}.") from error
        finally:
            frame.node = outer

    def execute(self, body: list[ast.stmt]) -> None:
        for node in body:
            self.evaluate(node)
            self.keep_only(self.frame.source.needed_after.get(node))
        if len(self.blocks) > MAX_BLOCKS:
            self.refuse("the function is too large to compile. Split it, or simplify its types")

    def keep_only(self, names: frozenset[str] | None, paths: Iterable[Path] | None = None) -> None:
        """Forgets the frame's other variables, so that they needn't be merged."""
        if names is not None:
            for variables in [self.variables] if paths is None else [path.variables for path in paths]:
                for name in self.frame.names - names - self.frame.passed_on:
                    variables.pop((self.frame.number, name), None)

    def place(self, label: Hashable) -> int:
        """A number for this point of the translation, which stays the same when the function is translated again."""
        key = self.frame.number, self.frame.node, label
        self._visits[key] += 1
        places = self.function.places
        return places.setdefault((key, self._visits[key]), len(places) + 1)

    @contextlib.contextmanager
    def within(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        try:
            yield
        finally:
            self.frame = outer

    # Ways out

    def site(self, cause: Cause, reason: str) -> Site:
        for frame in self.frame.callers():
            if is_users(frame.source) and frame.node is not None:
                return Site(cause, reason, frame.source.file, frame.node.lineno)
        return Site(cause, reason)

    def fail_unless(self, flag: Word, status: Word) -> None:
        if flag == 1:
            return
        self.failures.append((status, self.block.label))
        if flag == 0:
            self.block.end = f"br label %{self.failure.label}"
            raise Dead
        following = self.new_block()
        self.block.end = f"br i1 {flag}, label %{following.label}, label %{self.failure.label}, !prof !0"
        self.block = following

    def need_memory(self, flag: Word) -> None:
        self.fail_unless(flag, NO_MEMORY)

    def assume(self, flag: Word, otherwise: str, cause: Cause = Cause.UNKNOWN) -> None:
        if flag != 1:
            self.fail_unless(flag, self.program.status(self.site(cause, otherwise)))

    def refuse(self, reason: str, cause: Cause = Cause.UNKNOWN) -> NoReturn:
        self.assume(0, reason, cause)
        raise Dead

    def require(self, flag: Word, error: type[BaseException]) -> None:
        """Raises `error` unless the flag is set. Only Python can raise, unless a handler is in sight."""
        handlers = (handler for frame in self.frame.callers() for handler in reversed(frame.handlers))
        catcher = next((paths for caught, paths in handlers if issubclass(error, caught)), None)
        if catcher is None:
            self.assume(flag, f"it raises {error.__name__}, and only Python can catch that far away", Cause.ERROR)
            return
        passing, failing = self.fork(flag)
        catcher.extend(failing)
        self.merge(passing)

    def throw(self, error: type[BaseException]) -> NoReturn:
        self.require(0, error)
        raise Dead

    # Branches

    def leave(self, result: Value | None = None) -> Path:
        return Path(self.block, self.variables | ({} if result is None else {_RESULT: result}))

    def fork(self, flag: Word) -> tuple[list[Path], list[Path]]:
        if type(flag) is int:
            return ([self.leave()], []) if flag else ([], [self.leave()])
        yes, no = self.new_block(), self.new_block()
        self.block.end = f"br i1 {flag}, label %{yes.label}, label %{no.label}"
        return [Path(yes, dict(self.variables))], [Path(no, dict(self.variables))]

    def follow(self, paths: list[Path], action: Callable[[], Value | None]) -> list[Path]:
        """Merges the paths, does something there, and gives the path that goes on, if one does."""
        try:
            self.merge(paths)
            return [self.leave(action())]
        except Dead:
            return []

    def merge(self, paths: list[Path], frames: set[int] | None = None) -> Value:
        """Goes on from all the paths, with the variables of the given frames. Gives the result that they bring."""
        if not paths:
            raise Dead
        if len(paths) == 1:
            self.block, self.variables = paths[0].block, paths[0].variables
            return self.variables.pop(_RESULT, NONE)
        target = self.new_block()
        merged: dict[Key, Any] = {}
        incoming: list[tuple[str, list[Word]]] = []
        for key in {key: None for path in paths for key in path.variables}:
            values = [path.variables.get(key, UNBOUND) for path in paths]
            if values.count(values[0]) == len(values):
                merged[key] = values[0]
            elif frames is None or key[0] in frames or key == _RESULT:
                merged[key] = values
        for key, each in merged.items():
            if isinstance(each, list):
                type_ = join_all(value.type for value in each)
                merged[key] = self._merged(paths, each, type_, incoming) if is_storable(type_) else UNUSABLE
        for name, words in incoming:
            sources = ", ".join(f"[{word}, %{path.block.label}]" for word, path in zip(words, paths, strict=True))
            target.phis.append(f"{name} = phi i64 {sources}")
        for path in paths:
            path.block.end = f"br label %{target.label}"
        self.block, self.variables = target, merged
        for key, each in merged.items():
            if callable(each):
                merged[key] = each()
        return merged.pop(_RESULT, NONE)

    def _merged(self, paths: list[Path], values: list[Value], type_: Type, incoming: list[Any]) -> Callable[[], Value]:
        columns = []
        for path, value in zip(paths, values, strict=True):
            self.block = path.block
            columns.append(self.flatten(value, type_))
            path.block = self.block
        names = [self.name() for _ in columns[0]]
        incoming.extend(zip(names, zip(*columns, strict=True), strict=True))
        return lambda: self.unflatten(type_, iter(names))

    def choose(self, flag: Word, yes: Callable[[], Value | None], no: Callable[[], Value | None]) -> Value:
        passing, failing = self.fork(flag)
        return self.merge(self.follow(passing, yes) + self.follow(failing, no))

    def switch(self, word: Word, cases: dict[int, Callable[[], Value | None]]) -> Value:
        """The last case also serves for any other word."""
        blocks, variables = [self.new_block() for _ in cases], self.variables
        labels = " ".join(f"i64 {case}, label %{block.label}" for case, block in zip(cases, blocks[:-1], strict=False))
        self.block.end = f"switch i64 {word}, label %{blocks[-1].label} [{labels}]"
        starts = [[Path(block, dict(variables))] for block in blocks]
        return self.merge(
            [p for start, case in zip(starts, cases.values(), strict=True) for p in self.follow(start, case)]
        )

    def split(self, values: list[Value], action: Callable[..., Value | None]) -> Value:
        """Does something for each combination of the kinds that the values may have."""
        for i, value in enumerate(values):
            if len(value.type) > 1:

                def case(kind: Any, i: int = i, value: Value = value) -> Callable[[], Value]:
                    return lambda: self.split([*values[:i], self.narrow(value, (kind,)), *values[i + 1 :]], action)

                return self.switch(value.tag, {self.program.tag(kind): case(kind) for kind in value.type})
        return action(*values) or NONE

    # Loops

    def open_frames(self) -> set[int]:
        return {number for number, _ in self.variables} | {frame.number for frame in self.frame.callers()}

    def loop(self, assigned: Iterable[Key], one_round: Callable[[], None]) -> None:
        """Repeats a round for ever. The caller keeps the paths that leave it.

        The types of the variables that change are those that the last translation found. If a round widens them, the
        function is translated again.
        """
        carried: dict[Key, Type | None] = self.function.loops.setdefault(self.place("loop"), {})
        frames = self.open_frames()
        for key in sorted({*assigned, *(key for keys in self.assigned for key in keys)} & self.variables.keys()):
            carried.setdefault(key, ())
        for key in carried:
            entering = without_values(self.variables.get(key, UNBOUND).type, NUMBERS | TEXTS)
            carried[key] = _widened(carried[key], entering)
        types = {key: type_ for key, type_ in carried.items() if type_ is not None}
        first = self._carried_words(types)
        before, head, names = self.block, self.new_block(), [self.name() for _ in first]
        before.end, self.block, words = f"br label %{head.label}", head, iter(names)
        self.variables |= {key: self.unflatten(types[key], words) if key in types else UNUSABLE for key in carried}
        at_head, sources = dict(self.variables), [f"[{word}, %{before.label}]" for word in first]
        self.depth += 1
        with contextlib.suppress(Dead):
            one_round()
            if self._fits(carried, at_head, frames):
                later = self._carried_words(types)
                sources = [f"{one}, [{word}, %{self.block.label}]" for one, word in zip(sources, later, strict=True)]
                self.block.end = f"br label %{head.label}"
        self.depth -= 1
        head.phis += [f"{name} = phi i64 {source}" for name, source in zip(names, sources, strict=True)]

    def _carried_words(self, types: dict[Key, Type]) -> list[Word]:
        """A variable that has been forgotten isn't read again, so any words serve for it."""
        words: list[Word] = []
        for key, type_ in types.items():
            is_forgotten = key not in self.variables and ABSENT not in type_
            words += (
                ["undef"] * self.width(type_) if is_forgotten else self.flatten(self.variables.get(key, UNBOUND), type_)
            )
        return words

    def _fits(self, carried: dict[Key, Type | None], at_head: dict[Key, Value], frames: set[int]) -> bool:
        fits = True
        for key, value in self.variables.items():
            if key[0] in frames and value is not at_head.get(key):
                old = carried.get(key, ())
                carried[key] = _widened(old, value.type)
                fits &= carried[key] is old
        self.function.is_stale |= not fits
        return fits

    def count(self, stop: Word, action: Callable[[Word], Any]) -> None:
        """A plain loop from 0, for code that assigns no variables."""
        if stop == 1:
            action(0)
            return
        before, head, index = self.block, self.new_block(), self.name()
        before.end, self.block = f"br label %{head.label}", head
        inside, done = self.fork(self.compare("slt", index, stop))
        sources = f"[0, %{before.label}]"
        if self.follow(inside, lambda: action(index) and None):
            sources += f", [{self.op('add', index, 1)}, %{self.block.label}]"
            self.block.end = f"br label %{head.label}"
        head.phis.append(f"{index} = phi i64 {sources}")
        self.merge(done)


def _widened(old: Type | None, addition: Type) -> Type | None:
    return join(old, addition) if old is not None and is_storable(addition) else None


def is_users(source: Source) -> bool:
    """Whether its lines are worth quoting."""
    return not source.is_library and source.file != random.__file__
