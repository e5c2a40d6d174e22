"""Which files in a folder are a run's, and how a new run takes their place."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from paceline import archive
from paceline.errors import FileError
from paceline.reporting import diagnosis
from paceline.training.callbacks.checkpoints import Checkpoints

PARAMS, MODEL, BEST_MODEL, TRACKERS = "params.json", "model.zip", "best_model.zip", "trackers.json"
_LOGS = ("progress.csv", "monitor.csv", "evaluations.csv")
_MARKS = {"results.csv": b"model,env,env_args,variant,", "report.html": b'"generator" content="Paceline report"'}
_MARKS |= {diagnosis.FILE: b'"generator": "Paceline diagnosis"', TRACKERS: b'"generator": "Paceline trackers"'}
"""What a run may or may not have is known by its first bytes."""
_RECORDING = re.compile(r"episode-\d{6,}(-\d+)?\.(mp4|gif|ttyrec|ttyrec\.bz2)")
_SUBFOLDERS = ("checkpoints", "recordings", "tensorboard")
_SET_ASIDE = ".replaced"
_CURES_FOR_A_RUN = "Resume that run, choose another folder, or replace it with overwrite=True or --overwrite"


def files_in_the_way(folder: Path, overwrite: bool, formats: list[str]) -> list[Path]:
    """Those of an earlier run, if they may be overwritten. Raises if a new run can't go there.

    The params come last, so that whatever a kill leaves of the files is still known for a run.
    """
    checkpoints = Checkpoints(folder / "checkpoints")
    options = _options_in(folder / PARAMS)
    is_run = options is not None or any(map(archive.is_archive, checkpoints.written()))
    if not (overwrite and is_run):
        # Links aren't followed, and the checkpoints' folder may be one.
        if checkpoints.by_step() or any(file.is_file() and not file.name.startswith(".") for file in folder.rglob("*")):
            cure = _CURES_FOR_A_RUN if is_run else "Choose an empty one"
            raise FileError(f"{folder} already holds files. {cure}.")
        return []
    own = _own_files(folder, (options or {}).get("log_formats", []))
    own += [] if options is None else [folder / PARAMS]
    needed = [
        folder / name
        for name in (
            PARAMS,
            MODEL,
            BEST_MODEL,
            diagnosis.FILE,
            TRACKERS,
            *(["progress.jsonl"] if "jsonl" in formats else []),
        )
    ]
    for file in [*needed, *checkpoints.by_step().values()]:
        if file.exists() and file not in own:
            raise FileError(f"{file} isn't the earlier run's, and is in the new one's way. Move it elsewhere.")
    return own


def _options_in(params: Path) -> dict[str, Any] | None:
    """Those of the `RunFolder` that wrote the file, or None if none did."""
    try:
        content = json.loads(params.read_bytes())
        return dict(content["run"]["folder"]) if "paceline" in content["versions"] else None
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _own_files(folder: Path, formats: list[str]) -> list[Path]:
    """All but its params."""
    files = [folder / name for name in (*_LOGS, *(["progress.jsonl"] if "jsonl" in formats else []))]
    files += [folder / name for name in (MODEL, BEST_MODEL) if _is_model(folder / name)]
    files += [folder / name for name, mark in _MARKS.items() if mark in _start_of(folder / name)]
    files += [file for file in folder.glob("recordings/*") if _RECORDING.fullmatch(file.name)]
    files += folder.glob("tensorboard/events.out.tfevents.*") if "tensorboard" in formats else ()
    files += Checkpoints(folder / "checkpoints").written(also_damaged=True)
    return [file for file in files if file.is_file()]


def _is_model(file: Path) -> bool:
    return file.is_file() and archive.is_archive(file)


def _start_of(file: Path) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as stream:
        return stream.read(512)


class Replacement:
    """Hides an earlier run's files under other names, until it is known whether the new run gets going."""

    def __init__(self, folder: Path, formats: list[str]) -> None:
        self._folder, self._formats = folder, formats
        self._hidden: dict[Path, Path] = {}
        self._others: list[Path] | None = None
        """Once all are hidden, the files that only look like the new run's."""

    @property
    def has_earlier_run(self) -> bool:
        return bool(self._hidden)

    def begin(self, files: list[Path]) -> None:
        for file in files:
            self._hidden[file] = file.replace(file.with_name(f".{file.name}{_SET_ASIDE}"))
        self._others = _own_files(self._folder, self._formats) if files else None

    def complete(self) -> None:
        """Also deletes what a killed run left hidden."""
        for name in ("", *_SUBFOLDERS):
            for file in (self._folder / name).glob(f".*{_SET_ASIDE}"):
                with contextlib.suppress(OSError):
                    file.unlink()

    def undo(self) -> None:
        """The new run's files go, and the earlier ones come back. Without any, there is nothing to undo."""
        if self._others is not None:
            for file in {*_own_files(self._folder, self._formats), self._folder / PARAMS} - set(self._others):
                file.unlink(missing_ok=True)
        for file, hidden in self._hidden.items():
            hidden.replace(file)
