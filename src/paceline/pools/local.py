"""Pools on this machine."""

import concurrent.futures
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from paceline.errors import SettingError
from paceline.pools import pickling, workers


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many calls it can make at once."""

    @property
    def has_workers(self) -> bool:
        """Without any, calls wait."""

    def submit(self, key: int, function: Callable[[], Any]) -> None: ...

    def collect(self, timeout: float) -> dict[int, Any]:
        """The results that have come, after waiting for one. A `WorkerError` stands for one that was lost."""

    def close(self) -> None:
        """Abandons the calls that are left."""


class InlinePool:
    """Makes its calls in this process, where a debugger can follow them."""

    size, has_workers = 1, True

    def __init__(self) -> None:
        self._waiting: dict[int, Callable[[], Any]] = {}

    def submit(self, key: int, function: Callable[[], Any]) -> None:
        self._waiting[key] = function

    def collect(self, timeout: float) -> dict[int, Any]:
        key = next(iter(self._waiting))
        return {key: self._waiting.pop(key)()}

    def close(self) -> None:
        self._waiting.clear()


class LocalPool:
    """By default it has as many processes as give each `threads` cores."""

    has_workers = True

    def __init__(self, processes: int | None, threads: int) -> None:
        if os.name != "posix":
            raise SettingError("Worker processes need Linux or macOS. Ask for 0 processes here.")
        self.size = processes or max(1, count_cores() // threads)
        self._executor, self._crew = ThreadPoolExecutor(self.size), workers.Crew(threads)
        self._keys: dict[Future[bytes], int] = {}

    def submit(self, key: int, function: Callable[[], Any]) -> None:
        self._keys[self._executor.submit(workers.call, self._crew, pickling.dumps(function))] = key

    def collect(self, timeout: float) -> dict[int, Any]:
        done, _ = concurrent.futures.wait(self._keys, timeout, concurrent.futures.FIRST_COMPLETED)
        return {self._keys.pop(future): workers.result(future) for future in done}

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        workers.dismiss(self._crew)
        while not all(future.done() for future in self._keys):  # a thread may have been about to start its worker
            concurrent.futures.wait([future for future in self._keys if not future.done()], 0.1)
            workers.dismiss(self._crew)
