"""One run of a study. Its folder is its only state, so any process on any machine can take it up."""

import contextlib
import importlib
import json
import math
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec

from paceline import archive
from paceline.envs import ids
from paceline.errors import FileError, PacelineError
from paceline.experiments.resuming import resume
from paceline.experiments.studies.leases import Lease, LeaseError
from paceline.experiments.studies.setups import Setup, differences
from paceline.reporting.tables import read_rows
from paceline.training import Agent, Callback, RunFolder
from paceline.training.callbacks.checkpoints import Checkpoints
from paceline.training.diagnosis.checkups import kept_quiet
from paceline.training.learning.learner import seed_globally
from paceline.training.parts import parts_of

_FINISHED, _TRACEBACK = ".finished", "error.txt"
_CURE = "Choose another folder, or delete that run."


class Outcome(NamedTuple):
    """With neither a score nor an error, the job was interrupted."""

    score: float | None = None
    error: str | None = None
    warnings: tuple[str, ...] = ()
    is_machines_fault: bool = False
    """Whether the error, such as a full disk, says nothing about the run's settings."""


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
        if not has_params(self.folder, self.setup, self.seed):
            return None
        if self.pause_at is None and not (self.folder / _FINISHED).exists():
            return None
        return self._score()

    def _score(self) -> float | None:
        file = self.folder / "evaluations.csv"
        rows = read_rows(file, ["step", "variant", "mean_return"]) if file.exists() else []
        rows = [row for row in rows if row["variant"] == "default"]
        if self.setup.minutes:
            due = rows[-1:]
        else:
            due = [row for row in rows if float(row["step"]) >= (self.pause_at or self.setup.evaluation_steps[-1])]
        return float(due[0]["mean_return"]) if due else None

    def carry_out(self, options: WorkerOptions, pulse: Path) -> Outcome:
        """Keeps the share that is done in the file `pulse`, and stops at a checkpoint once that file's folder goes."""
        with warnings.catch_warnings(record=True) as caught:
            try:
                with Lease(self.folder, pulse) as lease, _threads(options.threads), kept_quiet():
                    outcome = Outcome(self._train(options, lease))
            except Exception as error:
                is_machines_fault = isinstance(error, LeaseError) or archive.is_disk_fault(error)
                outcome = Outcome(error=self._explain(error), is_machines_fault=is_machines_fault)
        return outcome._replace(warnings=tuple(str(each.message) for each in caught))

    def _train(self, options: WorkerOptions, lease: Lease) -> float | None:
        if (score := self.known_score()) is not None:
            return score
        for name in (_TRACEBACK, _FINISHED):
            (self.folder / name).unlink(missing_ok=True)
        for module in options.modules:
            importlib.import_module(module)
        ids.register(self.spec.id)
        gym.registry[self.spec.id] = self.spec  # the user's script, which registered it, doesn't run here
        seed_globally(self.seed)  # envs are made before the agent, and must not see what the last job left
        has_begun = (self.folder / "params.json").exists() or Checkpoints(self.folder / "checkpoints").by_step()
        steward = _Steward(self, lease, is_resumed=bool(has_begun))
        if has_begun:
            agent = resume(self.folder, callback=steward)
        else:
            setup, run = self.setup, self.setup.run(self.seed)
            agent = run.make_agent(self.folder)
            evaluator = run.make_evaluator(
                setup.eval_every, setup.eval_episodes, max_episode_steps=setup.max_episode_steps
            )
            folder = RunFolder(self.folder, options.checkpoint_every, keep=2)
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


def has_params(folder: Path, setup: Setup, seed: int | None = None) -> bool:
    """Raises if they are not those of a run of `setup`."""
    try:
        params = json.loads((folder / "params.json").read_bytes())
        identity = _with_budget(params["run"]["notes"]["study"], params["steps"], params.get("seconds"))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (ValueError, LookupError, TypeError):
        raise FileError(f"{folder} holds a run that no study made, or its params.json is damaged. {_CURE}") from None
    _require_same(folder, identity | {"seed": None if seed is None else params.get("seed")}, setup, seed)
    return True


def _with_budget(identity: dict[str, Any], steps: float | None, seconds: float | None) -> dict[str, Any]:
    """`resume` may have changed the budget since the identity was noted."""
    steps, seconds = (None if each == math.inf else each for each in (steps, seconds))
    if seconds != (identity.get("minutes") and 60 * identity["minutes"]):
        identity = identity | {"minutes": seconds and seconds / 60}
    return identity | {"steps": steps}


def _require_same(folder: Path, identity: dict[str, Any], setup: Setup, seed: int | None) -> None:
    if changes := differences(identity, setup.identity | {"seed": seed}):
        raise FileError(f"{folder} holds a run with other settings: {changes}. {_CURE}")


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Steward(Callback):
    """Notes in a run what it is, and stops it at its pause or at its study's wish."""

    def __init__(self, job: Job, lease: Lease, is_resumed: bool) -> None:
        self._job, self._lease, self._is_resumed = job, lease, is_resumed

    def on_training_start(self, agent: Agent) -> None:
        job, notes = self._job, parts_of(agent).log.notes
        if self._is_resumed:  # params.json may be missing, but the checkpoint says what the run is too
            identity = _with_budget(notes.get("study", {}), agent.budget.steps, agent.budget.seconds)
            _require_same(job.folder, identity | {"seed": agent.settings.seed}, job.setup, job.seed)
        notes["study"] = job.setup.identity
        self._lease.follow(agent)

    def on_evaluation(self, agent: Agent, results: dict[str, Any]) -> None:
        if self._job.pause_at is not None and agent.num_timesteps >= self._job.pause_at:
            agent.stop("it has reached its pause")
