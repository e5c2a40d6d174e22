"""An on-policy agent's rollout, as SB3's `rollout_buffer` shows it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box

from paceline.common.adapters.store_names import StoreNames, by_time, dones_of, flat_rows
from paceline.errors import SettingError
from paceline.spaces import map_tree
from paceline.training.feeds.rollout import RolloutFeed


class RolloutBufferSamples(NamedTuple):
    observations: Any
    actions: torch.Tensor
    old_values: torch.Tensor
    old_log_prob: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor


def unclipped(policy: Any, samples: np.ndarray) -> Any:
    """The policy's samples as actions in the env's terms, as `evaluate_actions` takes them."""
    space = policy.action_space
    if isinstance(space, Box) and not policy.squash_output and space.low.tobytes() == (-space.high).tobytes():
        return samples.reshape(len(samples), *space.shape).copy()  # the usual case, without PyTorch's overhead
    sample = torch.tensor(samples, device=policy.device)
    actions = policy.actions.unclipped(sample.tanh() if policy.squash_output else sample)
    return map_tree(lambda part: part.numpy(force=True), actions)


def _estimate(name: str) -> Any:
    def get(self: "RolloutBuffer") -> np.ndarray:
        self._feed.estimate_advantages()
        return self._feed.rollout.annotations[name].reshape(self.store.rows, self.store.n_envs)[:-1]

    return property(get, lambda buffer, value: np.copyto(get(buffer), value))


class RolloutBuffer(StoreNames):
    """Changes to `advantages` and `returns` at a rollout's end are learned from."""

    stands_for = None

    def __init__(self, feed: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(feed, RolloutFeed):
            raise SettingError(
                "A RolloutBuffer exists only as model.rollout_buffer. To gather transitions yourself, use "
                "paceline.Sampler; to change what an agent stores, set model.sampler.processor."
            )
        self._feed, self.store = feed, feed.rollout.store
        self.observation_space, self.action_space = self.store.observations.space, self.store.actions.space
        self.n_envs = self.store.n_envs

    @property
    def pos(self) -> int:
        return self.store.written

    @property
    def actions(self) -> np.ndarray:
        """Before any clipping."""
        samples, policy = self.store.columns["sample"], self._feed.learner.policy
        return by_time(self.store, lambda slots: flat_rows(unclipped(policy, samples[slots])).astype(np.float32))

    @property
    def log_probs(self) -> np.ndarray:
        return by_time(self.store, lambda slots: self.store.columns["log_prob"][slots])

    @property
    def episode_starts(self) -> np.ndarray:
        starts = np.roll(dones_of(self.store), 1, axis=0)
        starts[0] = self._feed.starts_episodes
        return starts

    values, advantages, returns = _estimate("value"), _estimate("advantage"), _estimate("target")
    rewards = StoreNames.rewards.setter(lambda self, value: np.copyto(self.rewards, value))  # type: ignore[attr-defined]

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """Anew, after a change to `rewards`. The rollout itself knows what SB3 needs the two arguments for."""
        self._feed.estimate_advantages(anew=True)

    def get(self, batch_size: int | None = None) -> Iterator[RolloutBufferSamples]:
        """One pass in a random order, which leaves training's own order as it is."""
        arrays = self.observations, self.actions, self.values, self.log_probs, self.advantages, self.returns
        device = self._feed.learner.device
        columns = map_tree(lambda x: torch.tensor(x.reshape(-1, *x.shape[2:]), device=device), arrays)
        order = torch.from_numpy(np.random.permutation(self.pos * self.n_envs))
        for rows in order.split(batch_size or len(order)):
            yield RolloutBufferSamples(*map_tree(lambda column: column[rows], columns))  # noqa: B023
