"""`capture`: decides, call by call, whether to run a tape, record a new one, or run eagerly."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.engine import arguments
from paceline.engine.devices import pending_checks
from paceline.engine.driver import Routine, Stage
from paceline.engine.guards.tracer import enter
from paceline.engine.primitives import GLOBALS_LOCK, state
from paceline.engine.random import Generator, Stream, stream_of
from paceline.engine.recording import Abandoned, Recording
from paceline.engine.recording.operations import obstacle_in
from paceline.engine.report import Report, TapeReport
from paceline.engine.variant import Variant

MAX_TAPES = 16
"""Tapes kept for one function. The oldest goes first."""
_CALLS_PER_CAPTURE = 200  # a capture costs about as much as this many calls save
_LONGEST_WAIT = 1000  # eager calls between two attempts to capture
_EAGERLY, _NOTHING = object(), contextlib.nullcontext()

Inputs = list[Tensor | np.ndarray]


class EagerWarning(UserWarning):
    """A function runs without a tape: correctly, but slowly."""


@dataclass
class _Setback:
    """Calls of one signature that couldn't be captured. They are tried again after waits that double."""

    signature: Any
    is_grad_enabled: bool
    reason: str
    failures: int = 0
    wait: int = 0


class OpenTape(NamedTuple):
    """For a caller that fills a tape's inputs and reads its outputs where they lie, while it holds the lock."""

    inputs: list[Any]
    outputs: Any
    routine: Routine
    """Stops, with nothing done, if the function must be called instead."""
    lock: Any


