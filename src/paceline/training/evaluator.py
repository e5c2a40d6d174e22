"""Evaluation at intervals during training."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline import archive
from paceline.envs import EnvLike, Envs, make_envs
from paceline.errors import SettingError
from paceline.policies import Policy
from paceline.spaces import in_image_layout, require_same
from paceline.training.callbacks import Callback
from paceline.training.evaluation import evaluate, global_generators_set_aside
from paceline.training.kinds import NONE, Either, Whole
from paceline.training.settings import convert

DEFAULT = "default"


@dataclass(frozen=True)
class Variant:
    """Another way to evaluate. What it leaves out is as in the default one."""

    env: EnvLike | None = None
    policy: Callable[[Policy], Any] | str | None = None
    """One of the policy's own variants by name, or a function that makes what is to act from the agent's policy."""
    deterministic: bool | None = None


class Evaluator(Callback):
    """Every `interval` steps, plays `episodes` on envs of its own, and adds a row to `agent.evaluations`.

    Args:
        variants: Each is scored as well, in a series under its name.
        policy_variants: Whether the policy's own `variants()` are scored too: on `env` under their
            names, and on the env of each variant that leaves the policy as it is, under "variant/name".
        stop_at_return: Ends training when the default variant's mean return reaches this.
        patience: Ends training after so many evaluations without a gain of more than `min_gain`.
        best_model_path: Where the best model so far goes. By default that is the run's folder, or
            else memory. `agent.best_model` is what to load.
    """

    def __init__(
        self,
        env: EnvLike,
        interval: int | str = 10_000,
        episodes: int | str = 10,
        *,
        deterministic: bool = True,
        variants: Mapping[str, Variant] | None = None,
        policy_variants: bool = True,
        max_episode_steps: int = 100_000,
        render: bool = False,
        stop_at_return: float | None = None,
        patience: int | str | None = None,
        min_gain: float = 0.0,
        best_model_path: str | Path | None = None,
    ) -> None:
        self.interval = convert("eval_freq", interval, Whole(1))
        self._episodes = convert("n_eval_episodes", episodes, Whole(1))
        self._max_steps = convert("max_episode_steps", max_episode_steps, Whole(1))
        self._patience = convert("patience", patience, Either(NONE, Whole(1)))
        if DEFAULT in (variants or {}):
            raise SettingError(f"{DEFAULT!r} is the name of the plain evaluation. Give the variant another.")
        self._variants = {DEFAULT: Variant(env), **(variants or {})}
        self._policy_variants, self._deterministic, self._render = policy_variants, deterministic, render
        self._threshold, self._min_gain = stop_at_return, min_gain
        self.best_model_path = best_model_path
        self._envs: dict[str, Envs] = {}

    def options(self) -> dict[str, Any]:
        """The arguments from which a resumed run makes this evaluator again, as far as they are plain data."""
        return {
            "interval": self.interval,
            "episodes": self._episodes,
            "deterministic": self._deterministic,
            "policy_variants": self._policy_variants,
            "max_episode_steps": self._max_steps,
            "stop_at_return": self._threshold,
            "patience": self._patience,
            "min_gain": self._min_gain,
        }

    @property
    def env_recipe(self) -> dict[str, Any] | None:
        """None unless the env can be made again from plain data."""
        return self._recipe(DEFAULT)

    def _recipe(self, name: str) -> dict[str, Any] | None:
        envs = self._envs.get(name)
        return envs.recipe | {"n_envs": envs.num_envs} if envs and envs.recipe else None

    def variant_recipes(self) -> dict[str, dict[str, Any] | None]:
        """Each given variant's arguments, with a recipe for its env. None for one that isn't plain data."""
        return {
            name: None
            if callable(variant.policy) or (variant.env is not None and not self._recipe(name))
            else vars(variant) | {"env": self._recipe(name)}
            for name, variant in self._variants.items()
            if name != DEFAULT
        }

    def on_training_start(self, agent: Any) -> None:
        with global_generators_set_aside(0):
            self._envs = {name: make_envs(v.env) for name, v in self._variants.items() if v.env is not None}
        for name, envs in self._envs.items():
            if _sources(envs) & _sources(agent.envs):
                raise SettingError("Evaluation needs envs of its own, or it would disturb training's episodes.")
            if not callable(self._variants[name].policy):
                policy = agent.policy.fitted_to(envs.observation_space, envs.action_space)
                observed = in_image_layout(envs.observation_space, policy.observation_space)
                require_same("evaluation env's observation", observed, policy.observation_space)
                require_same("evaluation env's action", envs.action_space, policy.action_space)
        for variant in self._variants.values():
            if isinstance(variant.policy, str):
                agent.policy.variant(variant.policy)  # a wrong name shouldn't wait for the first evaluation

    def _series(self, agent: Any) -> Iterator[tuple[str, Any, Envs, bool]]:
        """Each one's name, what acts, where, and whether deterministically."""
        own = agent.policy.variants() if self._policy_variants else {}
        for name, variant in self._variants.items():
            envs = self._envs.get(name, self._envs[DEFAULT])
            deterministic = self._deterministic if variant.deterministic is None else variant.deterministic
            if isinstance(variant.policy, str):
                actors = {name: agent.policy.variant(variant.policy)}
            elif variant.policy is not None:
                actors = {name: variant.policy(agent.policy)}
            else:
                prefix, actors = "" if name == DEFAULT else f"{name}/", {name: agent}
                for own_name, policy in own.items() if variant.env is not None else ():
                    if prefix + own_name not in self._variants:
                        actors[prefix + own_name] = policy
            yield from ((each, actor, envs, deterministic) for each, actor in actors.items())

    def on_interval(self, agent: Any) -> None:
        step, seconds, results = agent.num_timesteps, round(agent.seconds, 3), {}
        seed = int(agent.seed_for("evaluation", step).generate_state(1)[0])
        for name, actor, envs, deterministic in self._series(agent):
            results[name] = result = evaluate(
                actor,
                envs,
                self._episodes,
                deterministic=deterministic,
                seed=seed,
                max_episode_steps=self._max_steps,
                render=self._render,
            )
            agent.evaluations.append({"step": step, "seconds": seconds, "variant": name, **result.summary()})
            group = "eval" if name == DEFAULT else f"eval/{name}"
            scores = {
                "mean_reward": result.mean_return,
                "mean_ep_length": result.mean_length,
                "success_rate": result.success_rate,
            }
            for key, value in scores.items():
                if value is not None:
                    agent.logger.record(f"{group}/{key}", value)
        self._judge(agent, [row["mean_return"] for row in agent.evaluations if row["variant"] == DEFAULT])
        agent.loop.evaluated(results)

    def _judge(self, agent: Any, series: list[float]) -> None:
        if len(series) == 1 or series[-1] > max(series[:-1]):
            file: archive.File = io.BytesIO() if self.best_model_path is None else self.best_model_path
            agent.save(file)
            agent.best_model = file
        if self._threshold is not None and series[-1] >= self._threshold:
            agent.stop(f"the mean return reached {self._threshold:g}")
        waited = self._patience or len(series)
        if len(series) > waited and max(series[-waited:]) <= max(series[:-waited]) + self._min_gain:
            agent.stop(f"the last {waited} evaluations brought no gain")

    def on_training_end(self, agent: Any) -> None:
        for name, envs in self._envs.items():
            if isinstance(source := self._variants[name].env, str) or callable(source):  # made here
                envs.close()


def _sources(envs: Any) -> set[int]:
    """The identities of the objects that a batch steps."""
    return {id(getattr(env, "unwrapped", env)) for env in getattr(envs, "envs", [getattr(envs, "env", envs)])}
