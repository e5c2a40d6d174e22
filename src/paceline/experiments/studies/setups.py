"""All that decides a run's result, but for its seed."""

import json
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from paceline.errors import FileError, SettingError
from paceline.experiments import runs
from paceline.policies import recipes
from paceline.reporting.report.groups import flatten
from paceline.schedules import Schedule
from paceline.training.callbacks.evaluator import read_interval
from paceline.training.evaluation import MAX_EPISODE_STEPS
from paceline.training.kinds import Whole
from paceline.training.settings import convert


@dataclass(frozen=True)
class Setup:
    algorithm: str
    env: str
    steps: Any
    """None if only the minutes bound it."""
    settings: dict[str, Any]
    """With the preset's among them."""
    eval_every: Any
    eval_episodes: int
    identity: dict[str, Any]
    """The same JSON data for setups that give the same runs, however they were spelled."""
    minutes: float | None = None
    max_episode_steps: int = MAX_EPISODE_STEPS
    """In evaluations."""

    @classmethod
    def of(cls, run: runs.Run, eval_every: Any, eval_episodes: Any, usual_evaluations: int = 10) -> Self:
        """Checks what can be checked without an env."""
        interval = _interval(run, eval_every, usual_evaluations)
        episodes = convert("eval_episodes", eval_episodes, Whole(1))
        checked, plan = run.checked_settings(), run.plan()
        # A checkpoint holds a function as a table, so only a run that follows the table resumes exactly.
        tables = {name: Schedule.tabulate(run.settings[name]) for name in checked.functions()}
        identity = {
            "algorithm": run.algorithm,
            "env": run.env.rpartition(":")[2],
            "steps": run.steps,
            **({"minutes": run.minutes} if run.minutes else {}),
            "eval_every": interval,
            "eval_episodes": episodes,
            "policy": str(run.policy),
            "n_envs": plan.n_envs,
            "env_kwargs": plan.kwargs,
            "env_wrapper": [each.describe() for each in plan.wrappers],
            **checked.changed(),
            **tables,
        }
        settings = run.settings | tables
        return cls(run.algorithm, run.env, run.steps, settings, interval, episodes, _as_json(identity), run.minutes)

    @property
    def budget(self) -> str:
        limits = {"steps": self.steps, "minutes": self.minutes}
        return " or ".join(f"{limit:,} {unit}" for unit, limit in limits.items() if limit)

    @property
    def evaluation_steps(self) -> range:
        """Those within the budget, which an on-policy run overshoots to finish its rollout."""
        return range(self.eval_every, self.steps + 1, self.eval_every)

    def run(self, seed: int) -> runs.Run:
        options: dict[str, Any] = {"settings": self.settings, "use_preset": False, "minutes": self.minutes}
        return runs.Run(self.algorithm, self.env, self.steps, seed=seed, **options)

    def env_spec(self) -> EnvSpec:
        """Makes the env once, so that a wrong id or argument doesn't wait for the workers."""
        envs = self.run(0).plan().for_evaluation().make()
        envs.close()
        return gym.spec(envs.name)


def _interval(run: runs.Run, eval_every: Any, usual_evaluations: int) -> int | str:
    if eval_every is None:
        return f"{run.seconds / usual_evaluations:g}s" if run.seconds else max(1, run.steps // usual_evaluations)
    steps, seconds = read_interval("eval_every", eval_every)
    if run.minutes:  # it ends with an evaluation in any case
        return steps or f"{seconds:g}s"
    if seconds:
        raise SettingError(f"A run of {run.steps:,} steps is evaluated by steps, not every {seconds:g} seconds.")
    if steps > run.steps:
        raise SettingError(f"A run of {run.steps:,} steps is never evaluated if eval_every is {steps:,}.")
    return steps


def _as_json(identity: dict[str, Any]) -> dict[str, Any]:
    encoded = recipes.encode(identity)
    try:
        recipes.decode(encoded)
    except FileError as error:
        reason = str(error).removesuffix(" Pass it again when loading.")
        raise SettingError(f"A study's runs must be able to resume from their files. {reason}") from None
    return json.loads(json.dumps(encoded, default=lambda array: array.tolist()))


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """In words. Empty if there are none."""
    before, now = flatten(old), flatten(new)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    return "; ".join(
        f"{key} was {before.get(key, 'unset'):.60}, and is now {now.get(key, 'unset'):.60}" for key in changed[:5]
    )
