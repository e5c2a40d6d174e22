"""The compiled driver: it runs a list of stages, again and again, and calls Python only for those that need it."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from paceline.engine.codes import Cell
from paceline.engine.jit import address_of

_NOTHING = type(None)  # a function that does nothing, and has no Python code


class Stage(NamedTuple):
    """The `kernel` deals with the usual case, and gives 0. If it gives more, `python` is called.

    Where there is no `python`, the routine stops there, as it does if the stage `can_stop` and `python` gives True.
    """

    python: Callable[[], Any] | None
    kernel: Callable[..., int] | None = None
    """From `jit.compiled`. It runs with the GIL, and may use Python's objects."""
    arguments: tuple[Any, ...] = ()
    """Arrays and integers. Any other object arrives as its `id`. Those that the kernel lacks are only kept alive."""
    can_stop: bool = False


class Routine:
    """Stages in a row. Calling it runs them once, and gives whether one stopped it. Without stages, it stops."""

    def __init__(self, stages: Iterable[Any] | None = None) -> None:
        """A function stands for a stage without a kernel, and whatever is false is left out."""
        from paceline.engine.driver.kernels import drive

        self._drive, self._head = drive, np.zeros(3, np.int64)
        self.repeat: Any = functools.partial(drive, self._head.ctypes.data)
        """Runs it so many times, or until it stops. It keeps all that it needs, so it may outlive the routine."""
        self.assign(stages)

    def assign(self, stages: Iterable[Any] | None) -> None:
        """Takes effect from its next run on, also where it is a stage of another routine."""
        listed = [each if isinstance(each, Stage) else Stage(each) for each in stages or () if each]
        rows = np.zeros((len(listed), Cell.COUNT), np.int64)
        for row, (python, kernel, arguments, can_stop) in zip(rows, listed, strict=True):
            cells = [address_of(kernel) if kernel else 0, 0 if python is None else id(python), can_stop]
            cells += [word for argument in arguments for word in _words(argument)]
            row[: len(cells)] = cells
        kept = rows, listed
        self._head[:] = 0 if stages is None else (rows.ctypes.data, len(rows), id(kept))
        self.repeat.kept = self._head, kept

    def follow(self, other: "Routine") -> None:
        """Takes the stages that `other` has now, at less cost than `assign`."""
        self._head[:], kept = other.repeat.kept
        self.repeat.kept = self._head, kept

    def __reduce__(self) -> NoReturn:
        raise TypeError("A routine holds addresses, so it can't be copied.")

    def __call__(self) -> bool:
        return bool(self.repeat(1))

    def as_stage(self, if_stopped: Callable[[], Any] | None = None, times: int = 1) -> Stage:
        """For another routine, which stops when this one does, unless there is a function `if_stopped`."""
        return Stage(if_stopped, self._drive, (self._head.ctypes.data, times, self))

    def as_loop(self) -> Stage:
        """Repeats it until it stops, which doesn't stop the routine around it."""
        return self.as_stage(_NOTHING, sys.maxsize)


def _words(argument: Any) -> list[int]:
    """As Numba passes it. An array comes as the fields of `arystruct_t`."""
    if isinstance(argument, np.ndarray):
        return [0, 0, argument.size, argument.itemsize, argument.ctypes.data, *argument.shape, *argument.strides]
    return [argument if isinstance(argument, int) else id(argument)]
