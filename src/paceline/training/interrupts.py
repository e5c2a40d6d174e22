"""Makes Ctrl-C wait for the end of an update, so that weights are never left half stepped."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """Within `with`, a first Ctrl-C is held back between `hold` and `release`. A second gets through."""

    def __init__(self) -> None:
        self._holding = self._pending = False
        self._previous: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self._previous = signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGINT, self._previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._holding and not self._pending:
            self._pending = True
        else:
            self._previous(number, frame)

    def hold(self) -> None:
        self._holding = True

    def release(self) -> None:
        self._holding = False
        if self._pending:
            self._pending = False
            self._previous(signal.SIGINT, None)
