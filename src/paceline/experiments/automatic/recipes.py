"""Which algorithms to try on an env, with which settings, and why. docs/learning.md has what they reach."""

import math
from typing import Any, NamedTuple

from gymnasium import spaces

from paceline.experiments.automatic.measuring import Facts
from paceline.policies.actions import is_bounded, is_discrete
from paceline.policies.networks.encoders import is_picture
from paceline.spaces import Layout

_PPO_SECONDS_A_STEP = 5e-6
_SECONDS_AN_UPDATE = {"dqn": 2e-4, "sac": 5e-4}
_DEAR_STEP = 12e-6
"""In seconds. A compiled step that takes longer is a simulator's, which threads can share."""
_REPLAY_BYTES = 2**30


class Recipe(NamedTuple):
    algorithm: str
    reason: str
    settings: dict[str, Any]
    """As a settings file would hold them."""


def choose(facts: Facts, seconds: float, cores: int) -> tuple[list[Recipe], int]:
    """The recipes, the most promising first, and the threads for each."""
    actions = facts.action_space
    if _has_pictures(facts):
        return [_ppo_for_pictures(facts)], cores
    ppo = _ppo(facts, seconds, "It makes the most of many cheap steps.")
    if is_discrete(actions):
        replaying = _dqn(facts, seconds)
    elif not is_bounded(actions):
        return [ppo._replace(reason="No other algorithm acts in this space.")], 1
    elif not facts.not_compiled and facts.step_seconds > _DEAR_STEP:
        if facts.is_sparse and facts.is_shaped:
            return [_short_sighted_ppo(facts)], cores
        return [_sac(facts, seconds, "Steps are dear, so it learns from each many times.")], cores
    else:
        replaying = _sac(facts, seconds, "It learns from each step many times, and explores smoothly.")
        replaying.settings.update(use_sde=True, sde_sample_freq=32, use_sde_at_warmup=True)
    return ([ppo, replaying] if _steps_within(seconds, facts, _PPO_SECONDS_A_STEP) > 1e6 else [replaying, ppo]), 1


def _has_pictures(facts: Facts) -> bool:
    leaves = Layout(facts.observation_space, "observation").leaves.values()
    return any(map(is_picture, leaves))


def _steps_within(seconds: float, facts: Facts, learning_seconds: float) -> float:
    return seconds / (facts.step_seconds + learning_seconds)


def _power_of_two(value: float, low: int, high: int) -> int:
    return 2 ** round(math.log2(min(max(value, low), high)))


def _shared(facts: Facts) -> dict[str, Any]:
    masks = {"use_masking": True} if facts.has_masks else {}
    normalize = {"norm_obs": False} if facts.is_sparse else True
    return {"compile_env": False if facts.not_compiled else "auto", "normalize": normalize, **masks}


def _ppo(facts: Facts, seconds: float, reason: str) -> Recipe:
    """The fewer steps there will be, the smaller the rollouts, and the more often each is gone over."""
    steps = _steps_within(seconds, facts, _PPO_SECONDS_A_STEP)
    rollout = _power_of_two(steps / 300, 128, 2048)
    settings = {
        "n_envs": rollout // 64,
        "n_steps": 64,
        "batch_size": max(64, rollout // 8),
        "n_epochs": 4 if steps > 2e6 else 10,
        "learning_rate": "lin_2e-3",
        "ent_coef": 0.0 if isinstance(facts.action_space, spaces.Box) else "lin_0.02",
    }
    return Recipe("ppo", reason, _shared(facts) | settings)


def _ppo_for_pictures(facts: Facts) -> Recipe:
    settings = {"policy": "CnnPolicy", "n_envs": 8, "n_steps": 64, "batch_size": 128, "n_epochs": 2}
    settings |= {"learning_rate": "lin_5e-4", "ent_coef": 0.01}
    return Recipe("ppo", "It learns from pictures at the least cost a step.", _shared(facts) | settings)


def _short_sighted_ppo(facts: Facts) -> Recipe:
    reason = "Sparse inputs slow SAC's critics down. Each step is rewarded, so a short horizon will do."
    settings: dict[str, Any] = {"n_envs": 16, "n_steps": 128, "batch_size": 256, "learning_rate": "lin_5e-4"}
    settings |= {"gamma": "Schedule([(0.3, 0.96), (0.8, 0.98)])", "gae_lambda": 0.8, "ent_coef": "lin_0.02"}
    settings |= {"normalize": {"epsilon": 0.01}}  # so that no rare input grows more than tenfold
    settings |= {"policy_kwargs": {"net_arch": [128, 128], "log_std_init": -0.7}}
    return Recipe("ppo", reason, _shared(facts) | settings)


def _replaying(algorithm: str, facts: Facts, seconds: float, most_envs: int) -> dict[str, Any]:
    """One update for each step of all envs. There are as many of those as take about as long as the update."""
    update_seconds = _SECONDS_AN_UPDATE[algorithm]
    n_envs = _power_of_two(update_seconds / facts.step_seconds, 1, most_envs)
    steps = _steps_within(seconds, facts, update_seconds / n_envs)
    return _shared(facts) | {
        "n_envs": n_envs,
        "buffer_size": int(min(max(float(f"{steps:.1g}"), 1e4), 1e6, _REPLAY_BYTES // facts.observation_bytes)),
        "learning_starts": int(min(5000, float(f"{steps / 50:.1g}"))),
        "n_steps": 3,
        "policy_kwargs": {"net_arch": [128, 128]},
    }


def _dqn(facts: Facts, seconds: float) -> Recipe:
    settings = _replaying("dqn", facts, seconds, most_envs=16)
    settings |= {"train_freq": 1, "batch_size": 128, "learning_rate": "lin_1e-3", "double_q": True}
    settings |= {"target_update_interval": 250 * settings["n_envs"]}
    settings |= {"exploration_fraction": 0.3, "exploration_final_eps": 0.02}
    return Recipe("dqn", "It learns from each step many times, and keeps rare rewards.", settings)


def _sac(facts: Facts, seconds: float, reason: str) -> Recipe:
    settings = _replaying("sac", facts, seconds, most_envs=8)
    settings |= {"learning_rate": "Schedule([(0.5, 1e-3), (1, 1e-4)])", "tau": 0.01}
    return Recipe("sac", reason, settings | {"ent_coef": "auto_0.1", "policy_delay": 2})
