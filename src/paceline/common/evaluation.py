"""`evaluate_policy`, over our sampler."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.common.overrides import overridden
from paceline.common.paths import submodule_getter
from paceline.common.vec_env.base import is_vec_env
from paceline.common.vec_env.view import infos_of
from paceline.envs import Envs
from paceline.envs.wrapping import wrappers_of
from paceline.errors import SettingError
from paceline.extensions import is_a
from paceline.policies import Policy
from paceline.policies.policy import in_mode, predict_generator
from paceline.reporting.episodes import is_monitored
from paceline.spaces import map_tree
from paceline.training import Agent, Evaluation, Sampler
from paceline.training.evaluation import MAX_EPISODE_STEPS, actor_of, envs_to_evaluate, play_episodes
from paceline.training.kinds import Whole
from paceline.training.settings import convert

__getattr__ = submodule_getter(__name__)

StepCallback = Callable[[dict[str, Any], dict[str, Any]], Any]
_SHAPING = ("RewardWrapper", "NormalizeReward", "EpisodicLifeEnv")


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: StepCallback | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    use_masking: bool | None = None,
    *,
    max_episode_steps: int = MAX_EPISODE_STEPS,
) -> Any:
    """The mean and standard deviation of the returns, or with `return_episode_rewards` the returns and lengths.

    Args:
        model: Anything with SB3's `predict`.
        callback: Gets locals and globals for each env after each step.
        warn: Whether to warn of a wrapper that changes rewards with no Monitor below it.
        use_masking: By default, masks apply if the model learned under them.
    """
    result = play(model, env, n_eval_episodes, deterministic, render, warn, use_masking, callback, max_episode_steps)
    if reward_threshold is not None and not result.mean_return > reward_threshold:
        raise AssertionError(f"Mean reward below threshold: {result.mean_return:.2f} <= {reward_threshold:.2f}")
    if return_episode_rewards:
        return result.returns.tolist(), [episode.length for episode in result.episodes]
    return result.returns.mean(), result.returns.std()


def play(
    model: Any,
    env: Any,
    episodes: int,
    deterministic: bool,
    render: bool,
    warn: bool,
    use_masking: bool | None,
    callback: StepCallback | None = None,
    max_episode_steps: int = MAX_EPISODE_STEPS,
) -> Evaluation:
    """For `evaluate_policy` and `EvalCallback`. Unlike `paceline.evaluate`, it honours an overridden `predict`."""
    if not hasattr(model, "predict"):
        raise SettingError(f"evaluate_policy needs a model or a policy, with a method predict, not {model!r:.100}.")
    episodes = convert("n_eval_episodes", episodes, Whole(1))
    max_episode_steps = convert("max_episode_steps", max_episode_steps, Whole(1))
    if use_masking is None:
        use_masking = bool(getattr(getattr(model, "policy", model), "use_masking", False))
    with contextlib.ExitStack() as stack:
        envs = stack.enter_context(envs_to_evaluate(model, env))
        if warn and not is_monitored(envs):
            _warn_of_shaping(envs)
        sampler = stack.enter_context(_sampler_for(model, envs, deterministic=deterministic, use_masking=use_masking))
        watcher = callback and _Watcher(sampler, callback, episodes, {"model": model, "env": env})
        draw = (env.render if is_vec_env(env) else envs.method("render")) if render else None

        def after_step() -> None:
            for each in filter(None, (watcher, draw)):
                each()

        result = play_episodes(sampler, episodes, max_episode_steps, after_step if watcher or draw else None)
    if result.capped:
        warnings.warn(
            f"{result.capped} of the {episodes} episodes were ended at {max_episode_steps:,} steps. Give the env a "
            "TimeLimit, or pass a higher max_episode_steps to evaluate_policy.",
            stacklevel=3,
        )
    return result


@contextlib.contextmanager
def _sampler_for(model: Any, envs: Envs, **options: Any) -> Iterator[Sampler]:
    """It runs the policy itself, with `predict`'s random numbers, wherever calling `predict` would come to the same."""
    policy, eager = actor_of(model)
    is_ours = all(isinstance(x, Agent | Policy) and not overridden(x, ["predict"]) for x in (model, policy))
    is_ours = is_ours and not (vars(policy).get("is_routed") or vars(policy).get("overridden"))
    if not is_ours or (policy.observation_space, policy.action_space) != (envs.observation_space, envs.action_space):
        yield Sampler(envs, SimpleNamespace(predict=model.predict), **options)
        return
    sampler, generator = Sampler(envs, policy, eager=eager, **options), predict_generator(policy)
    sampler.load_state_dict(sampler.state_dict() | {"generator": generator.state_dict()})
    with in_mode(policy, training=False):
        yield sampler
    sampler.reset()
    generator.load_state_dict(sampler.state_dict()["generator"])


class _Watcher:
    """Shows a callback each env that still owes episodes."""

    def __init__(self, sampler: Sampler, callback: StepCallback, episodes: int, lasting: dict[str, Any]) -> None:
        self._sampler, self._callback, self._lasting = sampler, callback, lasting
        self._owed = Counter(i % sampler.envs.num_envs for i in range(episodes))

    def __call__(self) -> None:
        envs, last, finished = self._sampler.envs, self._sampler.last_step(), self._sampler.episodes
        arrays = {"observations": last.observation, "new_observations": envs.observation, "actions": last.action}
        arrays |= {"rewards": envs.reward.astype(np.float32), "dones": envs.terminated | envs.truncated}
        step = self._lasting | map_tree(np.copy, arrays) | {"infos": infos_of(envs)}
        for i in [i for i, count in self._owed.items() if count > 0 and envs.stepped[i]]:
            own = {"i": i, "reward": step["rewards"][i], "done": step["dones"][i], "info": step["infos"][i]}
            self._callback(step | own, {})
        self._owed.subtract(episode.env_index for episode in finished)
        finished.clear()


def _warn_of_shaping(envs: Envs) -> None:
    wrappers = list(wrappers_of(getattr(envs, "envs", [None])[0]))
    shaping = next((each for each in wrappers if is_a(each, *_SHAPING)), None)
    if shaping is not None and not any(isinstance(each, gym.wrappers.RecordEpisodeStatistics) for each in wrappers):
        warnings.warn(
            f"These returns are as {type(shaping).__name__} changed them. For the env's own, put a Monitor below it.",
            stacklevel=4,
        )
