"""Hands a study's jobs to a pool, tries lost ones again, and stops them all on Ctrl-C."""

import collections
import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypedDict

from paceline import pools
from paceline.errors import FileError, SettingError, UnknownSettingError, WorkerError
from paceline.experiments.studies.display import Display
from paceline.experiments.studies.folders import StudyFolder
from paceline.experiments.studies.jobs import Job, Outcome, WorkerOptions
from paceline.training.interrupts import deferred_signals
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.settings import convert

MAX_ATTEMPTS = 3
_MAX_PROCESSES = 1024
_SECONDS_BETWEEN_LOOKS = 0.25


class Execution(TypedDict, total=False):
    """Where and how a study's runs train."""

    processes: int | None
    """Runs at a time. By default they fill the cores. With 0, they train in this process."""
    threads: int
    """For each run."""
    scheduler: str | None
    """The address of a Dask scheduler, whose workers then train."""
    checkpoint_every: float | str | None
    allow: Iterable[str]
    """Modules for the workers to import."""
    progress_bar: bool


class _Signalled(Exception):
    pass


class Dispatcher:
    """Use it within `with`. However the block ends, live runs get to checkpoint, unless a second signal comes."""

    def __init__(self, folder: StudyFolder, execution: Execution, judges_runs: bool = False) -> None:
        """With `judges_runs`, a failure counts against a run's settings, so one of the machine's stops the study."""
        if unknown := min(execution.keys() - Execution.__optional_keys__, default=None):
            raise UnknownSettingError(f"A study takes no {unknown!r}. An agent's settings go in settings={{...}}.")
        self.folder, self._scheduler = folder, execution.get("scheduler")
        self._processes = convert("processes", execution.get("processes"), Either(NONE, Whole(0, _MAX_PROCESSES)))
        if self._scheduler is not None and self._processes is not None:
            raise SettingError("On a cluster, its workers decide how many runs train at once. Leave processes out.")
        self._progress_bar, self._judges_runs = execution.get("progress_bar", False), judges_runs
        self._options = WorkerOptions(
            convert("threads", execution.get("threads", 1), Whole(1, _MAX_PROCESSES)),
            convert("checkpoint_every", execution.get("checkpoint_every"), Either(NONE, Whole(1))),
            tuple(execution.get("allow", ())),
        )
        self._keys = itertools.count()
        self._pending: dict[int, tuple[Job, int]] = {}
        self._ready: collections.deque[tuple[Job, Outcome]] = collections.deque()
        self._warned: set[str] = set()
        self._is_signalled, self._has_workers = False, True

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.pool = stack.enter_context(contextlib.closing(self._make_pool()))
            stack.enter_context(self.folder)
            self.display = stack.enter_context(contextlib.closing(Display(self._progress_bar)))
            stack.enter_context(deferred_signals(lambda: setattr(self, "_is_signalled", True)))
            stack.enter_context(contextlib.suppress(_Signalled))  # the signal itself is raised next
            stack.push(self._wind_down)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _make_pool(self) -> pools.Pool:
        if self._scheduler is not None:
            return pools.ClusterPool(self._scheduler, self._options.threads)
        return pools.InlinePool() if self._processes == 0 else pools.LocalPool(self._processes, self._options.threads)

    def name(self, job: Job) -> str:
        return job.folder.relative_to(self.folder.path).as_posix()

    def submit(self, job: Job, attempt: int = 1) -> None:
        if (score := job.known_score()) is not None:
            self._ready.append((job, Outcome(score)))
            return
        key = next(self._keys)
        self._pending[key] = job, attempt
        self.pool.submit(key, functools.partial(job.carry_out, self._options, self.folder.pulse(key)))

    def outcomes(self) -> Iterator[tuple[Job, Outcome]]:
        """Each with a score or an error. More jobs may be submitted meanwhile."""
        while self._ready or self._pending:
            if self._is_signalled:
                raise _Signalled
            self.folder.require_in_place()
            if self._ready:
                yield self._ready.popleft()
            else:
                self.display.show({self.name(self._pending[key][0]): share for key, share in self._training().items()})
                self._mention_missing_workers()
                outcomes = self.pool.collect(_SECONDS_BETWEEN_LOOKS)
                for key in outcomes:
                    self.folder.pulse(key).unlink(missing_ok=True)
                for key, outcome in outcomes.items():
                    self._receive(*self._pending.pop(key), outcome)

    def _mention_missing_workers(self) -> None:
        """A cluster's may be on their way, so this is no error."""
        had_workers, self._has_workers = self._has_workers, self.pool.has_workers
        if had_workers and not self._has_workers:
            warnings.warn(f"{self._scheduler} has no workers. The study waits until one joins.", stacklevel=1)

    def _training(self) -> dict[int, float]:
        return {key: share for key, share in sorted(self.folder.shares_done().items()) if key in self._pending}

    def _receive(self, job: Job, attempt: int, outcome: Outcome | WorkerError) -> None:
        if isinstance(outcome, WorkerError):
            loss, outcome = str(outcome), Outcome()
        else:
            loss = "It was interrupted."
        for message in [each for each in outcome.warnings if each not in self._warned]:
            self._warned.add(message)
            warnings.warn(f"{self.name(job)}: {message}", stacklevel=1)
        if outcome.is_machines_fault and self._judges_runs:
            raise FileError(f"{self.name(job)}: {outcome.error} Once that is mended, start the same study again.")
        if outcome.score is not None or outcome.error is not None:
            self._ready.append((job, outcome))
        elif self._is_signalled:
            raise _Signalled
        elif attempt < MAX_ATTEMPTS:
            self.display.say(f"{self.name(job)}: {loss} It goes on from its last checkpoint.")
            self.submit(job, attempt + 1)
        else:
            self._ready.append((job, Outcome(error=f"{loss} That was the last of {MAX_ATTEMPTS} attempts.")))

    def _wind_down(self, kind: type[BaseException] | None, *_: object) -> None:
        training = set(self._training())
        self.folder.stop_runs()
        if training and kind and issubclass(kind, Exception) and self._processes != 0:
            self.display.say("Waiting for the live runs to checkpoint. Another Ctrl-C ends them at once.")
            with contextlib.suppress(WorkerError):
                while training and self.pool.has_workers:
                    training -= self.pool.collect(_SECONDS_BETWEEN_LOOKS).keys()
