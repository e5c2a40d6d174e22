"""A training run from names, and the files that it leaves."""

import hashlib
import itertools
import os
import re
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline import archive
from paceline.algorithms import ALGORITHMS
from paceline.envs import Envs, make_envs
from paceline.errors import EnvError, FileError, SettingError, suggest
from paceline.experiments import presets, values
from paceline.experiments.env_plan import EnvPlan
from paceline.policies import Policy
from paceline.training import Agent, Callback, OnPolicyAgent, RunFolder
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.settings import convert

DEFAULT_STEPS = 100_000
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

    def make_agent(self, **env_options: Any) -> Agent:
        """`env_options` are those of `EnvPlan`."""
        settings = dict(self.settings)
        self.plan = EnvPlan(self.env, self.env_kwargs, settings.pop("n_envs", 1), **env_options)
        policy, cls = settings.pop("policy", "MlpPolicy"), ALGORITHMS[self.algorithm]
        cls.Settings.create(cls.__name__, settings | {"seed": self.seed})  # a typo should not wait for the envs
        with tempfile.TemporaryDirectory() as trial:  # mistakes show before the run's folder is touched
            return cls(policy, self.plan.make(Path(trial)), seed=self.seed, **settings)

    def unused_folder(self) -> Path:
        stem = re.sub(r"[^\w.-]+", "-", f"{self.algorithm}-{self.env}")
        return next(path for n in itertools.count(1) if not (path := Path("runs", f"{stem}-{n}")).exists())

    def train(self, agent: Agent, folder: RunFolder, callbacks: list[Callback], show_progress: bool = False) -> None:
        folder.notes = {"env": self.plan.options()}
        if self.plan.record_every:
            agent.sampler.envs.close()
            folder.make_room()
            agent.set_env(self.plan.make(folder.path))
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


def env_for(file: os.PathLike[str], env: str | None, env_kwargs: dict[str, Any]) -> Envs:
    """The env that a model was trained on, unless `env` names another. `env_kwargs` are laid over its arguments."""
    if env is not None:
        return make_envs(env, **env_kwargs)
    with archive.reading(file, "model", "policy", "checkpoint") as content:
        if not (recipe := content.get("env")):
            raise EnvError(f"{file} doesn't say how to make its env. Name one with --env.")
        plan = EnvPlan.from_file(recipe, env_kwargs)
    return plan.make()
