"""Threads that sleep until a tape with large products asks for their help."""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

_MOST_THREADS = 8 if os.name == "posix" else 1  # elsewhere the kernels have no way to offer a core while they wait


class _Helpers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def invite(self, assist: Callable[[], Any]) -> None:
        """Has as many threads call `assist` as PyTorch may use besides this one. They may come late, or never."""
        wanted = min(torch.get_num_threads(), _MOST_THREADS) - 1
        while len(self._threads) < wanted:
            thread = threading.Thread(target=self._serve, name="paceline-helper", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the system allows no more
                return
            self._threads.append(thread)
        for _ in range(wanted - self._calls.qsize()):
            self._calls.put(assist)

    def _serve(self) -> None:
        while True:
            self._calls.get()()


helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=helpers.forget)
