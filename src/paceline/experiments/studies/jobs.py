"""One run of a study. Its folder is its only state, so any process on any machine can take it up."""

import contextlib
import importlib
import json
import threading
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec

from paceline.envs import ids
from paceline.errors import FileError, PacelineError
from paceline.experiments.resuming import resume
from paceline.experiments.studies.setups import Setup, differences
from paceline.reporting.tables import read_rows
from paceline.training import Callback, RunFolder
from paceline.training.learner import seed_globally

_FINISHED, _LOCK, _TRACEBACK = ".finished", ".job.lock", "error.txt"
_SECONDS_BETWEEN_BEATS = 0.25


class Outcome(NamedTuple):
    """With neither a score nor an error, the job was interrupted."""

    score: float | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorkerOptions:
    threads: int
    checkpoint_every: int | None
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    setup: Setup
    spec: EnvSpec
    seed: int
    folder: Path
    pause_at: int | None = None
    """The step of an evaluation after which it checkpoints and returns. By default it finishes."""

    def known_score(self) -> float | None:
        """None while there is training to do."""
        if not has_begun(self.folder, self.setup, self.seed):
            return None
        if self.pause_at is None and not (self.folder / _FINISHED).exists():
            return None
        return self._score()

    def _score(self) -> float | None:
        step, file = self.pause_at or self.setup.evaluation_steps[-1], self.folder / "evaluations.csv"
        rows = read_rows(file) if file.exists() else []
        due = (row for row in rows if row["variant"] == "default" and float(row["step"]) >= step)
        return next((float(row["mean_return"]) for row in due), None)

    def carry_out(self, options: WorkerOptions, pulse: Path) -> Outcome:
        """Keeps the share that is done in the file `pulse`, and stops at a checkpoint once that file's folder goes."""
        if not pulse.parent.is_dir():
            return Outcome(error=f"Its worker can't see {pulse.parents[1]}. Every machine needs it at that path.")
        self.folder.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(record=True) as caught:
            try:
                # A worker that was given up for lost may still be at work here.
                with filelock.FileLock(self.folder / _LOCK), _threads(options.threads):
                    outcome = Outcome(self._train(options, pulse))
            except Exception as error:
                outcome = Outcome(error=self._explain(error))
        return outcome._replace(warnings=tuple(str(each.message) for each in caught))

    def _train(self, options: WorkerOptions, pulse: Path) -> float | None:
        if (score := self.known_score()) is not None:
            return score
        for name in (_TRACEBACK, _FINISHED):
            (self.folder / name).unlink(missing_ok=True)
        for module in options.modules:
            importlib.import_module(module)
        ids.register(self.spec.id)
        gym.registry[self.spec.id] = self.spec  # the user's script, which registered it, doesn't run here
        seed_globally(self.seed)  # envs are made before the agent, and must not see what the last job left
        steward = _Steward(self, pulse)
        if has_begun(self.folder, self.setup, self.seed):
            agent = resume(self.folder, callback=steward)
        else:
            run = self.setup.run(self.seed)
            agent = run.make_agent(self.folder)
            evaluator = run.make_evaluator(self.setup.eval_every, self.setup.eval_episodes)
            folder = RunFolder(self.folder, options.checkpoint_every, keep=2, overwrite=True)
            run.train(agent, folder, [evaluator, steward])
        if agent.stop_reason:
            return self.known_score()
        if (score := self._score()) is None:
            raise FileError(f"{self.folder} lacks its last evaluation. Delete it to start that run again.")
        (self.folder / _FINISHED).touch()
        return score

    def _explain(self, error: Exception) -> str:
        if isinstance(error, PacelineError | OSError):
            return str(error)
        with contextlib.suppress(OSError):
            (self.folder / _TRACEBACK).write_text(traceback.format_exc(), encoding="utf-8")
        return f"{type(error).__name__}: {error} (the traceback is in {self.folder / _TRACEBACK})"


def has_begun(folder: Path, setup: Setup, seed: int | None = None) -> bool:
    """Raises if the run there is not one of `setup`."""
    cure = "Choose another folder, or delete that run."
    try:
        params = json.loads((folder / "params.json").read_bytes())
        identity = params["run"]["notes"]["study"] | {"steps": params["steps"]}  # which `resume` can raise
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (ValueError, LookupError, TypeError):
        raise FileError(f"{folder} holds a run that no study made, or its params.json is damaged. {cure}") from None
    seeds = ({}, {}) if seed is None else ({"seed": params.get("seed")}, {"seed": seed})
    if changes := differences(identity | seeds[0], setup.identity | seeds[1]):
        raise FileError(f"{folder} holds a run with other settings: {changes}. {cure}")
    return True


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Steward(Callback):
    """Notes in a run what it is, pauses it, and keeps its pulse from a thread, however slow its steps are."""

    def __init__(self, job: Job, pulse: Path) -> None:
        self._job, self._pulse, self._ended = job, pulse, threading.Event()

    def on_training_start(self, agent: Any) -> None:
        folder = next(each for each in agent._loop.callbacks if isinstance(each, RunFolder))
        folder._notes["study"] = self._job.setup.identity
        self._beat(agent)
        self._thread = threading.Thread(target=self._keep_beating, args=[agent], daemon=True)
        self._thread.start()

    def _keep_beating(self, agent: Any) -> None:
        while not self._ended.wait(_SECONDS_BETWEEN_BEATS):
            self._beat(agent)

    def _beat(self, agent: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk is for the checkpoint to report
            try:
                self._pulse.write_text(f"{1 - agent.progress_remaining:.4f}")
            except FileNotFoundError:
                agent.stop("its study stopped")

    def on_evaluation(self, agent: Any, results: dict[str, Any]) -> None:
        if self._job.pause_at is not None and agent.num_timesteps >= self._job.pause_at:
            agent.stop("it has reached its pause")

    def on_training_end(self, agent: Any) -> None:
        self._ended.set()
        self._thread.join()
