"""A study's folder: who is working in it, what it is for, and how far its live runs are."""

import contextlib
import json
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import filelock

from paceline import archive
from paceline.errors import FileError
from paceline.experiments.resuming import STUDY_MANIFEST
from paceline.experiments.studies.setups import differences
from paceline.reporting.tables import write_table

_FORMAT_VERSION = 1


class StudyFolder:
    """Use it within `with`, which keeps other studies out. `purpose` must be what it was the first time."""

    def __init__(self, path: Path, kind: str, purpose: dict[str, Any] | None = None) -> None:
        self.path, self._kind, self._purpose = path.resolve(), kind, purpose or {}
        self._lock = filelock.FileLock(self.path / ".study.lock", blocking=False)
        # A new name each time, so that runs left over from a killed study stop, and a worker proves it sees this disk.
        self._pulses = self.path / f".live-{secrets.token_hex(4)}"

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise FileError(f"{self.path} is a file. A study needs a folder.")
        if not (self.path / STUDY_MANIFEST).exists() and any(self.path.glob("[!.]*")):
            raise FileError(f"{self.path} holds files, and no study. Choose an empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FileError(f"Another study is running in {self.path}. Stop it, or choose another folder.") from None
        try:
            self._claim()
        except BaseException:
            self._lock.release()
            raise
        return self

    def _claim(self) -> None:
        file = self.path / STUDY_MANIFEST
        if file.exists():
            self._require_same(file)
        else:
            with archive.atomic_writer(file) as stream:
                manifest = {"format_version": _FORMAT_VERSION, "kind": self._kind, "purpose": self._purpose}
                stream.write(json.dumps(manifest, indent=2).encode() + b"\n")
        self.stop_runs()
        self._pulses.mkdir()

    def _require_same(self, file: Path) -> None:
        with archive.blaming(file):
            manifest = json.loads(file.read_bytes())
            if manifest["format_version"] > _FORMAT_VERSION:
                raise FileError(f"{file} was written by a newer Paceline. Upgrade to go on with it.")
            if manifest["kind"] != self._kind:
                raise FileError(f"{self.path} holds a {manifest['kind']}, not a {self._kind}. Choose another folder.")
            if changes := differences(manifest["purpose"], self._purpose):
                raise FileError(f"{self.path} holds another {self._kind}: {changes}. Choose another folder.")

    def __exit__(self, *_: object) -> None:
        self.stop_runs()
        self._lock.release()

    def require_in_place(self) -> None:
        if not self._pulses.is_dir():
            raise FileError(f"{self.path} was moved or deleted, so the study stops. Start it again in its new place.")

    def pulse(self, key: int) -> Path:
        return self._pulses / str(key)

    def shares_done(self) -> dict[int, float]:
        """By the keys of the jobs that are training."""
        shares = {}
        for file in self._pulses.glob("[0-9]*"):
            with contextlib.suppress(OSError):
                shares[int(file.name)] = float(file.read_text() or "nan")  # empty while it is being written
        return shares

    def stop_runs(self) -> None:
        """Has every run checkpoint and return, on whatever machine."""
        for folder in self.path.glob(".live-*"):
            with contextlib.suppress(OSError):  # renamed first, or a run could put its file back
                shutil.rmtree(folder.rename(folder.with_name(f".live-ended-{secrets.token_hex(4)}")))

    def write_table(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        self.require_in_place()
        write_table(self.path / name, rows)
