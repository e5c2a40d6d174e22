"""What can be found out about an env in a moment. Its name is no part of that."""

import contextlib
import time
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Space

from paceline.engine.jit import Compiling
from paceline.envs import Envs
from paceline.envs.compiling import compile_as_set
from paceline.experiments.env_plan import EnvPlan
from paceline.policies import RandomPolicy
from paceline.training import Sampler

_SECONDS_TO_MEASURE = 0.15
_BATCH = 8


@dataclass(frozen=True)
class Facts:
    observation_space: Space
    action_space: Space
    has_masks: bool
    step_seconds: float
    """Of one env on one core, as it will run in training."""
    python_step_seconds: float
    not_compiled: str | None
    """Why it stays in Python, if it does."""
    observation_bytes: int
    time_limit: int | None
    is_sparse: bool
    """Whether many inputs are nearly always zero, and none is large."""
    is_shaped: bool
    """Whether most steps have a reward of their own, so that an action's worth shows soon."""

    def __str__(self) -> str:
        how = "in Python" if self.not_compiled else f"compiled, and {self.python_step_seconds * 1e6:,.0f} µs in Python"
        masks = " It has action masks." if self.has_masks else ""
        sparse = " Many inputs are nearly always zero." if self.is_sparse else ""
        return f"A step takes {self.step_seconds * 1e6:,.1f} µs {how}.{masks}{sparse} {self.not_compiled or ''}".strip()


def measure(plan: EnvPlan, seed: int, may_compile: bool) -> Facts:
    with contextlib.closing(plan.make()) as envs:
        envs.reset(seed)
        has_masks = envs.action_masks()[0] is not None
        in_python = seconds = _step_seconds(envs, has_masks, seed)
        signals = _signals(envs, has_masks, seed, min(max(int(_SECONDS_TO_MEASURE / seconds), _BATCH), 300))
        size = sum(np.asarray(part).nbytes for part in envs.observation_layout.flatten(envs.observation))
        limit = plan.kwargs.get("max_episode_steps") or gym.spec(envs.name).max_episode_steps
    not_compiled: str | None = "compile_env is off."
    if may_compile:
        with contextlib.closing(EnvPlan(plan.id, plan.kwargs, plan.wrappers, _BATCH).make()) as batch:
            if not (not_compiled := _compile(batch, has_masks)):
                seconds = _step_seconds(batch, has_masks, seed)
    return Facts(
        envs.observation_space, envs.action_space, has_masks, seconds, in_python, not_compiled, size, limit, *signals
    )


def _compile(envs: Envs, has_masks: bool) -> str | None:
    from paceline.translator import NotCompiled

    try:
        compile_as_set(envs, True, has_masks, threads=1)
    except NotCompiled as error:
        return str(error)
    return None


def at_random(envs: Envs, has_masks: bool, seed: int, history: int | None = 0) -> Sampler:
    policy = RandomPolicy(envs.observation_space, envs.action_space)
    return Sampler(envs, policy, seed=seed, history=history, use_masking=has_masks)


def _signals(envs: Envs, has_masks: bool, seed: int, steps: int) -> tuple[bool, bool]:
    """`is_sparse` and `is_shaped`. Divided by its spread, a sparse input is a rare shout that drowns the others."""
    sampler, layout = at_random(envs, has_masks, seed), envs.observation_layout
    boxes = [i for i, leaf in enumerate(layout.leaves.values()) if isinstance(leaf, Box)]
    times_set, largest, rewards = np.zeros(()), 0.0, set()
    for _ in range(steps):
        sampler.collect(1)
        inputs = np.concatenate([[], *(layout.flatten(envs.observation)[i].ravel() for i in boxes)], dtype=float)
        rewards.add(float(envs.reward[0]))
        times_set, largest = times_set + (inputs != 0), max(largest, np.abs(inputs).max(initial=0))
    is_sparse = np.sum(times_set <= 0.05 * steps) > times_set.size / 3 and largest < 100
    return bool(is_sparse), len(rewards) > steps / 2


def _step_seconds(envs: Envs, has_masks: bool, seed: int) -> float:
    """Under random actions, with the resets. Each round is twice as long, and the first ones only warm up."""
    sampler, steps = at_random(envs, has_masks, seed), 1
    while True:
        start, compiling = time.perf_counter(), Compiling.seconds
        sampler.collect(steps)
        took = time.perf_counter() - start
        if took > _SECONDS_TO_MEASURE / 2 and steps >= _BATCH and Compiling.seconds == compiling:
            return took / (steps * envs.num_envs)
        steps *= 2
