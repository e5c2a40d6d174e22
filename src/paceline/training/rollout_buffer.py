"""An on-policy agent's rollout, as SB3's `rollout_buffer` shows it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box

from paceline.errors import SettingError
from paceline.experience.sb3_names import StoreNames, flat_rows
from paceline.spaces import map_tree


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
    def get(buffer: "RolloutBuffer") -> np.ndarray:
        buffer._agent._estimate_advantages()
        return buffer._agent.rollout.annotations[name].reshape(buffer.store.rows, buffer.store.n_envs)[:-1]

    return property(get, lambda buffer, value: np.copyto(get(buffer), value))


class RolloutBuffer(StoreNames):
    """Changes to `advantages` and `returns` at a rollout's end are learned from."""

    def __init__(self, agent: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(agent, "rollout"):
            raise SettingError(
                "A RolloutBuffer exists only as model.rollout_buffer. To gather transitions yourself, use "
                "paceline.Sampler; to change what an agent stores, set model.sampler.processor."
            )
        self._agent, self.store = agent, agent.rollout.store

    @property
    def pos(self) -> int:
        return self.store.written

    @property
    def actions(self) -> np.ndarray:
        """Before any clipping."""
        samples, policy = self.store.columns["sample"], self._agent.policy
        return self._gather(lambda slots: flat_rows(unclipped(policy, samples[slots])).astype(np.float32))

    @property
    def log_probs(self) -> np.ndarray:
        return self._gather(lambda slots: self.store.columns["log_prob"][slots])

    @property
    def episode_starts(self) -> np.ndarray:
        starts = np.roll(self._gather(self._ends), 1, axis=0)
        starts[0] = self._agent._starts_episodes
        return starts

    values, advantages, returns = _estimate("value"), _estimate("advantage"), _estimate("target")
    rewards = StoreNames.rewards.setter(lambda self, value: np.copyto(self.rewards, value))  # type: ignore[attr-defined]

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """Anew, after a change to `rewards`. The rollout itself knows what SB3 needs the two arguments for."""
        self._agent._estimate_advantages(anew=True)

    def get(self, batch_size: int | None = None) -> Iterator[RolloutBufferSamples]:
        """One pass in a random order, which leaves training's own order as it is."""
        arrays = self.observations, self.actions, self.values, self.log_probs, self.advantages, self.returns
        columns = map_tree(lambda x: torch.tensor(x.reshape(-1, *x.shape[2:]), device=self._agent.device), arrays)
        order = torch.from_numpy(np.random.permutation(self.pos * self.n_envs))
        for rows in order.split(batch_size or len(order)):
            yield RolloutBufferSamples(*map_tree(lambda column: column[rows], columns))  # noqa: B023
