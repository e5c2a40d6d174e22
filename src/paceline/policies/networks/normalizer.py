"""Running statistics of observations and returns, kept in the policy and saved with it."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from paceline.errors import SettingError
from paceline.experience.store import Store
from paceline.policies.recipes import Recipe
from paceline.spaces import Layout, Tree, is_image

# VecNormalize's prior, a ten-thousandth of an observation at 0, would swamp the variance of a value like 1e9 ± 1.
_NO_PRIOR = 1e-30
_COUNTLESS, _ROUNDING = 1e60, 1e-20
_CHUNK = 4096  # stored observations that are read at a time


class RunningMoments(nn.Module):
    """A mean and variance, merged batch by batch (Chan, Golub and LeVeque 1979) in float64."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...], prior_count: float) -> None:
        """It starts as if it had seen `prior_count` values with mean 0 and variance 1."""
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("count", torch.tensor(prior_count, dtype=torch.float64))

    def update(self, values: Tensor, counted: Tensor | None = None) -> None:
        """`counted`, if given, marks which of a batch of numbers to take."""
        values = values.double()
        weights = 1.0 if counted is None else counted.double()
        self.count += len(values) if counted is None else counted.sum()
        before = (values - self.mean) * weights
        self.mean += before.sum(0) / self.count
        self.var += (before * (values - self.mean) - self.var * weights).sum(0) / self.count

    def freeze(self) -> None:
        """By a count that no further values can move. What never varied isn't magnified, in case it later does."""
        self.var.copy_(torch.where(self.var > _ROUNDING * self.mean.square() + _NO_PRIOR**0.5, self.var, 1.0))
        self.count.fill_(_COUNTLESS)


class Normalizer(nn.Module, Recipe):
    """Standardises Box observations other than images, and scales rewards by the spread of discounted returns.

    The arguments and the arithmetic are those of SB3's `VecNormalize`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        norm_obs: bool = True,
        norm_reward: bool = True,
        clip_obs: float = 10.0,
        clip_reward: float = 10.0,
        epsilon: float = 1e-8,
        norm_obs_keys: Collection[str] | None = None,
    ) -> None:
        super().__init__()
        if not all(isinstance(x, int | float) and x > 0 for x in (clip_obs, clip_reward, epsilon)):
            raise SettingError("clip_obs, clip_reward and epsilon must be positive numbers.")
        self._layout = Layout(observation_space, "observation")
        self.clip_obs, self.clip_reward, self.epsilon = clip_obs, clip_reward, epsilon
        self.observations: Any = nn.ModuleDict(
            {
                str(i): RunningMoments(leaf.shape, _NO_PRIOR)
                for i, leaf in enumerate(self._layout.leaves.values())
                if norm_obs and isinstance(leaf, spaces.Box) and not is_image(leaf)
            }
        )
        self.returns = RunningMoments((), prior_count=1e-4) if norm_reward else None
        if norm_obs_keys is not None:
            chosen = {f"observation.{key}" for key in norm_obs_keys}
            if unknown := chosen - self._layout.leaves.keys():
                raise SettingError(f"norm_obs_keys asks for {min(unknown)}, which {observation_space} lacks.")
            self.exempt(self._layout.leaves.keys() - chosen)

    @property
    def is_active(self) -> bool:
        return len(self.observations) > 0 or self.returns is not None

    @property
    def normalized_parts(self) -> set[str]:
        return {name for i, name in enumerate(self._layout.leaves) if str(i) in self.observations}

    @property
    def is_blank(self) -> bool:
        """Whether it has seen nothing yet."""
        return all(each.count < 1 for each in self.modules() if isinstance(each, RunningMoments))

    def exempt(self, names: Collection[str]) -> None:
        """Leaves these parts of the observation as they are."""
        for i, name in enumerate(self._layout.leaves):
            if name in names and str(i) in self.observations:
                del self.observations[str(i)]

    def normalize_observation(self, observation: Tree) -> Tree:
        parts = self._layout.flatten(observation)
        for i, moments in self.observations.items():
            scale = (moments.var + self.epsilon).rsqrt().float()
            parts[int(i)] = ((parts[int(i)] - moments.mean).float() * scale).clamp(-self.clip_obs, self.clip_obs)
        return self._layout.nest(parts)

    def scale_reward(self, reward: Tensor) -> Tensor:
        if self.returns is None:
            return reward
        return (reward * (self.returns.var + self.epsilon).rsqrt().float()).clamp(-self.clip_reward, self.clip_reward)

    def observe(self, observation: Tree, returns: Tensor, counted: Tensor) -> None:
        parts = self._layout.flatten(observation)
        for i, moments in self.observations.items():
            moments.update(parts[int(i)])
        if self.returns is not None:
            self.returns.update(returns, counted)

    def observe_stored(self, store: Store, first_time: int, gamma: float) -> None:
        """Counts the transitions in `store`'s rows from `first_time` on, as if they had been sampled."""
        times = np.arange(max(first_time, store.written - store.length), store.written)
        grid = store.slot_at(times[:, None], np.arange(store.n_envs))
        is_filled, names = store.is_filled(grid), list(self._layout.leaves)
        slots = grid[is_filled]
        for i, moments in self.observations.items():
            for start in range(0, len(slots), _CHUNK):
                values = store.values(names[int(i)], slots[start : start + _CHUNK])
                moments.update(torch.as_tensor(values, device=moments.mean.device))
        if self.returns is not None and len(slots):
            returns, continues = store.columns["reward"][grid].astype(float), store.continues(grid) & is_filled
            for t in range(1, len(times)):
                returns[t] += gamma * continues[t - 1] * returns[t - 1]
            self.returns.update(torch.as_tensor(returns[is_filled], device=self.returns.mean.device))
