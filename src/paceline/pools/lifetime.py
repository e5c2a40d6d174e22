"""Keeps a worker process from outliving the one that started it."""

import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def die_with(parent: int, starting_thread_lasts: bool) -> None:
    """For a process in a session of its own, all of which goes."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    # The kernel's signal also ends an env that is stuck in C, but it follows the starting thread, not its process.
    if sys.platform == "linux" and starting_thread_lasts:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
