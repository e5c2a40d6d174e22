"""Shows how training is going: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from typing import Any

from paceline.training.callbacks.base import Callback
from paceline.training.clock import Clock
from paceline.training.parts import AgentLike, parts_of

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LINES = 30


class Progress(Callback[AgentLike]):
    def on_training_start(self, agent: AgentLike) -> None:
        self._shown_at = time.perf_counter()
        self._first_step, self._shown_step, self._tenths = parts_of(agent).clock.steps, -1, 0
        self._bar = None
        if sys.stderr.isatty():
            from rich import console, progress

            columns = (
                progress.BarColumn(None),
                progress.TaskProgressColumn(),
                "{task.description}",
                progress.TimeRemainingColumn(),
            )
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), auto_refresh=False, expand=True
            )
            self._task = self._bar.add_task("starting", total=1)
            self._bar.start()

    def on_update_end(self, agent: AgentLike) -> None:
        waited = time.perf_counter() - self._shown_at
        if waited > _SECONDS_BETWEEN_REDRAWS:
            tenths = int(10 * (1 - parts_of(agent).clock.progress_remaining))
            if self._bar or waited > _SECONDS_BETWEEN_LINES or self._tenths < tenths < 10:
                self._tenths = tenths
                self._show(parts_of(agent).clock)

    def on_episode_end(self, agent: AgentLike, episode: Any) -> None:
        self.on_update_end(agent)

    def on_training_end(self, agent: AgentLike) -> None:
        if parts_of(agent).clock.steps not in (self._shown_step, self._first_step):
            self._show(parts_of(agent).clock)
        if self._bar:
            self._bar.stop()

    def _show(self, clock: Clock) -> None:
        self._shown_at, self._shown_step = time.perf_counter(), clock.steps
        rate, mean = clock.rate(self._first_step), clock.means().get("ep_rew_mean")
        text = f"{clock.steps:,} steps  return {'-' if mean is None else f'{mean:.1f}'}  {rate:,.0f} steps/s"
        done = 1 - clock.progress_remaining
        if self._bar:
            self._bar.update(self._task, completed=done, description=text, refresh=True)
        else:
            print(f"{done:4.0%}  {text}", file=sys.stderr, flush=True)
