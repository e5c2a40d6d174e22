"""Optuna's trials as jobs. Each trains all its seeds to the next evaluation, and there is pruned or goes on."""

import contextlib
import sqlite3
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import sqlalchemy.exc
from gymnasium.envs.registration import EnvSpec
from optuna.trial import TrialState

from paceline.errors import FileError, SettingError
from paceline.experiments.studies import spelling
from paceline.experiments.studies.dispatch import Dispatcher
from paceline.experiments.studies.jobs import Job, Outcome
from paceline.experiments.studies.search_spaces import Space
from paceline.experiments.studies.setups import Setup
from paceline.training.callbacks.checkpoints import Checkpoints

STUDY_NAME = "paceline"
_COMPLETE_BEFORE_PRUNING = 5
_FAILURES_TO_GIVE_UP = 5


@dataclass
class _Trial:
    handle: optuna.Trial
    setup: Setup
    steps_left: range
    """The evaluations that Optuna hasn't heard of."""
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    """By seed, at the first of those."""


@contextlib.contextmanager
def opened(file: Path, prune: bool) -> Iterator[tuple[optuna.Study, optuna.storages.BaseStorage]]:
    """Only this process touches the file, and SQLite keeps it whole through a kill."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, verbosity)
        try:
            with contextlib.closing(sqlite3.connect(file)) as connection:
                connection.execute("pragma schema_version")
        except sqlite3.DatabaseError as error:
            raise FileError(f"{file} can't be read: {error}. Choose another folder.") from None
        # Not every path can be written in a URL.
        options = {"creator": lambda: sqlite3.connect(file, check_same_thread=False)}
        stack.enter_context(_explaining_storage_errors(file))
        storage = optuna.storages.RDBStorage(f"sqlite:///{file.name}", options)
        stack.callback(storage.engine.dispose)
        pruner = optuna.pruners.MedianPruner(_COMPLETE_BEFORE_PRUNING) if prune else optuna.pruners.NopPruner()
        study = optuna.create_study(
            storage=storage, pruner=pruner, study_name=STUDY_NAME, direction="maximize", load_if_exists=True
        )
        yield study, storage


@contextlib.contextmanager
def _explaining_storage_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (sqlalchemy.exc.DatabaseError, optuna.exceptions.StorageInternalError) as error:
        reason = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
        raise FileError(f"{file} can't be used: {reason}. Once that is mended, start the same study again.") from error


@dataclass
class Search:
    study: optuna.Study
    storage: optuna.storages.BaseStorage
    dispatcher: Dispatcher
    space: Space
    setup_for: Callable[[dict[str, Any]], Setup]
    spec: EnvSpec
    seeds: list[int]
    _live: dict[Path, _Trial] = field(default_factory=dict)
    _failures: int = 0
    """In a row."""

    def run(self, n_trials: int) -> None:
        """Until the study has that many. Those that were running go on first."""
        display, study_id = self.dispatcher.display, self.storage.get_study_id_from_name(STUDY_NAME)
        earlier = self.study.get_trials(deepcopy=False)
        running = [each.number for each in earlier if each.state == TrialState.RUNNING]
        display.units, display.done, display.total = "trials", len(earlier) - len(running), max(n_trials, len(earlier))
        for number in running:
            self._start(
                optuna.Trial(self.study, self.storage.get_trial_id_from_study_id_trial_number(study_id, number))
            )
        self._fill()
        for job, outcome in self.dispatcher.outcomes():
            trial = self._live[job.folder.parent]
            trial.outcomes[job.seed] = outcome
            if len(trial.outcomes) == len(self.seeds):
                self._judge(trial)
                self._fill()

    def chosen(self, trial: optuna.trial.BaseTrial) -> dict[str, Any]:
        """A trial that has its values gives them again."""
        return {key: dimension.suggest(trial, key) for key, dimension in self.space.items()}

    def ranked(self) -> list[optuna.trial.FrozenTrial]:
        """The complete ones, the best first."""
        trials = self.study.get_trials()
        if complete := [each for each in trials if each.state == TrialState.COMPLETE]:
            return sorted(complete, key=lambda each: -each.values[0])
        raise SettingError(f"Every trial failed. The last: {trials[-1].user_attrs.get('error')}")

    def _fill(self) -> None:
        """No more trials are live than keep the pool busy, so that each new one learns from as many as it can."""
        display = self.dispatcher.display
        while display.done + len(self._live) < display.total:
            if len(self._live) * len(self.seeds) >= self.dispatcher.pool.size:
                return
            self._start(self.study.ask())

    def _start(self, handle: optuna.Trial) -> None:
        # A sampler's state isn't stored. After a restart, one seed for all would repeat the first trials.
        seed = int(np.random.SeedSequence([self.seeds[0], handle.number]).generate_state(1)[0])
        self.study.sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        chosen = self.chosen(handle)
        handle.set_user_attr("settings", {key: spelling.text(value) for key, value in chosen.items()})
        try:
            setup = self.setup_for(chosen)
        except SettingError as error:
            self._fail(handle, str(error))
            return
        told = self.study.get_trials(deepcopy=False)[handle.number].intermediate_values
        trial = self._live[self._folder(handle)] = _Trial(handle, setup, setup.evaluation_steps[len(told) :])
        self._go_on(trial)

    def _go_on(self, trial: _Trial) -> None:
        pause_at = trial.steps_left[0] if trial.steps_left[1:] else None
        if trial.handle.should_prune():
            self._end(trial.handle, TrialState.PRUNED, None, f"pruned before {trial.steps_left[0]:,} steps")
            return
        trial.outcomes = {}
        for seed in self.seeds:
            self.dispatcher.submit(
                Job(trial.setup, self.spec, seed, self._folder(trial.handle) / f"seed-{seed}", pause_at)
            )

    def _judge(self, trial: _Trial) -> None:
        outcomes = [trial.outcomes[seed] for seed in self.seeds]
        if errors := [each.error for each in outcomes if each.error is not None]:
            self._fail(trial.handle, errors[0])
            return
        score = statistics.fmean(each.score or 0 for each in outcomes)
        step, trial.steps_left = trial.steps_left[0], trial.steps_left[1:]
        if trial.steps_left:
            trial.handle.report(score, step)
            self._go_on(trial)
        else:
            self._end(trial.handle, TrialState.COMPLETE, score, f"return {score:.1f}")

    def _fail(self, handle: optuna.Trial, error: str) -> None:
        handle.set_user_attr("error", error)
        self._end(handle, TrialState.FAIL, None, f"failed. {error}")
        if self._failures >= _FAILURES_TO_GIVE_UP:
            raise SettingError(f"{self._failures} trials in a row failed, so tuning stops. The last: {error}")

    def _end(self, handle: optuna.Trial, state: TrialState, score: float | None, words: str) -> None:
        self.study.tell(handle, score, state)
        self._failures = self._failures + 1 if state == TrialState.FAIL else 0
        self._live.pop(self._folder(handle), None)
        for folder in self._folder(handle).glob("seed-*/checkpoints"):  # with replays, they would fill a disk
            with contextlib.suppress(OSError):
                for checkpoint in Checkpoints(folder).written():
                    checkpoint.unlink()
                folder.rmdir()
        self.dispatcher.display.count(f"trial {handle.number}: {words}")

    def _folder(self, handle: optuna.Trial) -> Path:
        return self.dispatcher.folder.path / "trials" / str(handle.number)

    def rows(self) -> Iterator[dict[str, Any]]:
        for trial in self.study.get_trials(deepcopy=False):
            row = {"trial": trial.number, "state": trial.state.name.lower(), "score": trial.value}
            row["pruned_at"] = trial.last_step if trial.state == TrialState.PRUNED else ""
            yield row | trial.user_attrs.get("settings", {}) | {"error": trial.user_attrs.get("error", "")}
