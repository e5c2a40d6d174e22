"""Each thread of a pool keeps a process, which makes its calls one after another.

A call can't run in the thread itself, since it would share the global random generators with others.
"""

import contextlib
import multiprocessing
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from paceline.errors import WorkerError
from paceline.pools.lifetime import die_with

_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*map(int, sys.argv[1:3]))"
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@dataclass(frozen=True)
class Crew:
    """The workers of one pool. Another pool gets new ones, which import the user's code as it is by then."""

    threads: int
    folder: str = field(default_factory=os.getcwd)
    identity: str = field(default_factory=lambda: secrets.token_hex(8))


class _Worker:
    """Started afresh, never forked, and without importing the main script."""

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid()), *sys.path, crew.folder],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=crew.folder if os.path.isdir(crew.folder) else None,
                env=os.environ | dict.fromkeys(_THREAD_LIMITS, str(crew.threads)),
                start_new_session=True,  # a terminal's Ctrl-C reaches only the parent
            )

    @property
    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def call(self, request: bytes) -> bytes:
        try:
            self._connection.send_bytes(request)
            while not self._connection.poll(1):  # a process that it forked may keep the pipe open
                if not self.is_alive:
                    raise EOFError
            succeeded, reply = self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(1)
            code = self.kill()
            ending = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise WorkerError(f"Its worker process {ending}.") from None
        if not succeeded:
            raise WorkerError(f"Its worker process raised an exception:\n\n{reply}")
        return reply

    def kill(self) -> int:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._popen.pid, signal.SIGKILL)
        return self._popen.wait()


_by_thread: dict[threading.Thread, _Worker] = {}


def call(crew: Crew, request: bytes) -> bytes:
    """From a pickled function to its pickled result. The next call replaces a worker that has died."""
    thread = threading.current_thread()
    worker = _by_thread.get(thread)
    if worker is None or worker.crew != crew or not worker.is_alive:
        if worker:
            worker.kill()
        worker = _by_thread[thread] = _Worker(crew)
    return worker.call(request)


def result(future: Any) -> Any:
    """Of a finished `call`, or else a `WorkerError`."""
    try:
        return pickle.loads(future.result())
    except WorkerError as error:
        return error
    except Exception as error:
        return WorkerError(f"Its worker was lost: {error!r}")


def dismiss(crew: Crew) -> None:
    """Ends its workers in this process's care, whatever they are doing."""
    for thread, worker in list(_by_thread.items()):
        if worker.crew == crew:
            _by_thread.pop(thread, None)
            worker.kill()


def serve(socket: int, parent: int) -> None:
    die_with(parent, starting_thread_lasts=True)
    # Training holds the first signal back for a checkpoint. Unwinding on a second could save a half-made step.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    connection = Connection(socket)
    with contextlib.suppress(EOFError, ConnectionError):
        while request := connection.recv_bytes():
            try:
                reply: tuple[bool, bytes | str] = True, pickle.dumps(pickle.loads(request)())
            except Exception:
                reply = False, traceback.format_exc()
            sys.stdout.flush()
            connection.send(reply)
