"""Lets a training loop promise that Python state stands still, so that tapes can skip their guards."""

import contextlib

from paceline.engine.primitives import state


class Stretch:
    """A time in which no Python code changes a module or a gradient."""

    __slots__ = ("gradients_set_by",)

    def __init__(self) -> None:
        self.gradients_set_by: object = None
        """The tape that last set any `.grad`. If it runs again, they still are its own."""


def steady() -> contextlib.AbstractContextManager[None]:
    """A promise that, in this block, modules, tensors and modes change only within `unsteady` or before `recheck`.

    Tapes then check their guards on those once, not on every call. Those on a user's own objects are always checked.
    """
    return _Block(Stretch())


def unsteady() -> contextlib.AbstractContextManager[None]:
    """Suspends the promise of `steady`, for a user's code."""
    return _Block(None)


def recheck() -> None:
    """Has every tape check its guards again."""
    if state.steady is not None:
        state.steady = Stretch()


class _Block:
    def __init__(self, stretch: Stretch | None) -> None:
        self._stretch = stretch

    def __enter__(self) -> None:
        self._outer, state.steady = state.steady, self._stretch

    def __exit__(self, *_: object) -> None:
        state.steady = None if self._outer is None else Stretch()
