"""A training run and its folder."""

import importlib.metadata
import itertools
import json
import os
import platform
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline import archive
from paceline.algorithms import ALGORITHMS
from paceline.envs import Envs, make_envs
from paceline.errors import EnvError, FileError, SettingError, suggest
from paceline.experiments import presets, values
from paceline.policies import recipes
from paceline.reporting.episodes import Episode, MonitorFile
from paceline.reporting.logger import CsvOutput
from paceline.training import Agent, Callback, OnPolicyAgent
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.settings import convert
from paceline.version import __version__

DEFAULT_STEPS = 100_000
_PARAMS_VERSION = 1
_STEPS_PER_LOG_ROW = 1000  # at least, for on-policy algorithms, whose rollouts may be a few steps long


@dataclass
class Run:
    """Everything that decides a run. `settings` are laid over the preset for the algorithm and env."""

    algorithm: str
    env: str
    steps: Any = None
    episodes: Any = None
    seed: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    use_preset: bool = True

    def __post_init__(self) -> None:
        name = re.sub(r"[-_]", "", self.algorithm.lower())
        if name not in ALGORITHMS:
            raise SettingError(f"There is no algorithm {self.algorithm!r}. {suggest(name, ALGORITHMS)}")
        self.algorithm = name
        self.preset = presets.find(name, self.env) if self.use_preset else {}
        self.settings = values.merge(self.preset, self.settings)
        preset_steps = self.settings.pop("steps", DEFAULT_STEPS)
        if self.steps is None and self.episodes is None:
            self.steps = preset_steps
        budget = Either(NONE, Whole(1))
        self.steps, self.episodes = convert("steps", self.steps, budget), convert("episodes", self.episodes, budget)
        seed = self.settings.pop("seed", None)
        self.seed = next(each for each in (self.seed, seed, secrets.randbelow(2**31)) if each is not None)

    def make_agent(self) -> Agent:
        settings = dict(self.settings)
        n_envs = convert("n_envs", settings.pop("n_envs", 1), Whole(1))
        policy, cls = settings.pop("policy", "MlpPolicy"), ALGORITHMS[self.algorithm]
        cls.Settings.create(cls.__name__, settings)  # a typo should not wait for the envs to be made
        return cls(policy, make_envs(self.env, n_envs, **self.env_kwargs), seed=self.seed, **settings)

    def new_folder(self, out: Path | None) -> Path:
        """Makes `out`, or else a numbered folder under `runs/`. It never takes one that holds anything."""
        stem = re.sub(r"[^\w.-]+", "-", f"{self.algorithm}-{self.env}")
        for folder in [out] if out else (Path("runs", f"{stem}-{number}") for number in itertools.count(1)):
            try:
                folder.mkdir(parents=True, exist_ok=bool(out))
                if not any(folder.iterdir()):
                    (folder / "params.json").touch(exist_ok=False)  # claims it against another process
                    return folder
            except FileExistsError:
                continue
        raise FileError(f"{out} already exists and isn't an empty folder. Choose another --out, or remove it first.")

    def train(self, agent: Agent, folder: Path, show_progress: bool = False) -> None:
        """Writes params.json, progress.csv and monitor.csv, and model.zip however training ends."""
        with archive.atomic_writer(folder / "params.json") as stream:
            stream.write(json.dumps(self._params(agent), indent=2, default=repr).encode() + b"\n")
        progress, monitor = CsvOutput(folder / "progress.csv"), MonitorFile(folder / "monitor.csv", self.env)
        agent.logger.outputs.append(progress)
        interval = agent.default_log_interval
        if isinstance(agent, OnPolicyAgent):
            interval = max(1, _STEPS_PER_LOG_ROW // agent.rollout.capacity)
        try:
            agent.learn(
                self.steps, _Monitor(monitor), interval, progress_bar=show_progress, total_episodes=self.episodes
            )
        finally:
            agent.logger.outputs.remove(progress)
            agent.save(folder / "model.zip")
            progress.close()
            monitor.close()

    def _params(self, agent: Agent) -> dict[str, Any]:
        versions = {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "numpy", "numba")}
        return {
            "format_version": _PARAMS_VERSION,
            "algorithm": self.algorithm,
            "env": self.env,
            "env_kwargs": self.env_kwargs,
            "steps": self.steps,
            "episodes": self.episodes,
            "policy": self.settings.get("policy", "MlpPolicy"),
            "n_envs": agent.n_envs,
            **vars(agent.settings),
            "versions": {"paceline": __version__, "python": platform.python_version(), **versions},
        }


class _Monitor(Callback):
    _only_reads = True

    def __init__(self, file: MonitorFile) -> None:
        self._file = file

    def on_episode_end(self, agent: Any, episode: Episode) -> None:
        self._file.write(episode)


def model_path(run_or_file: Path) -> Path:
    if not run_or_file.is_dir():
        return run_or_file
    if not (run_or_file / "model.zip").is_file():
        raise FileError(f"{run_or_file} holds no model.zip. Give a run's folder, or a model or policy file.")
    return run_or_file / "model.zip"


def env_for(file: os.PathLike[str], env: str | None, env_kwargs: dict[str, Any]) -> Envs:
    """The env that a model was trained on, unless `env` names another. `env_kwargs` are laid over its arguments."""
    if env is not None:
        return make_envs(env, **env_kwargs)
    with archive.reading(file, "model", "policy") as content:
        if not (recipe := content.get("env")):
            raise EnvError(f"{file} doesn't say how to make its env. Name one with --env.")
        env, saved = str(recipe["id"]), recipe["kwargs"]
        saved = recipes.decode({name: value for name, value in saved.items() if name not in env_kwargs})
    if ":" in env:  # Gymnasium would import the module before the colon
        raise EnvError(f"{file} names the env {env!r}, which would import a module. If you trust it, pass it to --env.")
    try:
        return make_envs(env, **saved | env_kwargs)
    except EnvError as error:
        raise EnvError(f"{error} If a module of yours registers it, add --allow MODULE.") from error
