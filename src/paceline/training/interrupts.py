"""Makes Ctrl-C and SIGTERM wait for the end of a step or an update, so that training stops in a sound state."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_replaced: list[dict[signal.Signals, Any]] = []
"""The handlers from before each block that is open, the innermost last."""


def _restore_in_child() -> None:
    """A forked process, such as a worker of a callback's pool, isn't training, and must obey signals at once."""
    while _replaced:
        for number, handler in _replaced.pop().items():
            signal.signal(number, handler)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)


@contextlib.contextmanager
def deferred_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """The first signal calls `request_stop`, and takes its usual effect after the block. A second doesn't wait."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    previous = {number: handler for number, handler in previous.items() if handler not in (signal.SIG_IGN, None)}
    pending: list[signal.Signals] = []

    def deliver(number: signal.Signals, frame: FrameType | None) -> None:
        if callable(handler := previous[number]):
            handler(number, frame)
        else:
            raise SystemExit(128 + number)

    def handle(number: int, frame: FrameType | None) -> None:
        if pending:
            deliver(signal.Signals(number), frame)
        else:
            pending.append(signal.Signals(number))
            request_stop()

    depth = len(_replaced)
    if is_main:
        _replaced.append(previous)
    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if is_main:
            del _replaced[depth:]
    if pending:
        deliver(pending[0], None)
