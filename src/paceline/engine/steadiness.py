"""Lets a training loop promise that Python state stands still, so that tapes can skip their guards."""

import contextlib

from paceline.engine.primitives import state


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
    if state.steady is not None:
        state.steady = object()


class _Stretch:
    def __init__(self, token: object) -> None:
        self._token = token

    def __enter__(self) -> None:
        self._outer, state.steady = state.steady, self._token

    def __exit__(self, *_: object) -> None:
        state.steady = None if self._outer is None else object()
