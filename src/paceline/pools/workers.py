"""Each thread of a pool keeps a process, which makes its calls one after another.

A call can't run in the thread itself, since it would share the global random generators with others.
"""

import contextlib
import os
import pickle
import secrets
import signal
import sys
import threading
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from paceline.errors import WorkerError
from paceline.pools.processes import ChildProcess

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@dataclass(frozen=True)
class Crew:
    """The workers of one pool. Another pool gets new ones, which import the user's code as it is by then."""

    threads: int
    folder: str = field(default_factory=os.getcwd)
    identity: str = field(default_factory=lambda: secrets.token_hex(8))


class _Worker(ChildProcess):
    def __init__(self, crew: Crew) -> None:
        limits = dict.fromkeys(_THREAD_LIMITS, str(crew.threads))
        super().__init__(serve, thread_lasts=True, folder=crew.folder, variables=limits)
        self.crew = crew

    def call(self, request: bytes) -> bytes:
        try:
            self.connection.send_bytes(request)
            while not self.connection.poll(1):  # a process that it forked may keep the pipe open
                if not self.is_alive:
                    raise EOFError
            succeeded, reply = self.connection.recv()
        except (EOFError, OSError):
            raise WorkerError(f"Its worker process {self.how_it_ended()}.") from None
        if not succeeded:
            raise WorkerError(f"Its worker process raised an exception:\n\n{reply}")
        return reply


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


def result(future: Any, timeout: float | None = None) -> Any:
    """Of a finished `call`, or else a `WorkerError`."""
    try:
        return pickle.loads(future.result(timeout))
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


def serve(connection: Connection) -> None:
    """The program of a worker."""
    # Training holds the first signal back for a checkpoint. Unwinding on a second could save a half-made step.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    with contextlib.suppress(EOFError, ConnectionError):
        while request := connection.recv_bytes():
            try:
                reply: tuple[bool, bytes | str] = True, pickle.dumps(pickle.loads(request)())
            except Exception:
                reply = False, traceback.format_exc()
            sys.stdout.flush()
            connection.send(reply)
