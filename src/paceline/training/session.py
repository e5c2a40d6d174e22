"""One call of `learn`, the same for every algorithm: sample, update, and fire what is due."""

import contextlib
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from paceline import engine
from paceline.reporting.episodes import Episode
from paceline.reporting.logger import mark_as_written
from paceline.training.callbacks.base import Callback, LiveCallback, listeners
from paceline.training.feeds.base import Feed
from paceline.training.interrupts import deferred_signals
from paceline.training.log import TRAIN, Log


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
        self.folder: Path | None = None
        """The run's, if it has one."""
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
        self._on_episode_end = self._hook("on_episode_end")

    def _hook(self, name: str) -> Callable[..., None] | None:
        """One function that calls the hook `name` of all callbacks that have it, or None if none does."""
        agent, methods = self._agent, [getattr(each, name) for each in listeners(name, self.callbacks)]

        def call(*args: Any) -> None:
            for method in methods:
                method(agent, *args)

        return call if methods else None

    def run(self) -> None:
        for key, callback in enumerate(self.callbacks):
            if callback.interval:
                self._clock.set_alarm(key, callback.interval)
        with deferred_signals(lambda: self._agent.stop("a signal")), self.ending:
            started: list[Callback] = []
            self.ending.callback(self._end, started)
            for callback in self.callbacks:
                callback.on_training_start(self._agent)
                started.append(callback)
            self._feed.sampler.on_episode_start = self._hook("on_episode_start")
            self._iterate()
            engine.verify_tapes(self._feed.captured_functions())
            engine.raise_failed_checks()
            self.has_finished = True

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

    def _iterate(self) -> None:
        feed, clock = self._feed, self._clock
        rollout_start, rollout_end, update_end = map(
            self._hook, ("on_rollout_start", "on_rollout_end", "on_update_end")
        )
        on_step = self._after_step if self._on_step else None
        on_episodes = self._after_episodes if self._on_episode_end or clock.budget.episodes < math.inf else None
        logged = feed.log_count(0) // (self.log_interval or 1)
        clock.run_to_next_alarm()
        while (
            not clock.stop_reason
            and clock.episodes < clock.budget.episodes
            and (clock.steps < clock.budget.steps or clock.rollout)
        ):
            if clock.rollout is None:
                if rollout_start:
                    rollout_start()
                feed.start_rollout()
            if feed.collect(on_step, on_episodes) and not self._skips_update:
                if rollout_end:
                    rollout_end()
                self.is_sound = False
                feed.finish_rollout()
                self.is_sound = True
                self.iterations += 1
                if update_end:
                    update_end()
                if self.log_interval and (count := feed.log_count(self.iterations) // self.log_interval) != logged:
                    logged = count
                    self.write_row()
            if clock.steps >= clock.pause_at:
                self._fire_alarms()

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
        for key, due in clock.alarms.items():
            if clock.steps >= due:
                clock.set_alarm(key, self.callbacks[key].interval or 1)
                self.callbacks[key].on_interval(self._agent)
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
            "fps": round((clock.steps - self._first_step) / clock.seconds_since_start),
            "sampling_fps": round(sampler.steps_per_second),
        }
        log.record("time/", times)
        log.record("rollout/", clock.means() | self._agent.rollout_statistics())
        log.record("info/", {key: statistics.fmean(values) for key, values in infos.items()})
        self.record_training()
        log.dump(clock.steps)
