"""Runs a policy on the sampler's arrays: reads the observation, writes the action, keeps the carry."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from paceline import engine
from paceline.engine.captured import stage_of
from paceline.engine.devices import Mirror
from paceline.engine.driver import Stage
from paceline.envs import Envs
from paceline.errors import SettingError, SpaceError
from paceline.experience import Transition
from paceline.experience.situation import MASK, Situation
from paceline.policies import Policy
from paceline.policies.networks.normalizer import Normalizer
from paceline.policies.policy import sampling_carry_shapes
from paceline.spaces import map_tree


def make_actor(
    policy: Any, envs: Envs, step: Transition, deterministic: bool, **capture_options: Any
) -> "PolicyActor | ForeignActor":
    if isinstance(policy, Policy):
        return PolicyActor(policy, envs, step, deterministic, **capture_options)
    if not (hasattr(policy, "predict") or callable(policy)):
        raise SettingError(
            f"{policy!r} is no policy. Pass a Policy, a function of observations, or an object with predict."
        )
    return ForeignActor(policy, envs, step, deterministic)


class _OnEnvTensors:
    """Captured code that reads the sampler's arrays. Before an action, the flags and reward are the last step's."""

    function: engine.Captured

    def __init__(self, envs: Envs, step: Transition, device: torch.device) -> None:
        self._inputs, self._outputs, self._memory = Mirror(device), Mirror(device), Mirror(device)
        self.observation = map_tree(self._inputs.add, step.observation)
        self.terminated, self.truncated, self.stepped = map(
            self._inputs.add, (envs.terminated, envs.truncated, envs.stepped)
        )
        self._remembered: dict[str, np.ndarray] = {}

    def stage(self) -> Stage:
        return Stage(self._run_on_device) if self._inputs.is_apart else stage_of(self.function)

    def _run_on_device(self) -> None:
        self._inputs.upload()
        self.function()

    def _remember(self, name: str, zeros: np.ndarray) -> torch.Tensor:
        self._remembered[name] = zeros
        return self._memory.add(zeros)

    @contextlib.contextmanager
    def memory(self) -> Iterator[dict[str, np.ndarray]]:
        """What it carries from step to step, to read or to write."""
        self._memory.download()
        yield self._remembered
        self._memory.upload()

    def in_mid_episode(self) -> torch.Tensor:
        return self.stepped & ~(self.terminated | self.truncated)


class PolicyActor(_OnEnvTensors):
    def __init__(
        self, policy: Policy, envs: Envs, step: Transition, deterministic: bool, **capture_options: Any
    ) -> None:
        super().__init__(envs, step, policy.device)
        self.policy, self.deterministic = policy, deterministic
        self.layout, self.action = envs.action_layout, map_tree(self._outputs.add, step.action)
        self.extras = {name: self._outputs.add(step.extras[name]) for name in policy.extras()}
        if MASK in step.extras:
            if not policy.takes_masks:
                raise SettingError(f"A {type(policy).__name__} can't apply action masks.")
            self.observation = Situation(self.observation, self._inputs.add(step.extras[MASK]))
        self.carry = {
            name: self._remember(f"carry.{name}", np.zeros((envs.num_envs, *shape), np.float32))
            for name, shape in sampling_carry_shapes(policy).items()
        }
        self.function = engine.capture(self.decide, device=policy.device, **capture_options)

    def _run_on_device(self) -> None:
        """The env needs the action, so here the host must wait, and can see for free whether all went well."""
        super()._run_on_device()
        self._outputs.download()
        engine.raise_failed_checks()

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
        self.function = None

    def memory(self) -> contextlib.AbstractContextManager[dict[str, np.ndarray]]:
        return contextlib.nullcontext({})

    def stage(self) -> Stage:
        return Stage(self._act)

    def _act(self) -> None:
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


class StatisticsTracker(_OnEnvTensors):
    """Shows a normaliser each observation, and the discounted return up to each reward."""

    def __init__(
        self, normalizer: Normalizer, gamma: torch.Tensor, envs: Envs, step: Transition, **capture_options: Any
    ) -> None:
        super().__init__(envs, step, gamma.device)
        self.normalizer, self.gamma, self.reward = normalizer, gamma, self._inputs.add(step.reward)
        self.returns = self._remember("discounted_returns", np.zeros(envs.num_envs))
        self.function = engine.capture(self.observe, device=gamma.device, **capture_options)

    def observe(self) -> None:
        returns = self.returns * self.gamma + self.reward
        self.normalizer.observe(self.observation, returns, counted=self.stepped)
        self.returns.copy_(returns * self.in_mid_episode())
