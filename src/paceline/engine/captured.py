"""`capture`: decides, call by call, whether to run a tape, record a new one, or run eagerly."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine import arguments
from paceline.engine.devices import pending_checks
from paceline.engine.primitives import GLOBALS_LOCK, state
from paceline.engine.random import Generator
from paceline.engine.recording import Recording
from paceline.engine.recording.operations import obstacle_in
from paceline.engine.report import Report, TapeReport
from paceline.engine.variant import Variant

MAX_TAPES = 16
"""Tapes kept for one function. The oldest goes first."""
_CALLS_PER_CAPTURE = 200  # a capture costs about as much as this many calls save


class EagerWarning(UserWarning):
    """A function runs without a tape: correctly, but slowly."""


class Captured:
    """A function that runs on a tape. See `capture`."""

    def __init__(
        self, function: Callable[..., Any], generator: Generator | None, device: torch.device, always_eager: str | None
    ) -> None:
        self.__wrapped__ = function
        self._generator, self._device = generator, device
        self._always_eager = self._eager_because = always_eager
        self._variants: list[Variant] = []
        self._lock = threading.RLock()
        self._calls = self._captures = self._eager_calls = 0
        self._capture_debt = 0.0
        self._debt_counted_at = 0
        self._unsettled = False
        """The last recording changed Python state. If the next one does too, that was no one-off."""
        self._warned_of_changes = False

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Lets `@capture` decorate a method."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without tapes, since they point into the original's tensors."""
        return Captured, (self.__wrapped__, self._generator, self._device, self._always_eager)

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
                if variant.signature == signature and variant.is_routine and variant.applies():
                    if inputs and variant.overwrites(inputs):
                        break
                    return variant.run(inputs)
        with GLOBALS_LOCK, self._lock:  # always in this order, or two threads could each wait for the other
            return self._call_with_globals(signature, inputs, args, kwargs)

    def _call_with_globals(self, signature: Any, inputs: list[Tensor | np.ndarray], args: Any, kwargs: Any) -> Any:
        # A routine tape may apply after all: while another thread was recording, its hooks made every guard fail.
        known = next((each for each in self._variants if each.signature == signature and each.applies()), None)
        if known and not known.is_due:
            return self._run(known, inputs, args, kwargs)
        if known is None and not self._can_record(signature, inputs):
            return self._run_eagerly(args, kwargs)
        with _without_garbage_collection():
            return self._record(known, signature, inputs, args, kwargs)

    def _run(self, variant: Variant, inputs: list[Tensor | np.ndarray], args: Any, kwargs: Any) -> Any:
        if variant.overwrites(inputs):
            return self._run_eagerly(args, kwargs)
        with self._own_torch_generator():
            return variant.run(inputs)

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        self._eager_calls += 1
        given = arguments.Substitution(args, kwargs, arguments.as_tensor)
        with self._own_torch_generator():
            result = self._call(given)
        given.hand_back_containers()
        return result

    def _call(self, given: arguments.Substitution) -> Any:
        with self._generator._rerouting() if self._generator else contextlib.nullcontext():
            return self.__wrapped__(*given.args, **given.kwargs)

    def _own_torch_generator(self) -> contextlib.AbstractContextManager[None]:
        return self._generator._lent_to_torch() if self._generator else contextlib.nullcontext()

    def _record(self, known: Variant | None, signature: Any, inputs: list[Any], args: Any, kwargs: Any) -> Any:
        """Records the call, to make a tape or to verify the `known` one, then takes it back and runs the tape.

        So a result never depends on whether its call was the one that got recorded.
        """
        given = arguments.Substitution(args, kwargs, arguments.private_copy)
        with self._own_torch_generator():
            roots = [self.__wrapped__, *arguments.objects((args, kwargs))]
            guards = known.guards if known and known.guards.hold() else None
            recording = Recording(given.tensors, roots, self._device, guards)
            recording.run(lambda: self._call(given))
            if given.were_changed():
                recording.refuse("it changes a list, a dict or a gradient among its arguments")
            recording.conclude()
            if known and recording.obstacle is None and (difference := known.verify(recording.trace)):
                recording.refuse(difference)
            if recording.obstacle is None:
                recording.undo()
        if recording.obstacle is None:
            self._unsettled = False
            return self._run(known or self._add_variant(signature, recording), inputs, args, kwargs)

        self._eager_calls += 1
        given.hand_back_tensors()
        given.hand_back_containers()
        if self._unsettled or not recording.may_settle:
            self._give_up(recording.obstacle)
        self._unsettled = True
        return recording.result

    def _add_variant(self, signature: Any, recording: Recording) -> Variant:
        with torch.inference_mode(False):  # or the tape's tensors could never be written outside that mode
            variant = Variant(signature, recording)
        self._variants = [variant, *self._variants[: MAX_TAPES - 1]]
        self._captures += 1
        return variant

    def _can_record(self, signature: Any, inputs: list[Tensor | np.ndarray]) -> bool:
        for value in inputs:
            if self._eager_because is None and (obstacle := obstacle_in(arguments.as_tensor(value), self._device)):
                self._give_up(obstacle)
        return self._eager_because is None and self._can_afford_capture(signature)

    def _can_afford_capture(self, signature: Any) -> bool:
        """Something that changes on every call must not be captured on every call."""
        repaid = (self._calls - self._debt_counted_at) / _CALLS_PER_CAPTURE
        self._capture_debt, self._debt_counted_at = max(0.0, self._capture_debt - repaid), self._calls
        if self._capture_debt + 1 <= 2 * MAX_TAPES:
            self._capture_debt += 1
            return True
        if not self._warned_of_changes:
            self._warned_of_changes = True
            cause = "a shape or a Python value among its arguments"
            if self._variants and self._variants[0].signature == signature:
                cause = self._variants[0].guards.change() or "a parameter's .grad"
            self._warn(f"runs eagerly on many calls: {cause} keeps changing. Keep a number that varies in a tensor")
        return False

    def _give_up(self, reason: str) -> None:
        self._eager_because, self._variants = reason, []
        self._warn(f"runs eagerly: {reason}")

    def _warn(self, message: str) -> None:
        code = getattr(self.__wrapped__, "__code__", None)
        filename, line = (code.co_filename, code.co_firstlineno) if code else ("paceline", 0)
        warnings.warn_explicit(f"{self._name} {message}.", EagerWarning, filename, line)


def verify_tapes(functions: list[Captured]) -> None:
    """Has the next call of each tape recorded again, and compared with it."""
    for function in functions:
        for variant in function._variants:
            variant.verify_soon()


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
    if generator:
        generator._move_to(device)
    return Captured(function, generator, device, always_eager)
