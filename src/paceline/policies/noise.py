"""Exploration that wraps a policy, or stands in for one."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.errors import SettingError, SpaceError
from paceline.policies.actions import BoxActions, is_bounded
from paceline.policies.policy import Carry, Decision, Policy
from paceline.policies.recipes import Recipe
from paceline.spaces import Tree


class ActionNoise(Recipe):
    """Noise on actions scaled to [-1, 1]. It is a formula: each env's state is in the policy's carry."""

    def __init__(self, mean: Any, sigma: Any) -> None:
        self.mean, self.sigma = (torch.tensor(np.asarray(x, np.float32)).reshape(-1) for x in (mean, sigma))
        if not (self.mean.isfinite().all() and self.sigma.isfinite().all() and (self.sigma >= 0).all()):
            raise SettingError(f"Action noise needs a finite mean and a sigma of 0 or more, not {mean} and {sigma}.")

    def following(self, previous: Tensor) -> Tensor:
        """The next noise, [envs, actions]. At an episode's start, `previous` is zero."""
        raise NotImplementedError

    def __repr__(self) -> str:
        args, kwargs = self._arguments
        return f"{type(self).__name__}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"


class NormalActionNoise(ActionNoise):
    def following(self, previous: Tensor) -> Tensor:
        return self.mean + self.sigma * torch.randn_like(previous)


class OrnsteinUhlenbeckActionNoise(ActionNoise):
    """dx = θ (mean - x) dt + σ √dt N(0, 1): noise that drifts, like a particle with friction."""

    def __init__(self, mean: Any, sigma: Any, theta: float = 0.15, dt: float = 1e-2) -> None:
        super().__init__(mean, sigma)
        if theta < 0 or dt <= 0:
            raise SettingError(f"theta must not be negative and dt must be positive, not {theta} and {dt}.")
        self.theta, self.dt = theta, dt

    def following(self, previous: Tensor) -> Tensor:
        pull = self.theta * self.dt * (self.mean - previous)
        return previous + pull + self.sigma * math.sqrt(self.dt) * torch.randn_like(previous)


class NoisyPolicy(Policy):
    """`policy` with noise added to its actions, apart for each env, unless they are to be deterministic."""

    def __init__(self, policy: Policy, noise: ActionNoise) -> None:
        super().__init__(policy.observation_space, policy.action_space)
        if not is_bounded(policy.action_space):
            raise SpaceError(f"Action noise needs a bounded Box of floats, not {policy.action_space}.")
        self.policy, self.noise = policy, noise
        self.actions = BoxActions(policy.action_space)  # type: ignore[arg-type]
        if not {len(noise.mean), len(noise.sigma)} <= {1, self.actions.size}:
            raise SettingError(f"{noise} doesn't fit {self.actions.size} actions. Give one number, or one for each.")
        self._key = f"action_noise_{len(policy.carry_shapes())}"

    def act(self, observation: Tree, carry: Carry, deterministic: bool) -> Decision:
        inner = {name: part for name, part in carry.items() if name != self._key}
        action, inner, _ = self.policy.act(observation, inner, deterministic)
        noise = carry[self._key]
        if not deterministic:
            noise = self.noise.following(noise)
            action = self.actions.to_env(self.actions.from_env(action) + noise)
        return Decision(action, {**inner, self._key: noise})

    def carry_shapes(self) -> dict[str, tuple[int, ...]]:
        return {**self.policy.carry_shapes(), self._key: (self.actions.size,)}
