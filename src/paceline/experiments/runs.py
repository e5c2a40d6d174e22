"""A training run, from the names of its algorithm and its env."""

import contextlib
import itertools
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.algorithms import ALGORITHMS
from paceline.errors import SettingError, UnknownSettingError, suggest
from paceline.experiments import presets, values
from paceline.experiments.env_plan import EnvPlan
from paceline.training import Agent, Callback, Evaluator, OnPolicyAgent, RunFolder
from paceline.training.kinds import DURATION, NONE, Either, Whole
from paceline.training.parts import parts_of
from paceline.training.settings import Settings, convert

DEFAULT_STEPS = 100_000
_OTHER_NAMES = {"ppolstm": "recurrentppo", "ppomask": "maskableppo"}
# Where the nearest spelling would mislead: n_timesteps is not n_steps.
_MEANT = {
    "lr": "learning_rate",
    **dict.fromkeys(("timesteps", "n_timesteps", "total_timesteps"), "steps"),
    **{name: f"policy_kwargs.{name}" for name in ("net_arch", "activation_fn", "features_extractor_class")},
}
_STEPS_PER_LOG_ROW = 1000  # at least, for on-policy algorithms, whose rollouts may be a few steps long


def algorithm_named(text: str) -> str:
    """The algorithm's key in `ALGORITHMS`."""
    name = re.sub(r"[-_\s]", "", text.lower())
    name = _OTHER_NAMES.get(name, name)
    if name == "auto":
        raise SettingError("auto is no single algorithm. Use paceline train auto, or paceline.auto in Python.")
    if name not in ALGORITHMS:
        raise SettingError(f"There is no algorithm {text!r}. {suggest(name, ALGORITHMS)}")
    return name


def require_known(algorithm: str, settings: Iterable[str], others: Iterable[str] = ()) -> None:
    """`others` are further keys that may have been meant."""
    cls = ALGORITHMS[algorithm]
    known = [*cls.Settings.kinds(), *EnvPlan.SETTINGS, "policy", "steps", "minutes"]
    if unknown := set(settings) - set(known):
        name = min(unknown)
        hint = f"Did you mean {_MEANT[name]!r}?" if name in _MEANT else suggest(name, [*known, *others])
        raise UnknownSettingError(f"{cls.__name__} has no setting {name!r}. {hint}")


def unused_folder(algorithm: str, env: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", f"{algorithm}-{env.rpartition(':')[2]}")
    return next(path for n in itertools.count(1) if not (path := Path("runs", f"{stem}-{n}")).exists())


@dataclass
class Run:
    """Everything that decides a run. `settings` are laid over the preset for the algorithm and env."""

    algorithm: str
    env: str
    steps: Any = None
    episodes: Any = None
    seed: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    use_preset: bool = True
    env_options: dict[str, Any] = field(default_factory=dict)
    """Those of `EnvPlan` for workers and recordings, which don't change the result."""
    minutes: Any = None

    def __post_init__(self) -> None:
        self.algorithm = algorithm_named(self.algorithm)
        self.preset = presets.find(self.algorithm, self.env) if self.use_preset else {}
        own_steps, self.settings = self.settings.get("steps"), values.merge(self.preset, self.settings)
        usual_steps, usual_seed = self.settings.pop("steps", DEFAULT_STEPS), self.settings.pop("seed", None)
        usual_minutes = self.settings.pop("minutes", None)
        if self.steps is None and self.episodes is None and self.minutes is None:
            self.steps, self.minutes = usual_steps if usual_minutes is None else own_steps, usual_minutes
        self.minutes = convert("minutes", self.minutes, Either(NONE, DURATION))
        budget = Either(NONE, Whole(1))
        self.steps, self.episodes = convert("steps", self.steps, budget), convert("episodes", self.episodes, budget)
        self.seed = next(each for each in (self.seed, usual_seed, secrets.randbelow(2**31)) if each is not None)

    @property
    def seconds(self) -> float | None:
        return self.minutes and 60 * self.minutes

    @property
    def policy(self) -> Any:
        return self.settings.get("policy", "MlpLstmPolicy" if self.algorithm == "recurrentppo" else "MlpPolicy")

    @property
    def agent_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in (*EnvPlan.SETTINGS, "policy")}

    def checked_settings(self) -> Settings:
        """The agent's, but for the seed. This needs no env, so that a mistake doesn't wait for one."""
        require_known(self.algorithm, self.settings)
        cls = ALGORITHMS[self.algorithm]
        return cls.Settings.create(cls.__name__, self.agent_settings)

    def plan(self) -> EnvPlan:
        return EnvPlan.from_settings(self.env, self.settings, **self.env_options)

    def make_agent(self, folder: Path | None = None) -> Agent:
        """Any recordings will go into the run's `folder`. Nothing is written there before training starts."""
        self.checked_settings()
        return ALGORITHMS[self.algorithm](self.policy, self.plan().make(folder), seed=self.seed, **self.agent_settings)

    def make_evaluator(self, interval: Any, episodes: Any, **options: Any) -> Evaluator:
        return Evaluator(self.plan().for_evaluation().make, interval, episodes, **options)

    def train(self, agent: Agent, folder: RunFolder, callbacks: list[Callback], show_progress: bool = False) -> None:
        parts_of(agent).log.notes = {"env": self.plan().options()}
        interval = agent.default_log_interval
        if isinstance(agent, OnPolicyAgent):
            interval = max(1, _STEPS_PER_LOG_ROW // agent.rollout.capacity)
        with contextlib.closing(agent.sampler.envs):
            totals: dict[str, Any] = {"total_episodes": self.episodes, "total_seconds": self.seconds}
            agent.learn(self.steps, [*callbacks, folder], interval, progress_bar=show_progress, **totals)
