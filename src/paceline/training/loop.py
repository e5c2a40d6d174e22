"""The training loop of every algorithm: sample, update, and fire what is due."""

import math
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline import engine
from paceline.reporting.episodes import Episode, Tally
from paceline.training.callbacks import Callback, hook
from paceline.training.interrupts import Interrupts

if TYPE_CHECKING:
    from paceline.training.agent import Agent


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever of these totals comes first."""

    steps: float = math.inf
    episodes: float = math.inf

    def remaining(self, tally: Tally) -> float:
        if tally.steps >= self.steps or tally.episodes >= self.episodes:
            return 0.0
        return 1 - max(tally.steps / self.steps, tally.episodes / self.episodes)


class Loop:
    def __init__(self, agent: "Agent", callbacks: list[Callback], log_interval: int | None) -> None:
        self._agent, self._callbacks, self._log_interval = agent, callbacks, log_interval
        self._on_step = hook("on_step", callbacks, agent)
        self._on_episode_end = hook("on_episode_end", callbacks, agent)
        self._iterations = 0
        self._start_time, self._start_step = time.perf_counter(), agent.num_timesteps
        self._logged_step = agent.num_timesteps

    def run(self) -> None:
        agent, started = self._agent, []
        try:
            for callback in self._callbacks:
                callback.on_training_start(agent)
                started.append(callback)
            with Interrupts() as interrupts, engine.steady():
                self._iterate(interrupts)
        finally:
            if self._log_interval and agent.num_timesteps != self._logged_step:
                self._log()
            for callback in started:
                callback.on_training_end(agent)

    def _iterate(self, interrupts: Interrupts) -> None:
        agent, tally, budget = self._agent, self._agent.tally, self._agent.budget
        names = "on_rollout_start", "on_rollout_end", "on_update_end"
        rollout_start, rollout_end, update_end = (hook(name, self._callbacks, agent) for name in names)
        on_step = self._after_step if self._on_step else None
        on_episodes = self._after_step if self._on_episode_end or budget.episodes < math.inf else None
        logged = agent.log_count(0) // (self._log_interval or 1)
        while tally.steps < budget.steps and tally.episodes < budget.episodes and not agent.is_stopping:
            if rollout_start:
                rollout_start()
            if not agent.collect(on_step, on_episodes):
                break
            if rollout_end:
                rollout_end()
            if agent.is_stopping:
                break
            interrupts.hold()
            agent.train()
            interrupts.release()
            self._iterations += 1
            if update_end:
                update_end()
            if self._log_interval and (due := agent.log_count(self._iterations) // self._log_interval) != logged:
                logged = due
                self._log()

    def _after_step(self, finished: list[Episode]) -> bool:
        agent = self._agent
        if self._on_step and len(step := agent.sampler.last_step()):
            self._on_step(step)
        if self._on_episode_end:
            for episode in finished:
                self._on_episode_end(episode)
        return agent.is_stopping or agent.tally.episodes >= agent.budget.episodes

    def _log(self) -> None:
        agent, logger, sampler = self._agent, self._agent.logger, self._agent.sampler
        self._logged_step = agent.num_timesteps
        if not logger.outputs:
            return
        seconds = time.perf_counter() - self._start_time
        infos = defaultdict(list)
        while sampler.info_records:
            for key, value in sampler.info_records.popleft().values.items():
                infos[key].append(value)
        groups = {
            "time": {
                "total_timesteps": agent.num_timesteps,
                "episodes": agent.tally.episodes,
                "iterations": self._iterations,
                "time_elapsed": round(seconds, 3),
                "fps": round((agent.num_timesteps - self._start_step) / seconds),
                "sampling_fps": round(sampler.steps_per_second),
            },
            "rollout": agent.tally.means() | agent.rollout_statistics(),
            "train": agent.train_statistics(),
            "info": {key: statistics.fmean(values) for key, values in infos.items()},
        }
        for group, values in groups.items():
            for key, value in values.items():
                logger.record(f"{group}/{key}", value)
        logger.dump(agent.num_timesteps)
