"""Evaluation at intervals during training."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline import archive
from paceline.envs import EnvLike, Envs, make_envs
from paceline.envs.image_layout import in_layout
from paceline.errors import SettingError
from paceline.policies import Policy, recipes
from paceline.spaces import require_same
from paceline.training.callbacks.base import Callback
from paceline.training.evaluation import (
    MAX_EPISODE_STEPS,
    evaluate,
    global_generators_set_aside,
    is_made_from,
    require_room_for,
    trains_on,
)
from paceline.training.kinds import DURATION, NONE, Either, Number, Whole
from paceline.training.parts import AgentLike, Parts, parts_of, session_of
from paceline.training.settings import convert

DEFAULT = "default"


def read_interval(name: str, value: Any) -> tuple[Any, Any]:
    """Steps and None, or None and seconds."""
    if isinstance(value, str) and value.strip().lower().endswith("s"):
        return None, convert(name, value.strip()[:-1], DURATION)
    return convert(name, value, Whole(1)), None


@dataclass(frozen=True)
class Variant:
    """Another way to evaluate. What it leaves out is as in the default one."""

    env: EnvLike | None = None
    policy: Callable[[Policy], Any] | str | None = None
    """One of the policy's own variants by name, or a function that makes what is to act from the agent's policy."""
    deterministic: bool | None = None


class Evaluator(Callback[Any]):
    """Every `interval` steps, plays `episodes` on envs of its own, and adds a row to `agent.evaluations`.

    Under a budget of time it also evaluates at the end.

    Args:
        interval: Steps, or seconds as in "30s".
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
        max_episode_steps: int = MAX_EPISODE_STEPS,
        render: bool = False,
        stop_at_return: float | None = None,
        patience: int | str | None = None,
        min_gain: float = 0.0,
        best_model_path: str | Path | None = None,
    ) -> None:
        self.interval, self.interval_seconds = read_interval("eval_freq", interval)
        self._episodes = convert("n_eval_episodes", episodes, Whole(1))
        require_room_for(self._episodes)
        self._max_steps = convert("max_episode_steps", max_episode_steps, Whole(1))
        self._patience = convert("patience", patience, Either(NONE, Whole(1)))
        if DEFAULT in (variants or {}):
            raise SettingError(f"{DEFAULT!r} is the name of the plain evaluation. Give the variant another.")
        self._variants = {DEFAULT: Variant(env), **(variants or {})}
        self._policy_variants, self._deterministic, self._render = policy_variants, deterministic, render
        self._threshold = convert("stop_at_return", stop_at_return, Either(NONE, Number(varies=False)))
        self._min_gain = convert("min_gain", min_gain, Number(varies=False))
        self.best_model_path = best_model_path
        self._best_file: Path | None = None
        """For the `learn` that is under way."""
        self._closing = contextlib.ExitStack()
        self._envs: dict[str, Envs] = {}

    def on_training_start(self, agent: AgentLike) -> None:
        parts, session = parts_of(agent), session_of(agent)
        if sum(isinstance(each, Evaluator) for each in session.callbacks) > 1:
            raise SettingError(
                "learn takes one Evaluator, and eval_env counts as one. To score on several envs, give it variants."
            )
        # Before an env is made, since that may change the working directory.
        self._best_file = None if self.best_model_path is None else Path(self.best_model_path).absolute()
        with contextlib.ExitStack() as stack:
            for name, variant in self._variants.items():
                if isinstance(variant.policy, str):
                    parts.learner.policy.variant(variant.policy)  # a wrong name shouldn't wait for the first evaluation
                if variant.env is not None:
                    self._envs[name] = _open_envs(parts, variant, stack)
                    if not self._render:
                        parts.feed.compile(self._envs[name])
            self._closing = stack.pop_all()
        session.evaluator = self._describe() if type(self) is Evaluator else None
        if self._best_file is None and session.folder is not None:
            self._best_file = session.folder / "best_model.zip"
        is_resumed = parts.log.best_model is None and parts.log.evaluations
        if is_resumed and self._best_file and archive.destination(self._best_file).exists():
            parts.log.best_model = self._best_file

    def _series(self, agent: AgentLike) -> Iterator[tuple[str, Any, Envs, bool]]:
        """Each one's name, what acts, where, and whether deterministically."""
        policy = parts_of(agent).learner.policy
        own = policy.variants() if self._policy_variants else {}
        for name, variant in self._variants.items():
            envs = self._envs.get(name, self._envs[DEFAULT])
            deterministic = self._deterministic if variant.deterministic is None else variant.deterministic
            if isinstance(variant.policy, str):
                actors = {name: policy.variant(variant.policy)}
            elif variant.policy is not None:
                actors = {name: variant.policy(policy)}
            else:
                actors = {name: agent}
                if variant.env is not None:
                    prefix = "" if name == DEFAULT else f"{name}/"
                    actors |= {prefix + key: own[key] for key in own if prefix + key not in self._variants}
            yield from ((each, actor, envs, deterministic) for each, actor in actors.items())

    def on_interval(self, agent: AgentLike) -> None:
        parts = parts_of(agent)
        log, step, seconds, results = parts.log, parts.clock.steps, round(parts.clock.seconds, 3), {}
        seed = int(parts.learner.seed_for("evaluation", step).generate_state(1)[0])
        for name, actor, envs, deterministic in self._series(agent):
            _share_normalization(parts, envs)
            results[name] = evaluate(
                actor,
                envs,
                self._episodes,
                deterministic=deterministic,
                seed=seed,
                max_episode_steps=self._max_steps,
                render=self._render,
            )
        earlier = len(log.evaluations)
        try:
            log.evaluations += [
                {"step": step, "seconds": seconds, "variant": k, **x.summary()} for k, x in results.items()
            ]
            self._judge(agent, [row["mean_return"] for row in log.evaluations if row["variant"] == DEFAULT])
        except BaseException:  # an evaluation counts only with its best model, or a later one could never beat it
            del log.evaluations[earlier:]
            raise
        for name, result in results.items():
            group = "eval/" if name == DEFAULT else f"eval/{name}/"
            scores = {
                "mean_reward": result.mean_return,
                "mean_ep_length": result.mean_length,
                "success_rate": result.success_rate,
            }
            log.record(group, {key: value for key, value in scores.items() if value is not None})
        session_of(agent).report_evaluation(results)

    def on_time_up(self, agent: AgentLike) -> None:
        parts = parts_of(agent)
        if not any(row["step"] == parts.clock.steps for row in parts.log.evaluations[-1:]):
            self.on_interval(agent)

    def _judge(self, agent: AgentLike, series: list[float]) -> None:
        """Saves the agent if the last of these mean returns is the best, and stops it if a rule says so."""
        session = session_of(agent)
        if len(series) == 1 or series[-1] > max(series[:-1]):
            session.require_folder()
            file: archive.File = io.BytesIO() if self._best_file is None else self._best_file
            agent.save(file)
            parts_of(agent).log.best_model = file
        if self._threshold is not None and series[-1] >= self._threshold:
            session.conclude(f"the mean return reached {self._threshold:g}")
        waited = self._patience or len(series)
        if len(series) > waited and max(series[-waited:]) <= max(series[:-waited]) + self._min_gain:
            session.conclude(f"the last {waited} evaluations brought no gain")

    def on_training_end(self, agent: AgentLike) -> None:
        self._closing.close()

    def _describe(self) -> dict[str, Any]:
        """What a resumed run makes this evaluator from. None stands for an env or a variant that isn't plain data."""
        options = {
            "interval": self.interval or f"{self.interval_seconds}s",
            "episodes": self._episodes,
            "deterministic": self._deterministic,
            "policy_variants": self._policy_variants,
            "max_episode_steps": self._max_steps,
            "stop_at_return": self._threshold,
            "patience": self._patience,
            "min_gain": self._min_gain,
        }
        variants = [[name, self._describe_variant(name)] for name in self._variants if name != DEFAULT]
        place = {"best_model_path": os.fspath(self.best_model_path)} if self.best_model_path else {}
        return {"options": options, **place, **recipes.encode({"env": self._env_recipe(DEFAULT), "variants": variants})}

    def _describe_variant(self, name: str) -> dict[str, Any] | None:
        variant, recipe = self._variants[name], self._env_recipe(name)
        if callable(variant.policy) or (variant.env is not None and recipe is None):
            return None
        return vars(variant) | {"env": recipe}

    def _env_recipe(self, name: str) -> dict[str, Any] | None:
        envs = self._envs.get(name)
        return envs.recipe | {"n_envs": envs.copies} if envs and envs.recipe else None


def _open_envs(parts: Parts, variant: Variant, closing: contextlib.ExitStack) -> Envs:
    """The variant's envs. Whatever would spoil an evaluation on them is an error now, and not after hours."""
    assert variant.env is not None
    with global_generators_set_aside(0):
        envs = make_envs(variant.env)
    if trains_on(parts, envs):
        raise SettingError("Evaluation needs envs of its own, or it would disturb training's episodes.")
    if is_made_from(variant.env):
        closing.callback(envs.close)
    _share_normalization(parts, envs)
    if not callable(variant.policy):
        policy = parts.learner.policy.fitted_to(envs.observation_space, envs.action_space)
        observed = in_layout(envs, policy.observation_space).observation_space
        require_same("evaluation env's observation", observed, policy.observation_space)
        require_same("evaluation env's action", envs.action_space, policy.action_space)
    return envs


def _share_normalization(parts: Parts, envs: Envs) -> None:
    if normalization := parts.feed.sampler.envs.normalization:
        normalization.share_with(envs)
