"""Worker processes that start afresh, and never outlive the process that started them."""

import contextlib
import ctypes
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection

_PROGRAM = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import _run; _run(*sys.argv[1:4])"
_PR_SET_PDEATHSIG = 1


class ChildProcess:
    """Runs `main(connection, *descriptors)` in a new interpreter, which doesn't import the main script.

    Args:
        descriptors: Open files that the child shares.
        thread_lasts: Whether this thread will live as long as the child is needed.
        folder: Where the child runs if it exists, and also looks for modules.
        variables: Are added to its environment.
    """

    def __init__(
        self,
        main: Callable[..., None],
        descriptors: Sequence[int] = (),
        *,
        thread_lasts: bool,
        folder: str | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        shared = [theirs.fileno(), *descriptors]
        numbers = ",".join(map(str, [os.getpid(), int(thread_lasts), *shared]))
        search_path = [*sys.path, folder] if folder else sys.path
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, main.__module__, main.__name__, numbers, *search_path],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                cwd=folder if folder and os.path.isdir(folder) else None,
                env=os.environ | dict(variables or {}),
                start_new_session=True,  # a terminal's Ctrl-C reaches only the parent
            )
        self._is_killed = False

    @property
    def is_alive(self) -> bool:
        if self._popen.poll() is None:
            return True
        self.kill()  # now, while no other process can have its number
        return False

    def send_signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def kill(self) -> None:
        """Also ends whatever the child has started, such as a simulator."""
        if not self._is_killed:
            self._is_killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a dead group
                os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.wait()

    def how_it_ended(self) -> str:
        """For a child that has stopped answering."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(1)
        self.kill()
        code = self._popen.returncode
        names = {each.value: each.name for each in signal.Signals}
        return f"died of {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"


def _run(module: str, function: str, numbers: str) -> None:
    parent, thread_lasts, socket, *descriptors = map(int, numbers.split(","))
    del sys.argv[1:]  # the user's code may parse them
    _die_with(parent, bool(thread_lasts))
    getattr(importlib.import_module(module), function)(Connection(socket), *descriptors)


def _die_with(parent: int, starting_thread_lasts: bool) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    # The kernel's signal also ends a child that is stuck in C, but it follows the starting thread, not its process.
    if sys.platform == "linux" and starting_thread_lasts:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
