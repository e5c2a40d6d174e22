"""Shows how a study is going: bars on a terminal, and plain lines anywhere else."""

import math
import sys
import time
from typing import Any

from paceline.reporting.report.text import printable

_MAX_BARS = 16
_SECONDS_BETWEEN_LINES = 30


class Display:
    """`done` and `total` count the `units`."""

    def __init__(self, is_shown: bool) -> None:
        self.units, self.done, self.total = "runs", 0, 0
        self._is_shown, self._said_at = is_shown, time.monotonic()
        self._bars: Any = None
        self._rows: dict[str, Any] = {}
        if is_shown and sys.stderr.isatty():
            from rich import console, progress

            label = progress.TextColumn("{task.description}", markup=False)
            columns = progress.BarColumn(None), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
            terminal = console.Console(stderr=True, markup=False, emoji=False, highlight=False)
            self._bars = progress.Progress(
                label, *columns, console=terminal, auto_refresh=False, expand=True, transient=True
            )
            self._overall = self._bars.add_task("starting", total=None)
            self._bars.start()

    def say(self, text: str) -> None:
        self._said_at = time.monotonic()
        if self._bars:
            self._bars.console.print(printable(text), soft_wrap=True)
        elif self._is_shown:
            print(printable(text), file=sys.stderr, flush=True)

    def count(self, text: str) -> None:
        """One more is done."""
        self.done += 1
        self.say(f"[{self.done}/{self.total}] {text}")

    def show(self, shares_done: dict[str, float]) -> None:
        summary = f"{self.done} of {self.total} {self.units} done, {len(shares_done)} training"
        if not self._bars:
            if time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES:
                self.say(summary)
            return
        for name in self._rows.keys() - shares_done.keys():
            self._bars.remove_task(self._rows.pop(name))
        for name, share in shares_done.items():
            if name not in self._rows and len(self._rows) < _MAX_BARS:
                self._rows[name] = self._bars.add_task(f"  {printable(name)}", total=1)
            if name in self._rows and not math.isnan(share):
                self._bars.update(self._rows[name], completed=share)
        self._bars.update(self._overall, description=summary, completed=self.done, total=self.total, refresh=True)

    def close(self) -> None:
        if self._bars:
            self._bars.stop()
