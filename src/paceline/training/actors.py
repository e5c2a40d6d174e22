"""Runs a policy on the sampler's arrays: reads the observation, writes the action, keeps the carry."""

from typing import Any

import numpy as np
import torch

from paceline import engine
from paceline.envs import Envs
from paceline.errors import SettingError, SpaceError
from paceline.experience import Transition
from paceline.experience.situation import MASK, Situation
from paceline.policies import Policy
from paceline.policies.normalizer import Normalizer
from paceline.spaces import map_tree


def make_actor(
    policy: Any, envs: Envs, step: Transition, deterministic: bool, generator: engine.Generator, eager: bool
) -> "PolicyActor | ForeignActor":
    if isinstance(policy, Policy):
        return PolicyActor(policy, envs, step, deterministic, generator, eager)
    if not (hasattr(policy, "predict") or callable(policy)):
        raise SettingError(
            f"{policy!r} is no policy. Pass a Policy, a function of observations, or an object with predict."
        )
    return ForeignActor(policy, envs, step, deterministic)


class _EnvTensors:
    """The sampler's arrays as tensors. Before an action, the flags and reward are still the last step's."""

    def __init__(self, envs: Envs, step: Transition) -> None:
        self.observation = map_tree(torch.from_numpy, step.observation)
        self.reward = torch.from_numpy(step.reward)
        self.terminated, self.truncated, self.stepped = map(
            torch.from_numpy, (envs.terminated, envs.truncated, envs.stepped)
        )

    def in_mid_episode(self) -> torch.Tensor:
        return self.stepped & ~(self.terminated | self.truncated)


class PolicyActor(_EnvTensors):
    def __init__(
        self,
        policy: Policy,
        envs: Envs,
        step: Transition,
        deterministic: bool,
        generator: engine.Generator,
        eager: bool,
    ) -> None:
        super().__init__(envs, step)
        self.policy, self.deterministic = policy, deterministic
        self.layout, self.action = envs.action_layout, map_tree(torch.from_numpy, step.action)
        self.extras = {name: torch.from_numpy(step.extras[name]) for name in policy.extras()}
        if MASK in step.extras:
            if not policy.takes_masks:
                raise SettingError(f"A {type(policy).__name__} can't apply action masks.")
            self.observation = Situation(self.observation, torch.from_numpy(step.extras[MASK]))
        shapes = policy.carry_shapes() | policy.learning_carry_shapes()
        self.carry = {name: torch.zeros(envs.num_envs, *shape) for name, shape in shapes.items()}
        self.act = engine.capture(self.decide, generator=generator, eager=eager)

    def decide(self) -> None:
        with torch.no_grad():
            goes_on = self.in_mid_episode()
            carry = {name: torch.where(goes_on.view(-1, *[1] * (x.ndim - 1)), x, 0.0) for name, x in self.carry.items()}
            action, carry, extras = self.policy.act(self.observation, carry, self.deterministic)
            for array, part in zip(self.layout.flatten(self.action), self.layout.flatten(action), strict=True):
                if part.shape != array.shape:
                    raise SpaceError(f"The policy's actions have shape {(*part.shape,)}, not {(*array.shape,)}.")
                array.copy_(part)
            for target, values in ((self.carry, carry), (self.extras, extras)):
                for name, tensor in target.items():
                    tensor.copy_(values[name])


class ForeignActor:
    """A function from a batch of observations to a batch of actions, or an object with SB3's `predict`.

    Under masks, either also gets `action_masks=`.
    """

    def __init__(self, policy: Any, envs: Envs, step: Transition, deterministic: bool) -> None:
        self._policy, self._envs, self._step, self._deterministic = policy, envs, step, deterministic
        self._state: Any = None
        self.carry: dict[str, torch.Tensor] = {}

    def act(self) -> None:
        envs, observation = self._envs, map_tree(np.copy, self._step.observation)
        masks = {"action_masks": self._step.extras[MASK].copy()} if MASK in self._step.extras else {}
        if hasattr(self._policy, "predict"):
            starts = envs.terminated | envs.truncated | ~envs.stepped
            options = {"state": self._state, "episode_start": starts, "deterministic": self._deterministic}
            action, self._state = self._policy.predict(observation, **options, **masks)
        else:
            action = self._policy(observation, **masks)
        layout = envs.action_layout
        for name, target, part in zip(
            layout.leaves, layout.flatten(self._step.action), layout.flatten(action), strict=True
        ):
            if np.shape(part) != target.shape:
                raise SpaceError(
                    f"The policy gave {name} of shape {np.shape(part)}, not a row for each env: {target.shape}."
                )
            target[...] = part


class StatisticsTracker(_EnvTensors):
    """Shows a normaliser each observation, and the discounted return up to each reward."""

    def __init__(self, normalizer: Normalizer, gamma: torch.Tensor, envs: Envs, step: Transition, eager: bool) -> None:
        super().__init__(envs, step)
        self.normalizer, self.gamma = normalizer, gamma
        self.returns = torch.zeros(envs.num_envs, dtype=torch.float64)
        self.track = engine.capture(self.observe, eager=eager)

    def observe(self) -> None:
        returns = self.returns * self.gamma + self.reward
        self.normalizer.observe(self.observation, returns, counted=self.stepped)
        self.returns.copy_(returns * self.in_mid_episode())
