"""Finds run folders and reads them. A run may be live or damaged, so any file may be missing or cut short."""

import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from paceline.errors import FileError, MissingFileError, SettingError
from paceline.reporting import diagnosis, tables
from paceline.reporting.diagnosis import Diagnosis
from paceline.reporting.monitor import start_time
from paceline.reporting.report import old_logs
from paceline.reporting.report.text import counted, natural_order, setting

Columns = dict[str, np.ndarray]

STEPS = "time/total_timesteps"
_RUN_FILES = ("params.json", "progress.csv", "monitor.csv", "evaluations.csv", "results.csv", "evaluations.npz")
_EVALUATION_NUMBERS = (
    "step",
    "seconds",
    "episodes",
    "mean_return",
    "ci_low",
    "ci_high",
    "mean_length",
    "success_rate",
    "capped",
)


class Condition(NamedTuple):
    """What a frozen model was evaluated under."""

    model: str
    env: str
    env_args: str
    variant: str
    deterministic: bool


@dataclass
class Run:
    folder: Path
    name: str
    params: dict[str, Any] = field(default_factory=dict)
    env: str | None = None
    progress: Columns = field(default_factory=dict)
    episodes: Columns = field(default_factory=dict)
    evaluations: dict[str, Columns] = field(default_factory=dict)
    """By variant."""
    results: dict[Condition, Columns] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None
    problems: list[str] = field(default_factory=list)
    """What was left out, and why."""

    @property
    def steps(self) -> float:
        """So far, by whichever file has got furthest."""
        evaluated = [columns["step"] for columns in self.evaluations.values()]
        return _largest(self.progress.get(STEPS, []), np.cumsum(self.episodes.get("l", []))[-1:], *evaluated)

    @property
    def seconds(self) -> float:
        return _largest(self.progress.get("time/time_elapsed", []), self.episodes.get("t", []))


def _largest(*columns: Any) -> float:
    values = np.concatenate(columns)
    values = values[np.isfinite(values)]
    return float(values.max()) if values.size else math.nan


def find_runs(paths: list[Path]) -> list[tuple[Path, str]]:
    """Each run at or below `paths`, once, with a name that leaves out the folders that all of them share."""
    if not paths:
        raise SettingError("A report needs at least one run's folder.")
    folders: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise MissingFileError(f"There is no folder {path}.")
        if not path.is_dir():
            if any(each.is_dir() for each in paths):
                continue  # runs/* also matches an earlier report
            raise FileError(f"{path} is a file. Give a run's folder, or a folder of runs.")
        if not (found := _runs_below(path, set())) and not any(_runs_below(each, set()) for each in paths):
            raise FileError(f"{path} holds no run: neither it nor a folder in it has {' or '.join(_RUN_FILES)}.")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    return list(zip(folders.values(), _short_names(list(folders.values())), strict=True))


def _runs_below(folder: Path, seen: set[Path]) -> list[Path]:
    if not folder.is_dir() or folder.resolve() in seen:  # links may form a loop
        return []
    seen.add(folder.resolve())
    try:
        names = sorted(os.listdir(folder), key=natural_order)
    except PermissionError:
        return []
    below = [folder / name for name in names if not name.startswith(".") and name not in ("checkpoints", "recordings")]
    itself = [folder] if set(names) & set(_RUN_FILES) or _monitor_files(folder) else []
    return itself + [run for each in below for run in _runs_below(each, seen)]


def _short_names(folders: list[Path]) -> list[str]:
    parts = [Path(os.path.abspath(folder)).parts for folder in folders]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return [PurePath(*each[shared:]).as_posix() for each in parts]


def read_run(folder: Path, name: str) -> Run:
    run = Run(folder, name)

    def read(file: str, reader: Callable[[Path], Any]) -> Any:
        try:
            return reader(folder / file)
        except FileNotFoundError:
            pass
        except OSError as error:
            run.problems.append(f"{folder / file} can't be read: {error.strerror}. The report leaves it out.")
        except FileError as error:
            run.problems.append(f"{error} The report leaves this file out.")
        return {}

    run.params = read("params.json", _read_params)
    run.progress = read("progress.csv", _read_progress)
    monitors = _monitor_files(folder)
    run.episodes = read("monitor.csv", lambda _: _read_monitors(monitors))
    run.evaluations = read("evaluations.csv", _read_evaluations) or read(
        "evaluations.npz", lambda path: {"default": old_logs.read_evaluations(path)}
    )
    run.results = read("results.csv", _read_results)
    run.diagnosis = read(diagnosis.FILE, Diagnosis.read) or None
    if run.params:
        run.results = _without_digests(run.results)
    logged = (read(each.name, tables.read_monitor_header).get("env_id") for each in monitors if run.episodes)
    named = (model.stem for model in folder.glob("*-v[0-9].zip"))  # as the RL Zoo names a model
    env = run.params.get("env") or next(filter(None, itertools.chain(logged, named)), None)
    run.env = setting(env) if env else None
    if unfit := int(np.sum(~np.isfinite(run.episodes.get("r", [])))):
        run.problems.append(f"{monitors[0]} has {counted(unfit, 'episode')} with no finite return to plot.")
    return run


