"""The training loop of every algorithm: sample, update, and fire what is due."""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paceline import engine
from paceline.reporting.episodes import Episode, Tally
from paceline.training.callbacks import Callback, hook
from paceline.training.interrupts import deferred_signals

if TYPE_CHECKING:
    from paceline.training.agent import Agent

_TRAIN = "train/"
"""These values stay readable after they are written, as in SB3, which logs before its update."""


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever of these totals comes first."""

    steps: float = math.inf
    episodes: float = math.inf

    def remaining(self, tally: Tally) -> float:
        if tally.steps >= self.steps or tally.episodes >= self.episodes:
            return 0.0
        return 1 - max(tally.steps / self.steps, tally.episodes / self.episodes)


@dataclass
class RolloutProgress:
    """Where a rollout began, and how far it is."""

    first_step: int
    first_episode: int
    progress_remaining: float
    taken: int = 0
    """Steps of the whole batch of envs."""


class Loop:
    def __init__(self, agent: "Agent", callbacks: list[Callback], log_interval: int | None) -> None:
        self._agent, self.callbacks, self.log_interval = agent, callbacks, log_interval
        self._on_step = hook("on_step", callbacks, agent)
        self._on_uncopied_step = hook("_on_uncopied_step", callbacks, agent)
        self._on_episode_end = hook("on_episode_end", callbacks, agent)
        self.iterations = 0
        self._start_time, self._start_step = time.perf_counter(), agent.num_timesteps
        self._logged_step = agent.num_timesteps
        self._due = {each: self._next_multiple(each.interval) for each in callbacks if each.interval}
        self.is_sound = True
        """False while an update is under way, and if an exception cut one short."""
        self.in_step = self.has_finished = self._skips_update = False
        self.ending = contextlib.ExitStack()
        """Closed when training ends, however that is."""

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def run(self) -> None:
        agent = self._agent
        with deferred_signals(lambda: agent.stop("a signal")), self.ending:
            started: list[Callback] = []
            self.ending.callback(self._end, started)
            for callback in self.callbacks:
                callback.on_training_start(agent)
                started.append(callback)
            agent.sampler._on_episode_start = hook("on_episode_start", self.callbacks, agent)
            self._iterate()
            engine.verify_tapes(agent._captured_functions())
            engine.raise_failed_checks()
            self.has_finished = True

    def stop_at_once(self) -> None:
        """Like `Agent.stop`, but an update that this step makes due waits for the next `learn`."""
        self._skips_update = self._agent.team.size == 1  # the other ranks would wait for it
        self._agent.stop()

    def _end(self, started: list[Callback]) -> None:
        agent = self._agent
        agent.sampler._on_episode_start, agent.sampler._pause_at = None, math.inf
        with contextlib.ExitStack() as stack:  # each runs even if an earlier one raises
            for callback in reversed(started):
                stack.callback(callback.on_training_end, agent)
            if self.log_interval and agent.num_timesteps != self._logged_step:
                self.log()
            if agent.n_updates and self.has_finished:  # for whoever reads the logger afterwards
                self.record_training()
                agent.logger._mark_as_written(_TRAIN)

    def _iterate(self) -> None:
        agent, tally, budget, sampler = self._agent, self._agent._tally, self._agent.budget, self._agent.sampler
        names = "on_rollout_start", "on_rollout_end", "on_update_end"
        rollout_start, rollout_end, update_end = (hook(name, self.callbacks, agent) for name in names)
        on_step = self._after_step if self._on_step or self._on_uncopied_step else None
        on_episodes = self._after_step if self._on_episode_end or budget.episodes < math.inf else None
        logged = agent._log_count(0) // (self.log_interval or 1)
        sampler._pause_at = next_due = min(self._due.values(), default=math.inf)
        while (
            not agent.stop_reason
            and tally.episodes < budget.episodes
            and (tally.steps < budget.steps or agent._in_rollout)
        ):
            if not agent._in_rollout:
                if rollout_start:
                    rollout_start()
                agent._start_rollout()
            if agent._collect(on_step, on_episodes) and not self._skips_update:
                if rollout_end:
                    rollout_end()
                self.is_sound = False
                agent._finish_rollout()
                self.is_sound = True
                self.iterations += 1
                if update_end:
                    update_end()
                if self.log_interval and (count := agent._log_count(self.iterations) // self.log_interval) != logged:
                    logged = count
                    self.log()
            if tally.steps >= next_due:
                self._fire_intervals()
                sampler._pause_at = next_due = min(self._due.values())

    def _after_step(self, finished: list[Episode]) -> bool:
        agent = self._agent
        if self._on_step and len(step := agent.sampler.last_step()):
            self._on_step(step)
        if self._on_uncopied_step:
            self.in_step = True
            self._on_uncopied_step()
            self.in_step = False
        if finished:
            self.report_episodes(finished)
        return agent._tally.episodes >= agent.budget.episodes

    def report_episodes(self, finished: list[Episode]) -> None:
        if self._on_episode_end:
            for episode in finished:
                self._on_episode_end(episode)

    def _next_multiple(self, interval: int) -> int:
        return (self._agent.num_timesteps // interval + 1) * interval

    def _fire_intervals(self) -> None:
        for callback, due in self._due.items():
            if self._agent.num_timesteps >= due:
                self._due[callback] = self._next_multiple(callback.interval or 1)
                callback.on_interval(self._agent)

    def evaluated(self, results: dict[str, Any]) -> None:
        """An `Evaluator` has new results."""
        for callback in self.callbacks:
            callback.on_evaluation(self._agent, results)
        self._agent.logger.record("time/total_timesteps", self._agent.num_timesteps)
        self._agent.logger.dump(self._agent.num_timesteps, keep=_TRAIN)

    def record_training(self) -> None:
        """The means over the updates since this was last done."""
        for key, value in self._agent.train_statistics().items():
            self._agent.logger.record(_TRAIN + key, value)

    def log(self) -> None:
        agent, logger, sampler = self._agent, self._agent.logger, self._agent.sampler
        self._logged_step = agent.num_timesteps
        if not logger.outputs:
            if logger.name_to_value:
                logger.dump(keep=_TRAIN)
            return
        infos = defaultdict(list)
        while sampler.info_records:
            for key, value in sampler.info_records.popleft().values.items():
                infos[key].append(value)
        groups = {
            "time": {
                "total_timesteps": agent.num_timesteps,
                "episodes": agent._tally.episodes,
                "iterations": self.iterations,
                "time_elapsed": round(agent.seconds, 3),
                "fps": round((agent.num_timesteps - self._start_step) / self.seconds),
                "sampling_fps": round(sampler.steps_per_second),
            },
            "rollout": agent._tally.means() | agent.rollout_statistics(),
            "info": {key: statistics.fmean(values) for key, values in infos.items()},
        }
        for group, values in groups.items():
            for key, value in values.items():
                logger.record(f"{group}/{key}", value)
        self.record_training()
        logger.dump(agent.num_timesteps, keep=_TRAIN)
