"""A run's folder: its settings, logs, models and checkpoints."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import filelock

from paceline import archive
from paceline.errors import DivergedError, FileError, SettingError, WorkerError, suggest
from paceline.policies import recipes
from paceline.reporting.episodes import Episode
from paceline.reporting.logger import CsvOutput, JsonLinesOutput, TensorBoardOutput
from paceline.reporting.monitor import monitor_header, monitor_row
from paceline.reporting.tables import Table
from paceline.training.callbacks import Callback
from paceline.training.checkpoints import Checkpoints, versions
from paceline.training.evaluator import Evaluator
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.settings import convert

_PARAMS_VERSION = 1
_SECONDS_BETWEEN_CHECKPOINTS = 120
_MAX_SHARE_OF_TIME = 0.05  # spent on checkpoints that go by the clock
_LOG_FORMATS = ("jsonl", "tensorboard")
_LOCK = ".lock"
_OWN_FILES = ["params.json", "model.zip", "best_model.zip", "progress.jsonl", "report.html"]
_OWN_FILES += [f"{name}.csv" for name in ("progress", "monitor", "evaluations", "results")]
_OWN_FOLDERS = ["checkpoints", "recordings", "tensorboard"]


class RunFolder(Callback):
    """Writes a run that `paceline.resume` can continue. `learn(out=path)` is short for passing one as a callback.

    Args:
        checkpoint_freq: Steps between checkpoints. By default they come every two minutes.
        keep: How many checkpoints stay.
        log_formats: Logs besides CSV: "jsonl" and "tensorboard".
        overwrite: Deletes an earlier run's files, where otherwise a folder that holds anything is refused.
    """

    _only_reads = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        checkpoint_freq: int | str | None = None,
        *,
        keep: int = 3,
        log_formats: Iterable[str] = (),
        overwrite: bool = False,
    ) -> None:
        self.path = Path(path)
        self.interval = convert("checkpoint_freq", checkpoint_freq, Either(NONE, Whole(1)))
        self.checkpoints = Checkpoints(self.path / "checkpoints", convert("keep", keep, Whole(1)))
        self._formats = [name.lower() for name in log_formats]
        for name in set(self._formats) - {*_LOG_FORMATS, "csv"}:
            raise SettingError(f"There is no log format {name!r}. {suggest(name, _LOG_FORMATS)}")
        self._overwrite = overwrite
        self.notes: dict[str, Any] = {}
        """Plain data that comes back with a checkpoint."""
        self.lock = filelock.FileLock(self.path / _LOCK, blocking=False, thread_local=False)

    def acquire(self) -> None:
        """The lock goes with its process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except filelock.Timeout:
            raise FileError(f"Another process is training in {self.path}. Stop it, or choose another folder.") from None

    def on_training_start(self, agent: Any) -> None:
        self._closing = contextlib.ExitStack()
        self.acquire()
        self._closing.callback(self.lock.release)
        try:
            rows = self._claim(agent)
            for callback in agent.loop.callbacks:
                if isinstance(callback, Evaluator) and callback.best_model_path is None:
                    callback.best_model_path = self.path / "best_model.zip"
            self._rows = rows
            self._logs: dict[str, Any] = {}
            self._checkpoint(agent)  # before any other file, so that a folder either counts as empty or can resume
            self._write_params(agent)
            self._open_logs(agent)
        except BaseException:
            self._closing.close()
            raise

    def _claim(self, agent: Any) -> dict[str, int]:
        """Gives the rows that each log is to keep."""
        for folder in (self.path, self.checkpoints.folder):
            archive.remove_leftovers(folder)
        path, rows = agent.last_run or (None, {})
        if path == self.path.resolve() and max(self.checkpoints.by_step(), default=0) <= agent.num_timesteps:
            return dict(rows)
        self._make_room()
        return {}

    def require_usable(self) -> None:
        """For a new run: the folder must be empty, or hold a run that may be overwritten."""
        is_run = (self.path / "params.json").exists() or bool(self.checkpoints.by_step())
        if self._overwrite and is_run:
            return
        if any(file.is_file() and not file.name.startswith(".") for file in self.path.rglob("*")):
            cure = "Resume that run, choose another folder, or ask to overwrite" if is_run else "Choose an empty one"
            raise FileError(f"{self.path} already holds files. {cure}.")

    def _make_room(self) -> None:
        self.require_usable()
        if self._overwrite:
            for name in _OWN_FILES:
                (self.path / name).unlink(missing_ok=True)
            for name in _OWN_FOLDERS:
                shutil.rmtree(self.path / name, ignore_errors=True)

    def _open_logs(self, agent: Any) -> None:
        """Rows from after the checkpoint go, since those steps are about to happen again."""
        rows, path = self._rows, self.path
        outputs: dict[str, Any] = {"progress.csv": CsvOutput(path / "progress.csv", rows.get("progress.csv", 0))}
        if "jsonl" in self._formats:
            outputs["progress.jsonl"] = JsonLinesOutput(path / "progress.jsonl", rows.get("progress.jsonl", 0))
        self._monitor = Table(path / "monitor.csv", rows.get("monitor.csv", 0), monitor_header(agent.envs.name))
        self._evaluations = Table(path / "evaluations.csv", keep_rows=0)
        for row in agent.evaluations:
            self._evaluations.append(row)
        self._logs = outputs | {"monitor.csv": self._monitor, "evaluations.csv": self._evaluations}
        for log in self._logs.values():
            self._closing.callback(log.close)
        if "tensorboard" in self._formats:
            outputs["tensorboard"] = TensorBoardOutput(path / "tensorboard", purge_after=agent.num_timesteps)
            self._closing.callback(outputs["tensorboard"].close)
        for output in outputs.values():
            agent.logger.outputs.append(output)
            self._closing.callback(agent.logger.outputs.remove, output)

    def on_episode_end(self, agent: Any, episode: Episode) -> None:
        self._monitor.append(monitor_row(episode.total_reward, episode.length, agent.seconds))

    def on_evaluation(self, agent: Any, results: dict[str, Any]) -> None:
        for row in agent.evaluations[len(self._evaluations) :]:
            self._evaluations.append(row)

    def on_interval(self, agent: Any) -> None:
        self._checkpoint(agent)

    def on_rollout_start(self, agent: Any) -> None:
        if self.interval is None and time.monotonic() > self._next_by_the_clock:
            self._checkpoint(agent)

    def on_training_end(self, agent: Any) -> None:
        # After a failed update or worker, the last checkpoint is the better one to keep.
        with self._closing, contextlib.suppress(WorkerError):
            if agent.loop.is_sound:
                self._checkpoint(agent)

    def _checkpoint(self, agent: Any) -> None:
        start = time.monotonic()
        for name, log in self._logs.items():
            os.fsync(log.fileno())
            self._rows[name] = len(log)
        try:
            self.checkpoints.save(
                agent, self._options(agent) | {"rows": self._rows, "callbacks": self._callback_states(agent)}
            )
        except DivergedError as error:
            raise DivergedError(f"{error}. The last good checkpoint is in {self.checkpoints.folder}.") from None
        agent.last_run = self.path.resolve(), dict(self._rows)
        agent.save(self.path / "model.zip")
        took = time.monotonic() - start
        self._next_by_the_clock = start + max(_SECONDS_BETWEEN_CHECKPOINTS, took / _MAX_SHARE_OF_TIME)

    def _options(self, agent: Any) -> dict[str, Any]:
        evaluator = next((each for each in agent.loop.callbacks if type(each) is Evaluator), None)
        return {
            "folder": {"checkpoint_freq": self.interval, "keep": self.checkpoints.keep, "log_formats": self._formats},
            "log_interval": agent.loop.log_interval,
            "evaluator": evaluator and _describe(evaluator),
            "notes": self.notes,
        }

    @staticmethod
    def _callback_states(agent: Any) -> list[list[Any]]:
        users = [each for each in agent.loop.callbacks if not type(each).__module__.startswith("paceline.")]
        return [[type(each).__qualname__, each.state_dict()] for each in users]

    def _write_params(self, agent: Any) -> None:
        recipe, budget = agent.envs.recipe or {}, agent.budget
        params = {
            "format_version": _PARAMS_VERSION,
            "algorithm": type(agent).__name__.lower(),
            "env": agent.envs.name,
            "env_kwargs": recipe.get("kwargs", {}),
            "env_wrapper": recipe.get("wrappers", []),
            **{name: None if limit == float("inf") else limit for name, limit in vars(budget).items()},
            "policy": agent.policy_name,
            "n_envs": agent.n_envs,
            **vars(agent.settings),
            "run": self._options(agent),
            "layers": _layers(agent.policy),
            "versions": versions(),
        }
        with archive.atomic_writer(self.path / "params.json") as stream:
            stream.write(json.dumps(params, indent=2, default=_as_text).encode() + b"\n")


def _describe(evaluator: Evaluator) -> dict[str, Any]:
    variants = [[name, recipes.encode(recipe)] for name, recipe in evaluator.variant_recipes().items()]
    return {"options": evaluator.options(), "env": recipes.encode(evaluator.env_recipe), "variants": variants}


def _as_text(value: Any) -> str:
    return getattr(value, "__qualname__", None) or repr(value)


def _layers(policy: Any) -> list[dict[str, Any]]:
    layers = []
    for name, module in policy.named_modules():
        own = list(module.parameters(recurse=False))
        is_layer = own or (type(module).__module__.startswith("torch.") and not [*module.children()])
        if is_layer and "_target" not in name and not name.startswith("normalizer"):
            shape, count = list(own[0].shape) if own else None, sum(each.numel() for each in own)
            layers.append(
                {"name": name or "policy", "type": type(module).__name__, "shape": shape, "parameters": count}
            )
    return layers
