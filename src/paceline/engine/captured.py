"""`capture`: decides, call by call, whether to run a tape, record a new one, or run eagerly."""

import contextlib
import functools
import operator
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine import arguments
from paceline.engine.primitives import state
from paceline.engine.random import Generator
from paceline.engine.recording import Recording
from paceline.engine.report import Report, TapeReport
from paceline.engine.tape import Tape

MAX_TAPES = 16
"""Tapes kept for one function. The oldest goes first."""
_CALLS_PER_CAPTURE = 200  # a capture costs about as much as this many calls save
_VERIFY_GROWTH = 8

_grad_of = operator.attrgetter("grad")


class EagerWarning(UserWarning):
    """A function runs without a tape: correctly, but slowly."""


@dataclass(eq=False, slots=True)
class _Variant:
    """A tape, and the conditions under which it stands for the function."""

    signature: Any
    tape: Tape
    recording: Recording
    fingerprint: list[Any]
    leaves: list[Tensor]
    grads: list[Tensor | None]
    runs: int = 0
    verify_at: int = 1
    checked_in: object = None

    def applies(self) -> bool:
        if self.leaves and not all(map(operator.is_, map(_grad_of, self.leaves), self.grads)):
            return False
        stretch, watch = state.steady, self.recording.watch
        if stretch is not None and stretch is self.checked_in:
            return True
        if not watch.holds():
            return False
        self.checked_in = None if watch.has_user_code else stretch
        return True


class Captured:
    """A function that runs on a tape. See `capture`."""

    def __init__(self, function: Callable[..., Any], generator: Generator | None, eager: bool) -> None:
        self.__wrapped__ = function
        self._generator = generator
        self._always_eager = eager
        self._eager_because = "eager execution was asked for" if eager else None
        self._variants: list[_Variant] = []
        self._lock = threading.RLock()
        self._calls = self._captures = self._eager_calls = 0
        self._capture_debt = 0.0
        self._debt_counted_at = 0
        self._unsettled = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without tapes, since they point into the original's tensors."""
        return Captured, (self.__wrapped__, self._generator, self._always_eager)

    def __repr__(self) -> str:
        return f"<captured {self._name}>"

    @property
    def _name(self) -> str:
        function = self.__wrapped__
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__qualname__", type(function).__name__)

    def explain(self) -> Report:
        """What runs natively, what goes through PyTorch, and why. Print it."""
        tapes = [TapeReport.of(variant.tape, variant.runs) for variant in self._variants]
        return Report(self._name, self._eager_because, self._captures, self._eager_calls, tapes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._eager_because is not None or state.recording is not None:
            return self._run_eagerly(args, kwargs)
        inputs: list[Tensor | np.ndarray] = []
        signature = arguments.signature(args, kwargs, inputs)
        with self._lock:
            self._calls += 1
            for variant in self._variants:
                if variant.signature == signature and variant.applies():
                    if variant.runs == variant.verify_at:
                        return self._record(args, kwargs, inputs, signature, variant)
                    return self._run(variant, inputs)
            if not self._can_afford_capture(signature):
                return self._run_eagerly(args, kwargs)
            return self._record(args, kwargs, inputs, signature, None)

    def _run(self, variant: _Variant, inputs: list[Tensor | np.ndarray]) -> Any:
        variant.runs += 1
        if state.steady is None and variant.recording.written:
            # An autograd graph that saved one of these must refuse to use it, as after eager code.
            torch.autograd.graph.increment_version(variant.recording.written)
        if variant.tape.uses_torch_generator:
            with self._own_torch_generator():
                return variant.tape.run(inputs)
        return variant.tape.run(inputs)

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        self._eager_calls += 1
        with self._own_torch_generator():
            return self._call(args, kwargs, arguments.as_tensor)

    def _call(self, args: Any, kwargs: Any, replace: Callable[[Any], Tensor]) -> Any:
        args, kwargs = arguments.replace_inputs((args, kwargs), replace)
        with self._generator.rerouting() if self._generator else contextlib.nullcontext():
            return self.__wrapped__(*args, **kwargs)

    def _own_torch_generator(self) -> contextlib.AbstractContextManager[None]:
        return self._generator.lent_to_torch() if self._generator else contextlib.nullcontext()

    def _record(self, args: Any, kwargs: Any, inputs: list[Any], signature: Any, known: _Variant | None) -> Any:
        """Records the call, to make a tape or to verify the `known` one, then takes it back and runs the tape.

        So a result never depends on whether its call was the one that got recorded.
        """
        grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled), self._own_torch_generator():
            copies = [arguments.as_tensor(value).clone(memory_format=torch.contiguous_format) for value in inputs]
            recording, supply = Recording(copies), iter(copies)
            roots = [self.__wrapped__, *arguments.objects((args, kwargs))]
            result = recording.run(lambda: self._call(args, kwargs, lambda _: next(supply)), roots)
            if known and recording.obstacle is None:
                _compare(known, recording)
            if recording.obstacle is None or recording.skipped_python_calls:
                recording.undo()
            if recording.obstacle is None and known is None:
                known = self._add_variant(signature, recording)
        if known and recording.obstacle is None:
            known.verify_at = max(known.verify_at, known.runs * _VERIFY_GROWTH)
            self._unsettled = False
            return self._run(known, inputs)

        if self._unsettled or not recording.may_settle:
            self._give_up(recording.obstacle or "")
        self._unsettled = True
        if recording.skipped_python_calls:
            return self._run_eagerly(args, kwargs)
        self._eager_calls += 1
        for original, copy in zip(inputs, copies, strict=True):
            if copy._version:
                arguments.as_tensor(original).copy_(copy)
        return result

    def _add_variant(self, signature: Any, recording: Recording) -> _Variant:
        trace = recording.trace
        needed = [gradient for gradient in trace.gradients if gradient.needs_before]
        leaves, grads = [gradient.leaf for gradient in needed], [gradient.before for gradient in needed]
        variant = _Variant(signature, Tape(trace), recording, trace.fingerprint(), leaves, grads)
        recording.release()
        self._variants = [variant, *self._variants[: MAX_TAPES - 1]]
        self._captures += 1
        return variant

    def _can_afford_capture(self, signature: Any) -> bool:
        """Something that changes on every call must not be captured on every call."""
        repaid = (self._calls - self._debt_counted_at) / _CALLS_PER_CAPTURE
        self._capture_debt, self._debt_counted_at = max(0.0, self._capture_debt - repaid), self._calls
        if self._capture_debt + 1 <= 2 * MAX_TAPES:
            self._capture_debt += 1
            return True
        if self._eager_calls <= 1:
            latest = self._variants[0] if self._variants else None
            cause = latest.recording.watch.change() if latest and latest.signature == signature else None
            cause = cause or "a shape or a Python value among its arguments"
            self._warn(f"runs eagerly on many calls: {cause} keeps changing. Keep a number that varies in a tensor")
        return False

    def _give_up(self, reason: str) -> None:
        self._eager_because, self._variants = reason, []
        self._warn(f"runs eagerly: {reason}")

    def _warn(self, message: str) -> None:
        code = getattr(self.__wrapped__, "__code__", None)
        filename, line = (code.co_filename, code.co_firstlineno) if code else ("paceline", 0)
        warnings.warn_explicit(f"{self._name} {message}.", EagerWarning, filename, line)


