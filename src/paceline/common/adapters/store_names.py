"""A store's content under the names, and in the shapes, that SB3's buffers give it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces

from paceline.common.vec_env.base import CUT
from paceline.errors import SpaceError
from paceline.experience.replay import Sample
from paceline.experience.store import Store
from paceline.experience.transition import Transition
from paceline.spaces import Layout, Tree, map_tree


class ReplayBufferSamples(NamedTuple):
    observations: Any
    actions: torch.Tensor
    next_observations: Any
    dones: torch.Tensor
    rewards: torch.Tensor
    discounts: torch.Tensor | None = None


def to_unit(space: Space, action: Any) -> Any:
    """A bounded Box's actions in [-1, 1], as SB3's replay holds them. Others stay as they are."""
    if not _is_scaled(space):
        return action
    return (action - (space.high + space.low) / 2) / ((space.high - space.low) / 2)  # type: ignore[attr-defined]


def _from_unit(space: Any, unit: Any) -> Any:
    return unit * ((space.high - space.low) / 2) + (space.high + space.low) / 2 if _is_scaled(space) else unit


def _is_scaled(space: Space) -> bool:
    is_floats = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
    return is_floats and space.is_bounded() and bool((space.low < space.high).all())  # type: ignore[attr-defined]


def _with_width(array: np.ndarray) -> np.ndarray:
    """SB3 gives a Discrete an axis of its own."""
    return array[:, None] if array.ndim == 1 else array


def flat_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def by_time(store: Store, read: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A copy of what `read` gives for some slots, with the step of time t in row `t % buffer_size`."""
    times = np.arange(max(store.written - store.length, 0), store.written)
    values = read(store.slot_at(times[:, None], np.arange(store.n_envs)).ravel())
    array = np.zeros((store.length, store.n_envs, *values.shape[1:]), values.dtype)
    array[times % store.length] = values.reshape(len(times), *array.shape[1:])
    array.flags.writeable = False
    return array


def _by_leaf(store: Store, layout: Layout, read: Callable[[str, np.ndarray], np.ndarray]) -> Tree:
    return layout.nest(by_time(store, functools.partial(read, name)) for name in layout.leaves)


def dones_of(store: Store) -> np.ndarray:
    terminated, truncated = store.columns["terminated"], store.columns["truncated"]
    return by_time(store, lambda slots: (terminated[slots] | truncated[slots]).astype(np.float32))


class StoreNames:
    """Arrays are [steps, envs, ...]. One that can be written to is the store's own memory."""

    store: Store

    @property
    def buffer_size(self) -> int:
        return self.store.length

    @property
    def full(self) -> bool:
        return self.store.written >= self.store.length

    def size(self) -> int:
        """Steps of all envs together."""
        return min(self.store.written, self.store.length)

    @property
    def observations(self) -> Tree:
        store = self.store
        return _by_leaf(store, store.observations, lambda name, slots: _with_width(store.values(name, slots)))

    @property
    def rewards(self) -> np.ndarray:
        store = self.store
        if store.written > store.length:
            return by_time(store, lambda slots: store.columns["reward"][slots])
        rewards = store.columns["reward"].reshape(store.rows, store.n_envs)[:-1]
        if not self.full and rewards[store.written].any():  # left from before it was cleared
            rewards[store.written :] = 0
        return rewards


class ReplayNames(StoreNames):
    """`Replay` gets its members of these names from here."""

    @property
    def pos(self) -> int:
        return self.store.written % self.store.length

    @property
    def next_observations(self) -> Tree:
        store = self.store
        return _by_leaf(store, store.observations, lambda name, slots: _with_width(store.successors(name, slots)))

    @property
    def actions(self) -> Tree:
        store, leaves = self.store, self.store.actions.leaves
        return _by_leaf(
            store, store.actions, lambda name, slots: flat_rows(to_unit(leaves[name], store.columns[name][slots]))
        )

    @property
    def dones(self) -> np.ndarray:
        return dones_of(self.store)

    @property
    def timeouts(self) -> np.ndarray:
        terminated, truncated = self.store.columns["terminated"], self.store.columns["truncated"]
        return by_time(self.store, lambda slots: (truncated[slots] & ~terminated[slots]).astype(np.float32))

    def _from_sb3(
        self, obs: Tree, next_obs: Tree, action: Tree, reward: Any, done: Any, infos: Sequence[dict[str, Any]]
    ) -> Transition:
        store, n = self.store, self.store.n_envs

        def shaped(layout: Layout, tree: Tree) -> Tree:
            parts = zip(layout.flatten(tree), layout.leaves.values(), strict=True)
            return layout.nest(np.asarray(part).reshape(n, *leaf.shape) for part, leaf in parts)

        try:
            before, after = shaped(store.observations, obs), shaped(store.observations, next_obs)
            action = _from_unit(store.actions.space, shaped(store.actions, action))
            reward, done = np.reshape(reward, n), np.reshape(done, n).astype(bool)
        except ValueError as error:
            raise SpaceError(f"add needs one of each value for each of the {n} envs: {error}") from None
        cut = np.zeros(n, bool)
        if not isinstance(infos, dict):  # a Gymnasium vector env's, whose users pass terminations as `done`
            cut[:] = [bool(info.get(CUT)) for info in infos]
        return Transition(before, action, reward, after, done & ~cut, done & cut, np.arange(n))


def as_sb3_samples(sample: Sample) -> ReplayBufferSamples:
    replay, normalizer = sample.source
    observations, rewards = [sample.observation, sample.next_observation], sample.reward
    if normalizer is not None:
        observations, rewards = [*map(normalizer.normalize_obs, observations)], normalizer.normalize_reward(rewards)
    tensor = functools.partial(torch.as_tensor, device=replay.device)
    before, after = (map_tree(lambda part: tensor(_with_width(part)), each) for each in observations)
    dones = sample.discount == 0 if replay.gamma else replay.store.columns["terminated"][sample.index]
    actions = map_tree(flat_rows, to_unit(replay.action_space, sample.action))
    dones, rewards, discounts = (
        tensor(column.astype(np.float32))[:, None] for column in (dones, rewards, sample.discount)
    )
    actions = map_tree(tensor, actions)
    return ReplayBufferSamples(before, actions, after, dones, rewards, discounts if replay.n_steps > 1 else None)


class SampleNames(Sample):
    """`Sample` gets from here the tensors of SB3's samples, under their plural names."""

    def __getattr__(self, name: str) -> Any:
        if name not in ReplayBufferSamples._fields:
            raise AttributeError(f"A batch has no {name!r}.")
        vars(self).update(as_sb3_samples(self)._asdict())
        return vars(self)[name]