def _read_params(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    if not data.strip(b"\0 \r\n"):  # a run claims its folder with an empty file
        return {}
    try:
        params = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid JSON ({error}).") from None
    if not isinstance(params, dict):
        raise FileError(f"{path} must hold one JSON object, of settings by name.")
    return params


def _read_progress(path: Path) -> Columns:
    refusals = []
    for name in [STEPS, *old_logs.PROGRESS_NAMES[STEPS]]:
        try:
            return old_logs.with_our_names(tables.read_columns(path, [name]))
        except tables.MissingHeaderError as error:
            refusals.append(error)
    raise refusals[0]


def _monitor_files(folder: Path) -> list[Path]:
    """Our runs have one. Stable-Baselines writes one for each env, such as 0.monitor.csv."""
    if (folder / "params.json").exists() and (folder / "monitor.csv").exists():
        return [folder / "monitor.csv"]
    return sorted(each for each in folder.glob("*monitor.csv") if not each.name.startswith("."))


def _read_monitors(paths: list[Path]) -> Columns:
    """The episodes of several files go in the order in which they ended."""
    files = {path: columns for path in paths if (columns := _read_episodes(path))}
    if len(files) < 2:
        return next(iter(files.values()), {})
    starts = {path: start_time(path, None) for path in files}
    for path, start in starts.items():
        if start is None or np.isnan(files[path].get("t", np.nan)).any():
            raise FileError(f"{path} can't be joined to the other monitor files without t_start and each row's t.")
    for path, columns in files.items():
        columns["t"] = columns["t"] + (starts[path] - min(starts.values()))
    shared = [key for key in next(iter(files.values())) if all(key in columns for columns in files.values())]
    joined = {key: np.concatenate([columns[key] for columns in files.values()]) for key in shared}
    order = np.argsort(joined["t"], kind="stable")
    return {key: column[order] for key, column in joined.items()}


def _read_episodes(path: Path) -> Columns:
    columns = tables.read_columns(path, ["r", "l"])
    if not columns:
        return {}
    # A row without a length, such as a spreadsheet's total, is no episode, and would hide the steps of later ones.
    lengths = columns["l"]
    if (unfit := lengths[np.isfinite(lengths) & ((lengths < 0) | (lengths != lengths.round()))]).size:
        raise FileError(f"{path} has an episode of {unfit[0]:g} steps. Write lengths as whole numbers, like 1234.")
    return {key: column[np.isfinite(lengths)] for key, column in columns.items()}


def _read_evaluations(path: Path) -> dict[str, Columns]:
    by_variant: dict[str, list[dict[str, str]]] = {}
    for row in tables.read_rows(path, ["step", "mean_return"]):
        by_variant.setdefault(row.get("variant") or "default", []).append(row)
    return {variant: _numbers(path, rows, _EVALUATION_NUMBERS) for variant, rows in by_variant.items()}


def _read_results(path: Path) -> dict[Condition, Columns]:
    by_condition: dict[Condition, list[dict[str, str]]] = {}
    for row in tables.read_rows(path, ["env", "return"]):
        model, env_args = row.get("model", ""), _arguments(row.get("env_args", ""))
        deterministic = tables.number(row.get("deterministic", "")) != 0
        condition = Condition(model, row["env"], env_args, row.get("variant") or "default", deterministic)
        by_condition.setdefault(condition, []).append(row)
    keys = ("return", "length", "success", "capped")
    return {condition: _numbers(path, rows, keys) for condition, rows in by_condition.items()}


def _without_digests(results: dict[Condition, Columns]) -> dict[Condition, Columns]:
    """A model is named like "best_model 3fa2c1". Where a run has only one of a name, other seeds' can match it."""
    names = {each.model: re.sub(r" [0-9a-f]{6}$", "", each.model) for each in results}
    counts = Counter(names.values())
    return {
        each._replace(model=names[each.model]) if counts[names[each.model]] == 1 else each: columns
        for each, columns in results.items()
    }


def _arguments(json_text: str) -> str:
    """The same text for the same arguments, in whatever order they came."""
    try:
        return ", ".join(f"{key}={setting(value)}" for key, value in sorted(json.loads(json_text or "{}").items()))
    except (ValueError, AttributeError):
        return json_text


def _numbers(path: Path, rows: list[dict[str, str]], keys: tuple[str, ...]) -> Columns:
    columns = {}
    for key in keys:
        numbers = [tables.number(row.get(key, "")) for row in rows]
        if None in numbers:
            raise tables.not_a_number(path, key, rows[numbers.index(None)][key])
        columns[key] = np.array(numbers)
    return columns
