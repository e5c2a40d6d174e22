"""How far training is, where it ends, and what is due when."""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from paceline.engine.driver.stages import Stopwatch
from paceline.engine.jit import Compiling
from paceline.reporting.episodes import Episode, Tally

_SECONDS_BETWEEN_READINGS = 0.02
"""About. Compiled code counts only steps, so the time is read after a number of steps that takes so long."""


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever of these totals comes first."""

    steps: float = math.inf
    episodes: float = math.inf
    seconds: float = math.inf


@dataclass
class RolloutProgress:
    """Where a rollout began, and how far it is."""

    first_step: int
    first_episode: int
    progress_remaining: float
    taken: int = 0
    """Steps of the whole batch of envs."""


class Clock(Tally):
    """It only counts. The sampler advances it, and the session acts on what it says."""

    def __init__(self, window: int | None, keeps_records: bool = True) -> None:
        super().__init__(recent=deque(maxlen=window), records=deque(maxlen=window if keeps_records else 0))
        self.n_updates = 0
        self.budget = Budget()
        self.rollout: RolloutProgress | None = None
        """The one that is under way."""
        self.stop_reason: str | None = None
        self.pause_at = math.inf
        """The sampler returns once `steps` has reached this."""
        self.alarms: dict[int, int] = {}
        """The step at which each is due."""
        self.timers: dict[int, float] = {}
        """The second at which each alarm that goes by the time is due."""
        self._reading, self._steps_between_readings = 0.0, 1
        """`seconds` as last read. Schedules and the budget go by this, so that they agree within an update."""
        self.time_sampling, self.time_in_envs, self.time_updating, self.time_in_hooks = (Stopwatch() for _ in range(4))
        """In this process. Sampling includes the envs' time, and none of the hooks'."""
        self._earlier_seconds = self._own_seconds = self._compiling_seconds = self._compiling_at_start = 0.0
        self._started_at: float | None = None

    @property
    def progress_remaining(self) -> float:
        budget = self.budget
        if self.steps >= budget.steps or self.is_cut_off:
            return 0.0
        return 1 - max(self.steps / budget.steps, self.episodes / budget.episodes, self._reading / budget.seconds)

    @property
    def is_cut_off(self) -> bool:
        """Whether the episodes or the time are spent. Unlike the steps, they don't wait for a rollout's end."""
        return self.episodes >= self.budget.episodes or self._reading >= self.budget.seconds

    @property
    def has_time_limit(self) -> bool:
        return self.budget.seconds < math.inf

    @property
    def is_paused(self) -> bool:
        if self.steps >= self.pause_at:
            return True
        return self._watches_time and self.seconds > self._reading + 4 * _SECONDS_BETWEEN_READINGS

    @property
    def _watches_time(self) -> bool:
        return self.has_time_limit or bool(self.timers)

    @property
    def is_running(self) -> bool:
        return self._started_at is not None

    @property
    def seconds_since_start(self) -> float:
        return 0.0 if self._started_at is None else time.perf_counter() - self._started_at

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + self.seconds_since_start

    @property
    def compiling_since_start(self) -> float:
        return Compiling.seconds - self._compiling_at_start if self.is_running else 0.0

    def rate(self, first_step: int) -> float:
        """Steps a second in this `learn`, without the time spent compiling."""
        return (self.steps - first_step) / max(self.seconds_since_start - self.compiling_since_start, 1e-9)

    def times(self) -> dict[str, float]:
        """Where the seconds of training in this process went."""
        envs = self.time_in_envs.seconds
        parts = {"env": envs, "acting": self.time_sampling.seconds - envs, "updates": self.time_updating.seconds}
        parts["callbacks"] = self.time_in_hooks.seconds
        return parts | {"other": max(0.0, self._own_seconds + self.seconds_since_start - sum(parts.values()))}

    def describe_times(self) -> str:
        times, compiling = self.times(), self._compiling_seconds + self.compiling_since_start
        total = sum(times.values())
        shares = ", ".join(f"{name} {seconds / (total or 1):.0%}" for name, seconds in times.items())
        among = f" These include {compiling:.0f} s of compiling." if compiling >= 1 else ""
        return f"Training took {total:.1f} s: {shares}.{among}"

    def start(self, budget: Budget) -> None:
        self.budget, self.stop_reason, self._started_at = budget, None, time.perf_counter()
        self._compiling_at_start, self._reading, self._steps_between_readings = Compiling.seconds, self.seconds, 1

    def finish(self) -> None:
        self._own_seconds += self.seconds_since_start
        self._compiling_seconds += self.compiling_since_start
        self._earlier_seconds, self._started_at, self.pause_at, self.alarms = self.seconds, None, math.inf, {}
        self.timers = {}

    def reset(self) -> None:
        """Counts from zero again, except for the updates."""
        self.steps, self.episodes, self._earlier_seconds, self.rollout = 0, 0, 0.0, None
        self._reading = 0.0
        self.recent.clear()
        self.records.clear()

    def pause(self) -> None:
        """Has the sampler return to the session after the current step."""
        if self.is_running:
            self.pause_at = 0

    def stop(self, reason: str) -> None:
        self.stop_reason = reason
        self.pause()

    def set_alarm(self, key: int, interval: int) -> None:
        self.alarms[key] = (self.steps // interval + 1) * interval

    def set_timer(self, key: int, seconds: float) -> None:
        self.timers[key] = (self.seconds // seconds + 1) * seconds

    def read_time(self) -> None:
        """Makes the timers that have run out due at this step."""
        if self._watches_time:
            before, self._reading, steps = self._reading, self.seconds, self._steps_between_readings
            fitting = steps * _SECONDS_BETWEEN_READINGS / max(self._reading - before, 1e-9)
            self._steps_between_readings = max(1, min(2 * steps, round(fitting)))
            self.alarms |= {key: self.steps for key, due in self.timers.items() if self._reading >= due}

    def run_to_next_alarm(self) -> None:
        self.pause_at = min(self.alarms.values(), default=math.inf)
        if self._watches_time:
            self.pause_at = min(self.pause_at, self.steps + self._steps_between_readings)
        if self.stop_reason:  # a signal or another thread may have set it meanwhile
            self.pause()

    def state_dict(self) -> dict[str, Any]:
        tally = {"steps": self.steps, "episodes": self.episodes, "recent": list(self.recent)}
        return {"tally": tally, "n_updates": self.n_updates, "budget": vars(self.budget), "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.episodes = state["tally"]["steps"], state["tally"]["episodes"]
        self.recent.extend(Episode(*episode) for episode in state["tally"]["recent"])
        self.n_updates, self.budget = int(state["n_updates"]), Budget(**state["budget"])
        self._earlier_seconds = self._reading = float(state["seconds"])
