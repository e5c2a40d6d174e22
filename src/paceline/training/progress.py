"""Shows how training is going: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from typing import Any

from paceline.training.callbacks import Callback

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LINES = 30


class Progress(Callback):
    def on_training_start(self, agent: Any) -> None:
        self._start = self._shown_at = time.perf_counter()
        self._first_step, self._shown_step, self._tenths = agent.num_timesteps, -1, 0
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

    def on_update_end(self, agent: Any) -> None:
        waited = time.perf_counter() - self._shown_at
        if waited > _SECONDS_BETWEEN_REDRAWS:
            tenths = int(10 * (1 - agent.progress_remaining))
            if self._bar or waited > _SECONDS_BETWEEN_LINES or self._tenths < tenths < 10:
                self._tenths = tenths
                self._show(agent)

    def on_episode_end(self, agent: Any, episode: Any) -> None:
        self.on_update_end(agent)

    def on_training_end(self, agent: Any) -> None:
        if agent.num_timesteps not in (self._shown_step, self._first_step):
            self._show(agent)
        if self._bar:
            self._bar.stop()

    def _show(self, agent: Any) -> None:
        self._shown_at, self._shown_step = time.perf_counter(), agent.num_timesteps
        rate = (agent.num_timesteps - self._first_step) / (self._shown_at - self._start)
        mean = agent._tally.means().get("ep_rew_mean")
        text = f"{agent.num_timesteps:,} steps  return {'-' if mean is None else f'{mean:.1f}'}  {rate:,.0f} steps/s"
        done = 1 - agent.progress_remaining
        if self._bar:
            self._bar.update(self._task, completed=done, description=text, refresh=True)
        else:
            print(f"{done:4.0%}  {text}", file=sys.stderr, flush=True)