def _compare(known: _Variant, recording: Recording) -> None:
    before, now = known.fingerprint, recording.trace.fingerprint()
    if before != now:
        nodes = [node for node, old, new in zip(recording.trace.nodes, before, now, strict=False) if old != new]
        where = f" at {nodes[0].place}" if nodes else ""
        stale = known.runs - max(1, known.runs // _VERIFY_GROWTH + 1)
        doubt = f", and up to {stale} earlier calls may have used an outdated value" if stale > 0 else ""
        recording.refuse(f"what it does{where} depends on hidden Python state{doubt}")


def capture(function: Callable[..., Any], *, generator: Generator | None = None, eager: bool = False) -> Captured:
    """Gives `function` back, many times faster for small tensors, with the same results up to rounding.

    The first call records the function's operations, backward passes and optimiser steps included,
    and later calls run that tape. Tensors and NumPy arrays among the arguments are its inputs, and
    arrays arrive as tensors. Tensors that it reaches in any other way are used where they lie. What
    it returns is copied and detached. A change to a shape, or to a Python value that it uses,
    causes a new capture. A function that no tape can stand for runs eagerly, with an `EagerWarning`.

    Args:
        generator: Supplies its random numbers, in place of PyTorch's global generator.
        eager: Never use a tape: the reference, and the way to use a debugger.
    """
    return Captured(function, generator, eager)


def steady() -> contextlib.AbstractContextManager[None]:
    """A promise that, in this block, Python state changes only within `unsteady` or before `recheck`.

    Tapes of Paceline's own code then check their guards once, not on every call.
    """
    return _Stretch(object())


def unsteady() -> contextlib.AbstractContextManager[None]:
    """Suspends the promise of `steady`, for a user's code."""
    return _Stretch(None)


def recheck() -> None:
    """Has every tape check its guards again."""
    state.steady = state.steady and object()


class _Stretch:
    def __init__(self, token: object) -> None:
        self._token = token

    def __enter__(self) -> None:
        self._outer, state.steady = state.steady, self._token

    def __exit__(self, *_: object) -> None:
        state.steady = self._outer and object()