class Captured:
    """A function that runs on a tape. See `capture`."""

    def __init__(
        self, function: Callable[..., Any], stream: Stream | None, device: torch.device, always_eager: str | None
    ) -> None:
        self.__wrapped__ = function
        self._stream, self._device, self._always_eager = stream, device, always_eager
        self._eager_because = always_eager
        """Why the last call ran eagerly, if a warning has said so."""
        self._variants: list[Variant] = []
        self._setbacks: list[_Setback] = []
        self._lock = threading.RLock()
        self._latest: dict[tuple[int, ...], Variant] = {}
        """By the ids of the arguments, where those say all. A tape keeps its arguments, so the ids stay theirs."""
        self._bound: weakref.WeakSet[Routine] = weakref.WeakSet()
        self._captures = self._eager_calls = self._runs_of_dropped = 0
        self._capture_debt = 0.0
        self._debt_counted_at = 0
        self._warnings: set[str] = set()
        self._allows_eager = False

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Lets `@capture` decorate a method."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without tapes, since they point into the original's tensors."""
        return Captured, (self.__wrapped__, self._stream, self._device, self._always_eager)

    def __repr__(self) -> str:
        return f"<captured {self._name}>"

    @property
    def _name(self) -> str:
        function = self.__wrapped__
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__qualname__", type(function).__name__)

    @property
    def _calls(self) -> int:
        return self._eager_calls + self._runs_of_dropped + sum(variant.runs for variant in self._variants)

    def explain(self) -> Report:
        """What runs natively, what goes through PyTorch, and why. Print it."""
        tapes = [TapeReport.of(variant.tape, variant.runs) for variant in self._variants]
        return Report(self._name, self._eager_because, self._captures, self._eager_calls, tapes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._always_eager is not None or state.recording is not None:
            return self._run_eagerly(args, kwargs)
        with self._lock:
            latest = None if kwargs else self._latest.get((*map(id, args),))
            if latest and not latest.checked.repeat(1):
                return latest.tape.results()
            inputs: Inputs = []
            signature = arguments.signature(args, kwargs, inputs)
            for variant in self._variants:
                if variant.signature != signature or variant is latest:
                    continue
                if inputs:
                    if variant.overwrites(inputs):
                        break
                    variant.tape.take(inputs)
                if not variant.checked.repeat(1):
                    self._eager_because = None
                    if not (inputs or kwargs) and all(map(arguments.goes_by_identity, args)):
                        self._latest[(*map(id, args),)] = variant
                    return variant.tape.results()
        with GLOBALS_LOCK, self._lock:  # always in this order, or two threads could each wait for the other
            result = self._call_with_globals(signature, inputs, args, kwargs)
        return self._run_eagerly(args, kwargs) if result is _EAGERLY else result

    def _as_stage(self, *args: Any) -> Stage:
        def call_and_bind() -> None:
            self(*args)
            if latest := self._latest.get((*map(id, args),)):
                bound.follow(latest.checked)

        self._bound.add(bound := Routine())
        return bound.as_stage(call_and_bind)

    def _open(self, *args: Any) -> OpenTape | None:
        signature = arguments.signature(args, {}, [])
        with self._lock:
            if (variant := self._variant_for(signature)) is None or self._always_eager is not None:
                return None
            self._bound.add(routine := Routine())
            routine.follow(variant.checked)
            return OpenTape(*variant.tape.memory(), routine, self._lock)

    def _variant_for(self, signature: Any) -> Variant | None:
        return next((each for each in self._variants if each.signature == signature and each.applies()), None)

    def _unbind(self) -> None:
        self._latest.clear()
        for routine in self._bound:
            routine.assign(None)

    def _call_with_globals(self, signature: Any, inputs: Inputs, args: Any, kwargs: Any) -> Any:
        variant = self._variant_for(signature)
        if variant is None and not self._should_record(signature, inputs):
            return _EAGERLY
        if variant is None or variant.runs >= variant.due_at:
            # The recorded call is taken back and the tape runs, so no result depends on which calls were recorded.
            given = arguments.Substitution(args, kwargs, arguments.private_copy)
            variant = self._record(variant, signature, recording := Recording(given, self._device))
            if variant is None:
                self._eager_calls += 1
                given.hand_back_tensors()
                given.hand_back_containers()
            if reason := recording.obstacle or recording.change:
                self._note_setback(signature, reason, recording.may_settle or recording.obstacle is None)
            if variant is None:
                return recording.result
        else:
            self._eager_because = None
        if variant.overwrites(inputs):
            return _EAGERLY
        with _lent(self._stream or state.stream):
            return variant.run(inputs)

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        self._eager_calls += 1
        if self._latest and state.recording is None:  # so that the next run of a tape clears `_eager_because`
            self._latest.clear()
        given = arguments.Substitution(args, kwargs, arguments.as_tensor)
        if state.recording is not None and given.has_arrays:
            state.recording.note_use((args, kwargs))
        stream = None if self._stream is state.stream else self._stream
        with _lent(stream), _rerouting(stream):
            result = enter(self.__wrapped__, given.args, given.kwargs)
        given.hand_back_containers()
        return result

    def _record(self, known: Variant | None, signature: Any, recording: Recording) -> Variant | None:
        """Makes a tape, or verifies the `known` one. Gives None if the recorded call stands as an eager one."""
        with _without_garbage_collection(), _lent(self._stream):
            recording.run(self.__wrapped__, _rerouting(self._stream))
            recording.conclude()
            self._allows_eager = recording.allows_eager
            if recording.change and (known or self._setback_of(signature)):
                recording.refuse(recording.change, may_settle=True)  # only a first one gets a tape for its one call
            if known and recording.obstacle is None and (difference := known.verify(recording)):
                self._always_eager = difference
                recording.refuse(difference)
            variant = None if recording.obstacle else known or _make_variant(signature, recording)
            if variant:
                recording.undo()
        others, calls = [each for each in self._variants if each is not known], self._calls
        self._variants = [variant, *others[: MAX_TAPES - 1]] if variant and not recording.change else others
        self._runs_of_dropped += calls - self._calls
        self._unbind()
        if variant and not (known or recording.change):
            self._setbacks = [each for each in self._setbacks if each is not self._setback_of(signature)]
            self._captures, self._eager_because = self._captures + 1, None
        return variant

    def _setback_of(self, signature: Any) -> _Setback | None:
        wanted = signature, torch.is_grad_enabled()
        return next((each for each in self._setbacks if (each.signature, each.is_grad_enabled) == wanted), None)

    def _rehearse(self) -> None:
        with GLOBALS_LOCK, self._lock:
            for variant in [each for each in self._variants if each.is_nearly_due() and each.applies()]:
                with _lent(self._stream):
                    recording = Recording(variant.given, self._device, is_rehearsal=True)
                    try:
                        self._record(variant, variant.signature, recording)
                    except (Abandoned, Exception):  # with other data, as an error would show
                        recording.undo()
                if self._always_eager is not None:
                    return self._warn(f"runs eagerly: {self._always_eager}", self._always_eager)

    def _should_record(self, signature: Any, inputs: Inputs) -> bool:
        setback = self._setback_of(signature)
        if setback and setback.wait:
            setback.wait, self._eager_because = setback.wait - 1, setback.reason
            return False
        for value in inputs:
            if obstacle := obstacle_in(arguments.as_tensor(value), self._device):
                self._note_setback(signature, obstacle, may_settle=False)
                return False
        return self._can_afford_capture(signature)

    def _can_afford_capture(self, signature: Any) -> bool:
        """Something that changes on every call must not be captured on every call."""
        repaid = (self._calls - self._debt_counted_at) / _CALLS_PER_CAPTURE
        self._capture_debt, self._debt_counted_at = max(0.0, self._capture_debt - repaid), self._calls
        if self._capture_debt + 1 <= 2 * MAX_TAPES:
            self._capture_debt += 1
            return True
        if self._eager_because is None:
            cause = "a shape or a Python value among its arguments keeps changing"
            if self._variants and self._variants[0].signature == signature:
                guard = self._variants[0].guards.first_change()
                cause = f"{guard.label} keeps changing, which it reads at {guard.place}" if guard else "a .grad varies"
            self._warn(f"runs eagerly on many calls: {cause}. Keep a number that varies in a tensor", cause)
        return False

    def _note_setback(self, signature: Any, reason: str, may_settle: bool) -> None:
        setback = self._setback_of(signature)
        if setback is None:
            self._setbacks = [
                setback := _Setback(signature, torch.is_grad_enabled(), reason),
                *self._setbacks[: MAX_TAPES - 1],
            ]
        setback.reason, setback.failures = reason, setback.failures + 1
        if setback.failures > 1 or not may_settle:
            setback.wait = min(2 ** min(setback.failures - 1, 16), _LONGEST_WAIT)
            self._warn(f"runs eagerly: {reason}", reason)

    def _warn(self, message: str, reason: str) -> None:
        self._eager_because = reason
        if message not in self._warnings and not (self._allows_eager and self._always_eager is None):
            self._warnings.add(message)
            code = getattr(self.__wrapped__, "__code__", None)
            filename, line = (code.co_filename, code.co_firstlineno) if code else ("paceline", 0)
            warnings.warn_explicit(f"{self._name} {message}.", EagerWarning, filename, line)


def stage_of(function: Captured, *args: Any) -> Stage:
    """A call, for a routine. Once there is a tape, the routine checks its guards and runs it without Python.

    That takes no lock, so no other thread may call the function meanwhile.
    """
    return function._as_stage(*args)  # noqa: SLF001


def open_tape(function: Captured, *args: Any) -> OpenTape | None:
    """The tape that applies to these arguments, if one does."""
    return function._open(*args)  # noqa: SLF001


def verify_tapes(functions: Iterable[Captured]) -> None:
    """Records the last call of each much-used tape again, without any effect, and warns if the two differ."""
    for function in functions:
        function._rehearse()  # noqa: SLF001


def _make_variant(signature: Any, recording: Recording) -> Variant | None:
    try:
        with torch.inference_mode(False):  # or the tape's tensors could never be written outside that mode
            return Variant(signature, recording)
    except Exception as error:
        kind = "tape" if recording.device.type == "cpu" else "graph"
        first_line = str(error).partition("\n")[0]
        recording.refuse(f"its {kind} could not be made ({type(error).__name__}: {first_line})")
        return None


def _lent(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return stream.lent() if stream else _NOTHING


def _rerouting(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return stream.rerouting() if stream else _NOTHING


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A long recording makes so many objects that Python would search the whole heap again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture(
    function: Callable[..., Any],
    *,
    generator: Generator | None = None,
    eager: bool = False,
    device: torch.device | str = "cpu",
    cuda_graphs: bool = False,
) -> Captured:
    """Gives `function` back, many times faster for small tensors, with the same results up to rounding.

    The first call records the function's operations, backward passes and optimiser steps included,
    and later calls run that tape. Tensors and NumPy arrays among the arguments are its inputs, and
    arrays arrive as tensors. Tensors that it reaches in any other way are used where they lie. What
    it returns is copied and detached. A change to a shape, or to a Python value that it uses,
    causes a new capture. A function that no tape can stand for runs eagerly, with an `EagerWarning`.

    Args:
        generator: Supplies its random numbers, in place of PyTorch's global generator.
        eager: Never use a tape: the reference, and the way to use a debugger.
        device: Where all its tensors are. On a GPU it runs eagerly, unless `cuda_graphs` is set.
    """
    device = torch.empty(0, device=device).device
    always_eager = "eager execution was asked for" if eager else None
    if device.type != "cpu":
        pending_checks(device)  # which can't be made within a graph
        always_eager = always_eager if eager or cuda_graphs else "it is on a GPU, and CUDA graphs weren't asked for"
    stream = stream_of(generator) if generator else None
    if stream:
        stream.move_to(device, is_on_graphs=device.type != "cpu" and always_eager is None)
    return Captured(function, stream, device, always_eager)
