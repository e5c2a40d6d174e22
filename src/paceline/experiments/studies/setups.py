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
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.settings import convert


@dataclass(frozen=True)
class Setup:
    algorithm: str
    env: str
    steps: int
    settings: dict[str, Any]
    """With the preset's among them."""
    eval_every: int
    eval_episodes: int
    identity: dict[str, Any]
    """The same JSON data for setups that give the same runs, however they were spelled."""

    @classmethod
    def of(cls, run: runs.Run, eval_every: Any, eval_episodes: Any, usual_evaluations: int = 10) -> Self:
        """Checks what can be checked without an env."""
        interval = convert("eval_every", eval_every, Either(NONE, Whole(1))) or max(1, run.steps // usual_evaluations)
        if interval > run.steps:
            raise SettingError(f"A run of {run.steps:,} steps is never evaluated if eval_every is {interval:,}.")
        episodes = convert("eval_episodes", eval_episodes, Whole(1))
        checked, plan = run.checked_settings(), run.plan()
        # A checkpoint holds a function as a table, so only a run that follows the table resumes exactly.
        tables = {name: Schedule.tabulate(run.settings[name]) for name in checked.functions()}
        identity = {
            "algorithm": run.algorithm,
            "env": run.env.rpartition(":")[2],
            "steps": run.steps,
            "eval_every": interval,
            "eval_episodes": episodes,
            "policy": str(run.policy),
            "n_envs": plan.n_envs,
            "env_kwargs": plan.kwargs,
            "env_wrapper": [each.describe() for each in plan.wrappers],
            **checked.changed(),
            **tables,
        }
        return cls(run.algorithm, run.env, run.steps, run.settings | tables, interval, episodes, _as_json(identity))

    @property
    def evaluation_steps(self) -> range:
        """Those within the budget, which an on-policy run overshoots to finish its rollout."""
        return range(self.eval_every, self.steps + 1, self.eval_every)

    def run(self, seed: int) -> runs.Run:
        return runs.Run(self.algorithm, self.env, self.steps, seed=seed, settings=self.settings, use_preset=False)

    def env_spec(self) -> EnvSpec:
        """Makes the env once, so that a wrong id or argument doesn't wait for the workers."""
        envs = self.run(0).plan().for_evaluation().make()
        envs.close()
        return gym.spec(envs.name)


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
