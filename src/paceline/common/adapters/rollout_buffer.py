"""An on-policy agent's rollout, as SB3's `rollout_buffer` shows it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from paceline.common.adapters.array_buffers import (
    MaskableRolloutBuffer,
    MaskableRolloutBufferSamples,
    RolloutBuffer,
    RolloutBufferSamples,
    shuffled,
)
from paceline.common.adapters.store_names import StoreNames, by_time, dones_of, flat_rows, with_width
from paceline.common.preprocessing import get_action_dim, get_obs_shape
from paceline.errors import SettingError
from paceline.experience.situation import MASK
from paceline.spaces import map_tree
from paceline.training.parts import parts_of


def unclipped(policy: Any, samples: np.ndarray) -> Any:
    """The policy's samples as actions, as `evaluate_actions` takes them."""
    space = policy.action_space
    is_symmetric = isinstance(space, Box) and not policy.squash_output and (space.low == -space.high).all()
    if is_symmetric or vars(policy).get("is_routed") or (isinstance(space, Discrete) and not space.start):
        return samples.reshape(len(samples), *space.shape).copy()  # the usual cases, without PyTorch's overhead
    sample = torch.tensor(samples, device=policy.device)
    actions = policy.actions.unclipped(sample.tanh() if policy.squash_output else sample)
    return map_tree(lambda part: part.numpy(force=True), actions)


def _estimate(name: str) -> Any:
    def get(self: "RolloutView") -> np.ndarray:
        self._feed.estimate_advantages()
        return self._feed.rollout.annotations[name].reshape(self.store.rows, self.store.n_envs)[:-1]

    return property(get, lambda buffer, value: _fill(get(buffer), value))


def _fill(array: np.ndarray, value: Any) -> None:
    """SB3's arrays are flat once they have been drawn from, so either shape may be assigned."""
    value = np.asarray(value)
    array[...] = value.reshape(array.shape[::-1]).T if value.shape == (array.size, 1) else value


def _setting(name: str) -> Any:
    return property(lambda self: self._agent.numbers[name], lambda self, value: self._assign(name, value))


class RolloutView(StoreNames, RolloutBuffer):  # type: ignore[override]
    """Changes to `advantages` and `returns` at a rollout's end are learned from.

    Code that calls `reset` means to fill it for itself, so from then on it is a `RolloutBuffer` of plain arrays.
    """

    generator_ready = False
    _feed: Any

    def __init__(self, agent: Any) -> None:
        self._agent, self._feed = agent, parts_of(agent).feed
        self.observation_space, self.action_space = agent.observation_space, agent.action_space
        self.device = agent.device

    @property
    def store(self) -> Any:  # type: ignore[override]
        if self._feed.envs is None:
            raise AttributeError("An agent without an env has no rollout. Pass env= to load, or call set_env.")
        return self._feed.rollout.store

    n_envs = property(lambda self: self._feed.n_envs)
    pos = property(lambda self: self.store.written)
    obs_shape = property(lambda self: get_obs_shape(self.observation_space))
    action_dim = property(lambda self: get_action_dim(self.action_space))
    gamma, gae_lambda = _setting("gamma"), _setting("gae_lambda")
    values, advantages, returns = _estimate("value"), _estimate("advantage"), _estimate("target")
    rewards = StoreNames.rewards.setter(lambda self, value: _fill(self.rewards, value))  # type: ignore[attr-defined]
    buffer_size = StoreNames.buffer_size.setter(lambda self, value: self._assign("n_steps", value))  # type: ignore[attr-defined]

    def _assign(self, setting: str, value: Any) -> None:
        setattr(self._agent, setting, value)
        self._feed.sync()

    def _actions_at(self, slots: np.ndarray) -> np.ndarray:
        return flat_rows(unclipped(self._feed.learner.policy, self.store.columns["sample"][slots])).astype(np.float32)

    @property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        """Before any clipping."""
        return by_time(self.store, self._actions_at)

    @property
    def log_probs(self) -> np.ndarray:  # type: ignore[override]
        return by_time(self.store, lambda slots: self.store.columns["log_prob"][slots])

    @property
    def episode_starts(self) -> np.ndarray:  # type: ignore[override]
        starts = np.roll(dones_of(self.store), 1, axis=0)
        starts[0] = self._feed.starts_episodes
        return starts

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """Anew, after a change to `rewards`. The rollout itself knows what SB3 needs the two arguments for."""
        self._feed.estimate_advantages(anew=True)

    def get(self, batch_size: int | None = None) -> Iterator[Any]:
        """One pass in a random order, which leaves training's own order as it is."""
        whole = self._arrays()
        for chosen in shuffled(len(whole[1]), batch_size):
            yield self._taken(whole, chosen)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        return self._taken(self._arrays(), batch_inds)

    def _arrays(self) -> tuple[Any, ...]:
        """What a sample holds, for one env after another."""
        if self._feed.learner.has_memory:
            raise SettingError("Paceline has no rollout_buffer.get for a policy with memory. Override update instead.")
        self._feed.estimate_advantages()
        store, estimates = self.store, self._feed.rollout.annotations
        slots = store.filled_slots()
        slots = slots[np.argsort(slots % store.n_envs, kind="stable")] if store.n_envs > 1 else slots
        observations = store.observations.nest(with_width(store.values(name, slots)) for name in store.pool)
        numbers = estimates["value"], store.columns["log_prob"], estimates["advantage"], estimates["target"]
        masks = [store.columns[MASK][slots].astype(np.float32)] if MASK in store.extras else []
        return observations, self._actions_at(slots), *(column[slots] for column in numbers), *masks

    def _taken(self, whole: tuple[Any, ...], chosen: np.ndarray) -> Any:
        kind: Any = (
            RolloutBufferSamples if len(whole) == len(RolloutBufferSamples._fields) else MaskableRolloutBufferSamples
        )
        return kind(*map_tree(lambda array: self.to_torch(array[chosen], copy=False), whole))

    def add(self, *args: Any, **kwargs: Any) -> None:
        self.reset()
        self.add(*args, **kwargs)

    def reset(self) -> None:
        agent: Any = self._agent
        arguments = agent.n_steps, self.observation_space, self.action_space, self.device, self.gae_lambda, self.gamma
        plain: Any = (MaskableRolloutBuffer if agent.policy.use_masking else RolloutBuffer)(
            *arguments, n_envs=self.n_envs
        )
        self.__class__ = type(plain)
        del self._agent, self._feed
        vars(self).update(vars(plain))


class MaskableRolloutView(RolloutView, MaskableRolloutBuffer):  # type: ignore[override]
    mask_dims = property(lambda self: self.store.columns[MASK].shape[1])

    @property
    def action_masks(self) -> np.ndarray:
        return by_time(self.store, lambda slots: self.store.columns[MASK][slots].astype(np.float32))
