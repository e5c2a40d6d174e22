"""Our Monitor, with SB3's arguments and methods."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from paceline.archive import atomic_writer
from paceline.errors import EnvError, SettingError
from paceline.reporting import monitor
from paceline.reporting.monitor import EpisodeColumns, start_time
from paceline.reporting.tables import Table
from paceline.reporting.tables.dialect import cell_of, line_of

EXTENSION = "monitor.csv"


class ResultsWriter:
    """Writes `<filename>.monitor.csv`, or `monitor.csv` in a folder. A file that is continued keeps its header."""

    def __init__(
        self,
        filename: str | os.PathLike[str] = "",
        header: dict[str, Any] | None = None,
        extra_keys: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        path = Path(filename)
        if not path.name.endswith(EXTENSION):
            path = path / EXTENSION if path.is_dir() else Path(f"{path}.{EXTENSION}")
        self._keys = list(dict.fromkeys(["r", "l", "t", *extra_keys]))
        if override_existing or not path.exists():
            with atomic_writer(path) as stream:  # Monitors that share a file can follow one that is replaced
                stream.write(f"#{json.dumps(header or {})}\n".encode() + line_of(map(cell_of, self._keys)))
        self._table = Table(path)
        start = (header or {}).get("t_start", 0)
        self._delay = start - start_time(path, start)

    def write_row(self, epinfo: dict[str, Any]) -> None:
        row = {key: epinfo.get(key) for key in self._keys}
        self._table.append(row | {"t": round(epinfo["t"] + self._delay, 6)})

    def close(self) -> None:
        self._table.close()


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class Monitor(monitor.Monitor):
    """Puts each episode's return, length and time in `info["episode"]`, and in a file if there is a `filename`.

    `info_keywords` are copied from an episode's last info, and `reset_keywords` from its reset's arguments.
    """

    EXT = EXTENSION
    allow_early_resets = _demands_reset = True
    reset_keywords: Sequence[str] = ()
    results_writer: ResultsWriter | None = None

    def __init__(
        self,
        env: gym.Env,
        filename: str | os.PathLike[str] | None = None,
        allow_early_resets: bool = True,
        reset_keywords: Sequence[str] = (),
        info_keywords: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise EnvError(f"Monitor wraps a gymnasium.Env, not {env!r:.100}. For a VecEnv, use VecMonitor.")
        if isinstance(info_keywords, str) or isinstance(reset_keywords, str):
            raise SettingError("Monitor's keywords are a tuple of names. One name needs a comma: ('name',).")
        super().__init__(env, None, info_keywords)
        self.episodes, self.allow_early_resets, self.reset_keywords = (
            EpisodeColumns(),
            allow_early_resets,
            reset_keywords,
        )
        if filename is not None:
            header = {"t_start": self.t_start, "env_id": str(env.spec and env.spec.id)}
            self.results_writer = ResultsWriter(filename, header, [*reset_keywords, *info_keywords], override_existing)

    def reset(self, **arguments: Any) -> Any:
        if not (self._is_over or self.allow_early_resets):
            raise RuntimeError("The env was reset in mid-episode, and its Monitor has allow_early_resets=False.")
        if missing := [key for key in self.reset_keywords if arguments.get(key) is None]:
            raise EnvError(f"reset needs the argument {missing[0]}, which is among the Monitor's reset_keywords.")
        self._reset_arguments = {key: arguments[key] for key in self.reset_keywords}
        return super().reset(**arguments)

    def _further_values(self, info: dict[str, Any]) -> dict[str, Any]:
        return keywords_from(info, self._keywords) | getattr(self, "_reset_arguments", {})

    def _write(self, row: dict[str, Any]) -> None:
        if self.results_writer:
            self.results_writer.write_row(row)

    def close(self) -> None:
        super().close()
        if self.results_writer:
            self.results_writer.close()

    def get_total_steps(self) -> int:
        return self._earlier_steps + self._length

    def get_episode_rewards(self) -> list[float]:
        return self.episodes.columns["r"].tolist()

    def get_episode_lengths(self) -> list[int]:
        return self.episodes.columns["l"].tolist()

    def get_episode_times(self) -> list[float]:
        return self.episodes.columns["t"].tolist()

    total_steps = property(get_total_steps)
    episode_returns = property(get_episode_rewards)
    episode_lengths = property(get_episode_lengths)
    episode_times = property(get_episode_times)
    t_start, needs_reset, info_keywords = _alias("_start"), _alias("_is_over"), _alias("_keywords")


def promote(env: gym.Env) -> None:
    """If `env` is the Monitor that an agent put around a bare env, it becomes SB3's, and keeps its history."""
    if env.__class__ is monitor.Monitor and isinstance(env.episodes, EpisodeColumns):
        env.__class__ = Monitor


def keywords_from(info: dict[str, Any], keywords: Sequence[str]) -> dict[str, Any]:
    if missing := [key for key in keywords if key not in info]:
        raise EnvError(f"info_keywords has {missing[0]!r}, but the episode's last info has only {list(info)}.")
    return {key: info[key] for key in keywords}
