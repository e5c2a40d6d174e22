"""Makes Ctrl-C and SIGTERM wait for the end of a step or an update, so that training stops in a sound state."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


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

    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if pending:
        deliver(pending[0], None)
