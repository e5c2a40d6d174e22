"""One call of `learn`, the same for every algorithm: sample, update, and fire what is due."""

import contextlib
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from paceline import archive, engine
from paceline.engine.driver import Routine
from paceline.engine.driver.stages import Watch, assign, attributes, increment
from paceline.reporting.episodes import Episode, mean
from paceline.reporting.logger import mark_as_written
from paceline.training.callbacks.base import Callback, LiveCallback, QuietCallback, listeners
from paceline.training.feeds.base import Feed
from paceline.training.interrupts import deferred_signals
from paceline.training.learning import footprint
from paceline.training.log import TRAIN, Log
from paceline.training.sampling.sampler import Listener

_CYCLES_BETWEEN_COMPOSING = 16
"""Putting the driver's stages together takes as long as several short rollouts, so it mustn't be done often."""


class Trainee(Protocol):
    """What a session asks of the agent, which it also hands to the callbacks."""

    def stop(self, reason: str = ...) -> None: ...

    def rollout_statistics(self) -> dict[str, float]: ...

    def train_statistics(self) -> dict[str, float]: ...


class Session:
    def __init__(
        self, agent: Trainee, feed: Feed, log: Log, callbacks: list[Callback], log_interval: int | None
    ) -> None:
        self._agent, self._feed, self._clock, self._log = agent, feed, feed.clock, log
        self.callbacks, self.log_interval = callbacks, log_interval
        self.iterations = 0
        self.is_sound = True
        """False while an update is under way, and if an exception cut one short."""
        self.in_step = self.has_finished = False
        self.failure: BaseException | None = None
        self.has_env_failed = self._has_hook_failed = False
        self.conclusion: str | None = None
        """The rule that has ended the run for good, unlike a stop that only pauses it."""
        self.folder: Path | None = None
        """The run's, if it has one."""
        self.require_folder: Callable[[], None] = lambda: None
        """Raises if that folder has been moved."""
        self.evaluator: dict[str, Any] | None = None
        """What a resumed run would make its `Evaluator` from."""
        self.before_envs_move: list[Callable[[], None]] = []
        """Called if an evaluation is about to step the training envs."""
        self.ending = contextlib.ExitStack()
        """Closed when training ends, however that is."""
        self._first_step = self._logged_step = self._clock.steps
        self._skips_update = False
        stepping = listeners("on_step", callbacks)
        self._on_step = self._hook("on_step")
        self._copies_steps = not all(isinstance(each, LiveCallback) for each in stepping)
        self._on_episode_end, self._on_update_end = map(self._hook, ("on_episode_end", "on_update_end"))
        self._cycle: Routine | None = None
        self._compose_at = _CYCLES_BETWEEN_COMPOSING

    def _hook(self, name: str) -> Callable[..., None] | None:
        """One function that calls the hook `name` of all callbacks that have it, or None if none does."""
        agent, methods = self._agent, [getattr(each, name) for each in listeners(name, self.callbacks)]

        def call(*args: Any) -> None:
            start = time.perf_counter_ns()
            try:
                for method in methods:
                    method(agent, *args)
            except BaseException:
                self._has_hook_failed = True
                raise
            self._clock.time_in_hooks.add_since(start)

        return call if methods else None

    def run(self) -> None:
        footprint.require_feasible_update(self._feed.learner, self._feed.n_envs)
        self._set_alarms()
        with deferred_signals(lambda: self._agent.stop("a signal")), self.ending:
            started: list[Callback] = []
            self.ending.callback(self._end, started)
            try:
                for callback in self.callbacks:
                    callback.on_training_start(self._agent)
                    started.append(callback)
                self._feed.sampler.on_episode_start = self._hook("on_episode_start")
                with footprint.explaining_lack_of_memory():
                    self._iterate()
                self._announce_time_up()
                engine.verify_tapes(self._feed.captured_functions())
                engine.raise_failed_checks()
            except BaseException as error:
                self.failure = error
                raise
            self.has_finished = True

    def _set_alarms(self) -> None:
        for key in range(len(self.callbacks)):
            self._set_alarm(key)

    def _set_alarm(self, key: int) -> None:
        callback = self.callbacks[key]
        self._clock.alarms.pop(key, None)
        self._clock.timers.pop(key, None)
        if callback.interval:
            self._clock.set_alarm(key, callback.interval)
        if callback.interval_seconds:
            self._clock.set_timer(key, callback.interval_seconds)

    def _announce_time_up(self) -> None:
        if self._clock.has_time_limit and not self._clock.stop_reason and (hook := self._hook("on_time_up")):
            hook()

    def conclude(self, reason: str) -> None:
        self.conclusion = reason
        self._agent.stop(reason)

    def wake(self, callback: Callback) -> None:
        """Calls its `on_interval` once all that is due at this step has been done."""
        self._clock.alarms[self.callbacks.index(callback)] = self._clock.steps
        self._clock.pause()

    def state_dict(self, saver: Callback) -> dict[str, Any]:
        """An exception may have kept callbacks other than the `saver` from an `on_interval` that is due."""
        due = [self.callbacks[key] for key, step in self._clock.alarms.items() if step <= self._clock.steps]
        names = [type(each).__qualname__ for each in due if each is not saver]
        counts = {"iterations": self.iterations, "logged_step": self._logged_step}
        return counts | {
            "conclusion": self.conclusion,
            "due": names,
            "metrics": self._feed.learner.metrics.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iterations, self._logged_step = state["iterations"], state["logged_step"]
        self._feed.learner.metrics.load_state_dict(state["metrics"])
        for callback in self.callbacks:
            if type(callback).__qualname__ in state["due"]:
                self.wake(callback)
        if state["conclusion"]:
            self.conclude(state["conclusion"])

    def stop_at_once(self) -> None:
        """Like `Agent.stop`, but an update that this step makes due waits for the next `learn`."""
        self._skips_update = self._feed.learner.team.size == 1  # the other ranks would wait for it
        self._agent.stop()

    def _end(self, started: list[Callback]) -> None:
        self._feed.sampler.on_episode_start, self._clock.pause_at = None, math.inf
        with contextlib.ExitStack() as stack:  # each runs even if an earlier one raises
            for callback in reversed(started):
                stack.callback(callback.on_training_end, self._agent)
            if self.log_interval and self._clock.steps != self._logged_step:
                self.write_row()
            if self._clock.n_updates and self.has_finished:  # for whoever reads the logger afterwards
                self.record_training()
                values = self._log.logger.name_to_value
                mark_as_written(self._log.logger, {key: values[key] for key in values if key.startswith(TRAIN)})

    def goes_on(self) -> bool:
        clock = self._clock
        has_steps_left = clock.steps < clock.budget.steps or clock.rollout is not None
        return not clock.stop_reason and not clock.is_cut_off and has_steps_left

    def _iterate(self) -> None:
        feed, clock = self._feed, self._clock
        rollout_start, rollout_end = map(self._hook, ("on_rollout_start", "on_rollout_end"))
        on_step, on_episodes = self._listeners()
        can_drive = not (rollout_start or rollout_end or on_step) and clock.budget.episodes == math.inf
        self._logged_count = feed.log_count(self.iterations) // (self.log_interval or 1)
        if clock.rollout is None:  # a resumed run may owe an evaluation, even at its last step
            self._fire_alarms()
        clock.run_to_next_alarm()
        while self.goes_on():
            if not (can_drive and clock.rollout is None and self._drive(on_episodes)):
                if clock.rollout is None:
                    if rollout_start:
                        rollout_start()
                    feed.start_rollout()
                if self._collect(on_step, on_episodes):
                    if rollout_end:
                        rollout_end()
                    self._run_update(feed.finish_rollout)
                    self.iterations += 1
                    self._after_update()
            if clock.is_paused:
                self._fire_alarms()

    def _listeners(self) -> tuple[Listener, Listener]:
        """For each step, and for each that ends an episode. None where nothing would happen."""
        hears_episodes = self._on_episode_end or self._clock.budget.episodes < math.inf
        return self._after_step if self._on_step else None, self._after_episodes if hears_episodes else None

    def _collect(self, on_step: Listener, on_episodes: Listener) -> bool:
        """Gives whether the rollout is complete, and is to be learned from now."""
        try:
            return self._feed.collect(on_step, on_episodes) and not self._skips_update
        except Exception as error:
            self._note_env_failure(error)
            raise

    def _run_update(self, update: Callable[[], None]) -> None:
        self.is_sound, start = False, time.perf_counter_ns()
        update()
        self._clock.time_updating.add_since(start)
        self.is_sound = True

    def _note_env_failure(self, error: Exception) -> None:
        self.has_env_failed = not (self._has_hook_failed or archive.is_disk_fault(error))

    def _after_update(self) -> None:
        if self._on_update_end:
            self._on_update_end()
        if (
            self.log_interval
            and (count := self._feed.log_count(self.iterations) // self.log_interval) != self._logged_count
        ):
            self._logged_count = count
            self.write_row()

    def _drive(self, on_episodes: Listener) -> bool:
        """Has the driver do what the loop above does, up to a pause or a change. Gives whether it got anywhere."""
        if self._cycle is None:
            if self.iterations < self._compose_at:
                return False
            self._compose_at, self._cycle = self.iterations + _CYCLES_BETWEEN_COMPOSING, self._compose()
            if self._cycle is None:
                return False
        clock, sampler, steps = self._clock, self._feed.sampler, self._clock.steps
        try:
            with sampler.listening(on_episodes):
                self._cycle.repeat(sys.maxsize)
        except Exception as error:
            if sampler.needs_reset and self.is_sound:
                self._note_env_failure(error)
            raise
        if clock.steps == steps and clock.rollout is None:
            self._cycle = None
        return self._cycle is not None

    def _compose(self) -> Routine | None:
        if not (cycle := self._feed.cycle()):
            return None
        is_heard = self._log.has_readers or not all(isinstance(each, QuietCallback) for each in self.callbacks)
        return Routine(
            [
                Watch(attributes(self._log, "logger")).stage(),
                *cycle.sampling,
                assign(self, "is_sound", False),
                *self._clock.time_updating.around(*cycle.learning),
                assign(self, "is_sound", True),
                increment(self, "iterations"),
                is_heard and self._after_update,
            ]
        )

    def _after_step(self, finished: list[Episode]) -> bool:
        """Gives whether to stop sampling."""
        step = self._feed.sampler.last_step() if self._copies_steps else None
        if self._on_step and (step is None or len(step)):
            self.in_step = True
            self._on_step(step)
            self.in_step = False
        return self._after_episodes(finished) if finished else False

    def _after_episodes(self, finished: list[Episode]) -> bool:
        if self._on_episode_end:
            for episode in finished:
                self._on_episode_end(episode)
        return self._clock.episodes >= self._clock.budget.episodes

    def _fire_alarms(self) -> None:
        clock = self._clock
        clock.read_time()
        for key in sorted(key for key, due in clock.alarms.items() if clock.steps >= due):
            start = time.perf_counter_ns()
            self.callbacks[key].on_interval(self._agent)
            clock.time_in_hooks.add_since(start)
            self._set_alarm(key)
        clock.run_to_next_alarm()

    def report_evaluation(self, results: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback.on_evaluation(self._agent, results)
        self._log.record("time/", {"total_timesteps": self._clock.steps})
        self._log.dump(self._clock.steps)

    def record_training(self) -> None:
        """Records the means over the updates since this was last done."""
        self._log.record(TRAIN, self._agent.train_statistics())

    def write_row(self) -> None:
        clock, log, sampler = self._clock, self._log, self._feed.sampler
        self._logged_step = clock.steps
        if not log.has_readers:
            if log.logger.name_to_value:
                log.dump(clock.steps)
            return
        infos = defaultdict(list)
        while sampler.info_records:
            for key, value in sampler.info_records.popleft().values.items():
                infos[key].append(value)
        times = {
            "total_timesteps": clock.steps,
            "episodes": clock.episodes,
            "iterations": self.iterations,
            "time_elapsed": round(clock.seconds, 3),
            "fps": round(clock.rate(self._first_step)),
            "sampling_fps": round(sampler.steps_per_second),
        }
        log.record("time/", times | {f"{name}_seconds": round(x, 3) for name, x in clock.times().items()})
        log.record("rollout/", clock.means() | self._agent.rollout_statistics())
        log.record("", sampler.envs.company.statistics())
        log.record("info/", {key: mean(values) for key, values in infos.items()})
        self.record_training()
        log.dump(clock.steps)
