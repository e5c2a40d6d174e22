"""A worker's sole right to a run's folder, and its signs of life while it has that."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Self

import filelock

from paceline.errors import FileError
from paceline.training import Agent

_LOCK, _HEARTBEAT = ".job.lock", ".job.alive"
_SECONDS_BETWEEN_BEATS = 0.25
MAX_SILENT_SECONDS = 120.0


class LeaseError(FileError):
    """A run that this worker can't take up, whatever its settings."""


class Lease:
    """Use it within `with`. A thread gives the signs, however slow the run's steps are.

    A worker that was cut off and given up for lost may still be at work in the folder. It is waited for as long as it
    gives signs of life. The file `pulse` tells the study how much is done. Once its folder goes, the run stops.
    """

    def __init__(self, folder: Path, pulse: Path) -> None:
        self._folder, self._pulse, self._heartbeat = folder, pulse, folder / _HEARTBEAT
        self._lock = filelock.FileLock(folder / _LOCK)
        self._agent: Agent | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        last_sign, deadline = None, time.monotonic() + MAX_SILENT_SECONDS
        while not self._acquire():
            with contextlib.suppress(OSError):
                if (sign := self._heartbeat.read_text()) != last_sign:  # no two machines' clocks are compared
                    last_sign, deadline = sign, time.monotonic() + MAX_SILENT_SECONDS
            if time.monotonic() > deadline:
                raise LeaseError(
                    f"A worker has locked {self._folder}, and has given no sign of life for {MAX_SILENT_SECONDS:g} "
                    "seconds. End that worker."
                )
        self._thread.start()
        return self

    def _acquire(self) -> bool:
        if not self._pulse.parent.is_dir():
            raise LeaseError(f"Its worker can't see {self._pulse.parents[1]}. Every machine needs it at that path.")
        self._folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(filelock.Timeout):
            self._lock.acquire(timeout=_SECONDS_BETWEEN_BEATS)
        return self._lock.is_locked

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self._lock.release()

    def follow(self, agent: Agent) -> None:
        """From now on the pulse is this agent's, and it is stopped when the study is."""
        self._agent = agent
        self._beat_pulse(agent)

    def _keep_beating(self) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_BEATS):
            with contextlib.suppress(OSError):
                self._heartbeat.write_text(str(time.time_ns()))
            if self._agent is not None:
                self._beat_pulse(self._agent)

    def _beat_pulse(self, agent: Agent) -> None:
        with contextlib.suppress(OSError):  # a full disk is for the checkpoint to report
            try:
                self._pulse.write_text(f"{1 - agent.progress_remaining:.4f}")
            except FileNotFoundError:
                agent.stop("its study stopped")
