"""A run's twins in experiment trackers. Their ids are kept in its folder, so that resuming goes on with them."""

import contextlib
import json
from pathlib import Path
from typing import Any

from paceline import archive
from paceline.errors import FileError, PacelineError
from paceline.reporting.trackers import TRACKERS
from paceline.training.callbacks import run_files

_FORMAT_VERSION = 1


def open_trackers(folder: Path, formats: list[str], closing: contextlib.ExitStack) -> list[Any]:
    if not (names := [name for name in TRACKERS if name in formats]):
        return []
    file, params = folder / run_files.TRACKERS, json.loads((folder / run_files.PARAMS).read_bytes())
    settings = {key: value for key, value in params.items() if key not in ("format_version", "run", "layers")}
    ids, outputs = _ids_in(file), []
    for name in names:
        try:
            outputs.append(output := TRACKERS[name](folder, settings, ids.get(name)))
        except Exception as error:
            raise PacelineError(f"The log format {name} couldn't start: {error}") from error
        closing.callback(output.close)
        ids[name] = output.run_id
        with archive.atomic_writer(file) as stream:
            content = {"generator": "Paceline trackers", "format_version": _FORMAT_VERSION, "ids": ids}
            stream.write(json.dumps(content, indent=1).encode() + b"\n")
    return outputs


def _ids_in(file: Path) -> dict[str, str]:
    if not file.exists():
        return {}
    with archive.blaming(file):
        if (content := json.loads(file.read_bytes()))["format_version"] > _FORMAT_VERSION:
            raise FileError(f"{file} was written by a newer Paceline. Upgrade to go on with it.")
        return dict(content["ids"])
