"""A training run from names, and the files that it leaves."""

import hashlib
import itertools
import os
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline import archive
from paceline.algorithms import ALGORITHMS
from paceline.envs import Envs, atari
from paceline.errors import EnvError, FileError, SettingError, UnknownSettingError, suggest
from paceline.experiments import presets, values
from paceline.experiments.env_plan import EnvPlan
from paceline.policies import Policy, recipes
from paceline.training import Agent, Callback, OnPolicyAgent, RunFolder
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.settings import convert

DEFAULT_STEPS = 100_000
_OTHER_NAMES = {"ppolstm": "recurrentppo", "ppomask": "maskableppo"}
_STEPS_PER_LOG_ROW = 1000  # at least, for on-policy algorithms, whose rollouts may be a few steps long


def algorithm_named(text: str) -> str:
    """Its key in `ALGORITHMS`."""
    name = re.sub(r"[-_\s]", "", text.lower())
    name = _OTHER_NAMES.get(name, name)
    if name not in ALGORITHMS:
        raise SettingError(f"There is no algorithm {text!r}. {suggest(name, ALGORITHMS)}")
    return name


def require_known(algorithm: str, settings: Iterable[str], others: Iterable[str] = ()) -> None:
    """`others` are further keys that may have been meant."""
    cls = ALGORITHMS[algorithm]
    known = [*cls.Settings.kinds(), *EnvPlan.SETTINGS, "policy", "steps"]
    for name in sorted(set(settings) - set(known)):
        raise UnknownSettingError(f"{cls.__name__} has no setting {name!r}. {suggest(name, [*known, *others])}")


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
        self.algorithm = algorithm_named(self.algorithm)
        self.preset = presets.find(self.algorithm, self.env) if self.use_preset else {}
        self.settings = values.merge(self.preset, self.settings)
        preset_steps = self.settings.pop("steps", DEFAULT_STEPS)
        if self.steps is None and self.episodes is None:
            self.steps = preset_steps
        budget = Either(NONE, Whole(1))
        self.steps, self.episodes = convert("steps", self.steps, budget), convert("episodes", self.episodes, budget)
        seed = self.settings.pop("seed", None)
        self.seed = next(each for each in (self.seed, seed, secrets.randbelow(2**31)) if each is not None)

    def plan(self, **options: Any) -> EnvPlan:
        return EnvPlan.from_settings(self.env, self.settings, self.env_kwargs, **options)

    def make_agent(self, folder: Path | None = None, **env_options: Any) -> Agent:
        """`env_options` are those of `EnvPlan`. Nothing is written to `folder` before training starts."""
        self._plan, cls = self.plan(**env_options), ALGORITHMS[self.algorithm]
        settings = {name: value for name, value in self.settings.items() if name not in EnvPlan.SETTINGS}
        policy = settings.pop("policy", "MlpLstmPolicy" if self.algorithm == "recurrentppo" else "MlpPolicy")
        require_known(self.algorithm, settings)
        cls.Settings.create(cls.__name__, settings | {"seed": self.seed})  # a mistake should not wait for the envs
        return cls(policy, self._plan.make(folder), seed=self.seed, **settings)

    def unused_folder(self) -> Path:
        stem = re.sub(r"[^\w.-]+", "-", f"{self.algorithm}-{self.env}")
        return next(path for n in itertools.count(1) if not (path := Path("runs", f"{stem}-{n}")).exists())

    def train(self, agent: Agent, folder: RunFolder, callbacks: list[Callback], show_progress: bool = False) -> None:
        folder.notes = {"env": self._plan.options()}
        interval = agent.default_log_interval
        if isinstance(agent, OnPolicyAgent):
            interval = max(1, _STEPS_PER_LOG_ROW // agent.rollout.capacity)
        try:
            agent.learn(
                self.steps, [*callbacks, folder], interval, progress_bar=show_progress, total_episodes=self.episodes
            )
        finally:
            agent.sampler.envs.close()


def model_path(run_or_file: Path) -> Path:
    if not run_or_file.is_dir():
        return run_or_file
    if not (run_or_file / "model.zip").is_file():
        raise FileError(f"{run_or_file} holds no model.zip. Give a run's folder, or a model or policy file.")
    return run_or_file / "model.zip"


def model_label(file: Path, policy: Policy) -> str:
    """The file's name and a digest of its weights, so that results from before and after more training stay apart."""
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in policy.state_dict().values()))
    return f"{file.stem} {digest.hexdigest()[:6]}"


def plan_for(file: os.PathLike[str], env: str | None, env_kwargs: dict[str, Any]) -> EnvPlan:
    """The env that a model was trained on. `env_kwargs` are laid over its arguments.

    `env` names another one, which gets only `env_kwargs`, and the same wrappers. If the file doesn't
    tell those, an Atari game gets the standard ones.
    """
    with archive.reading(file, "model", "policy", "checkpoint") as content:
        recipe = content.get("env")
        if env is not None:
            is_game = atari.is_atari(env) and "obs_type" not in env_kwargs
            usual = atari.STANDARD if is_game else None
            return EnvPlan(env, env_kwargs, recipes.decode(recipe.get("wrappers")) if recipe else usual)
        if not recipe:
            raise EnvError(f"{file} doesn't say how to make its env. Name one with --env.")
        return EnvPlan.from_file(recipe, env_kwargs)


def env_for(file: os.PathLike[str], env: str | None, env_kwargs: dict[str, Any]) -> Envs:
    return plan_for(file, env, env_kwargs).make()
