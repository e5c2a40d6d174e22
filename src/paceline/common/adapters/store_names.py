"""A store's content under the names, and in the shapes, that SB3's buffers give it."""

import functools
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces

from paceline.common.preprocessing import get_action_dim, get_obs_shape
from paceline.common.utils import get_device
from paceline.common.vec_env.base import CUT
from paceline.errors import SpaceError
from paceline.experience.replay import Replay, Sample
from paceline.experience.store import Store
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


def _is_scaled(space: Space) -> bool:
    is_floats = isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)
    return is_floats and space.is_bounded() and bool((space.low < space.high).all())  # type: ignore[attr-defined]


def with_width(array: np.ndarray) -> np.ndarray:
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


class Conversions:
    """What all of SB3's buffers have for making samples."""

    def to_torch(self: Any, array: np.ndarray, copy: bool = True) -> torch.Tensor:
        tensor = torch.from_numpy(np.array(array) if copy else np.asarray(array))
        return tensor if self.device == tensor.device else tensor.to(self.device)

    @staticmethod
    def _normalize_obs(obs: Tree, env: Any = None) -> Tree:
        return obs if env is None else env.normalize_obs(obs)

    @staticmethod
    def _normalize_reward(reward: np.ndarray, env: Any = None) -> np.ndarray:
        return reward if env is None else env.normalize_reward(reward).astype(np.float32)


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
        return _by_leaf(store, store.observations, lambda name, slots: with_width(store.values(name, slots)))

    @property
    def rewards(self) -> np.ndarray:
        store = self.store
        if store.written > store.length:
            return by_time(store, lambda slots: store.columns["reward"][slots])
        rewards = store.columns["reward"].reshape(store.rows, store.n_envs)[:-1]
        if not self.full and rewards[store.written].any():  # left from before it was cleared
            rewards[store.written :] = 0
        return rewards


class ReplayNames(StoreNames, Conversions):
    """`Replay` gets its members of these names from here."""

    @property
    def pos(self) -> int:
        return self.store.written % self.store.length

    @property
    def next_observations(self) -> Tree:
        store = self.store
        return _by_leaf(store, store.observations, lambda name, slots: with_width(store.successors(name, slots)))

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

    obs_shape = property(lambda self: get_obs_shape(self.observation_space))
    action_dim = property(lambda self: get_action_dim(self.action_space))

    def _get_samples(self: Any, batch_inds: np.ndarray, env: Any = None) -> ReplayBufferSamples:
        """One step from each of these rows, of an env that is drawn at random."""
        store, rows = self.store, np.asarray(batch_inds)
        times = rows + (store.written - 1 - rows) // store.length * store.length
        steps = store.read(store.slot_at(times, np.random.randint(store.n_envs, size=len(rows))))
        return _adapter_of(self).samples(steps, steps.terminated, None, env)

    def _add_step(self: Any, obs: Tree, next_obs: Tree, action: Tree, reward: Any, done: Any, infos: Any) -> None:
        _adapter_of(self).add(obs, next_obs, action, reward, done, infos)

    def __reduce__(self: Any) -> tuple[Any, ...]:
        """Its kernels hold the addresses of its arrays, so a copy is made as loading makes one."""
        self.save(file := io.BytesIO())
        file.seek(0)
        return type(self).load, (file,)


class _Adapter:
    """Between one replay and SB3's forms. What depends only on the spaces is worked out once, since a call is short."""

    def __init__(self, replay: Any) -> None:
        store, space = replay.store, replay.action_space
        self._replay, self._step = replay, store.blank_transition()
        self._append = store.attach(self._step, np.ones(store.n_envs, bool))
        trees = self._step.observation, self._step.next_observation, self._step.action
        self._layouts = store.observations, store.observations, store.actions
        targets = [x for layout, tree in zip(self._layouts, trees, strict=True) for x in layout.flatten(tree)]
        self._targets = [(x, x.shape) for x in (*targets, self._step.reward, self._step.terminated)]
        self._views: tuple[Any, ...] = (None,)
        self._is_flat = all(isinstance(tree, np.ndarray) for tree in trees)
        self._centre = self._radius = None
        if _is_scaled(space) and not ((space.low == -1) & (space.high == 1)).all():
            self._centre, self._radius = (space.high + space.low)[None] / 2, (space.high - space.low)[None] / 2

    def add(self, obs: Tree, next_obs: Tree, action: Tree, reward: Any, done: Any, infos: Any) -> None:
        step, sources = self._step, (obs, next_obs, action)
        if self._replay.store.extras:
            raise SpaceError(f"This store needs the extra {next(iter(step.extras))!r} with every transition.")
        if not self._is_flat:
            sources = [x for layout, tree in zip(self._layouts, sources, strict=True) for x in layout.flatten(tree)]  # type: ignore[assignment]
        try:
            for (target, shape), source in zip(self._targets, (*sources, reward, done), strict=True):
                target[...] = source if getattr(source, "shape", None) == shape else np.reshape(source, shape)
        except ValueError as error:
            raise SpaceError(f"add needs one of each value for each of the {len(step)} envs: {error}") from None
        if self._radius is not None:
            step.action *= self._radius
            step.action += self._centre
        step.truncated.fill(False)
        # A dict is a Gymnasium vector env's infos, whose users pass terminations as `done`.
        if True in (ended := step.terminated.tolist()) and not isinstance(infos, dict):
            for i, info in enumerate(infos if getattr(self._replay, "handle_timeout_termination", True) else ()):
                if ended[i] and info.get(CUT):
                    step.terminated[i], step.truncated[i] = False, True
        self._append()

    def copied(self, batch: Any) -> ReplayBufferSamples | None:
        """As `samples`, in half the time, from the arrays of a reader. None unless the case is the usual one."""
        replay = self._replay
        if not (self._is_flat and replay.gamma and replay.n_steps == 1 and replay.device.type == "cpu"):
            return None
        if self._views[0] is not batch:
            action = flat_rows(batch.action)
            # NumPy is slow to broadcast short rows.
            scaling = [np.tile(x.ravel(), (len(action), 1)) for x in (self._centre, self._radius) if x is not None]
            shaped = map(with_width, (batch.observation, batch.next_observation, batch.discount, batch.reward))
            self._views = batch, action, scaling, *shaped
        _, action, scaling, before, after, discounts, rewards = self._views
        action = _as_action((action - scaling[0]) / scaling[1] if scaling else action.copy())
        arrays = before.copy(), action, after.copy(), np.logical_not(discounts).astype(np.float32), rewards.copy()
        return ReplayBufferSamples(*map(torch.from_numpy, arrays))

    def samples(self, batch: Any, dones: np.ndarray, discounts: Any, env: Any) -> ReplayBufferSamples:
        """`batch` has arrays that the samples may keep."""
        before, after, action, rewards = batch.observation, batch.next_observation, batch.action, batch.reward
        if env is not None:
            before, after = env.normalize_obs(before), env.normalize_obs(after)
            rewards = env.normalize_reward(rewards).astype(np.float32)
        if self._radius is not None:
            action = (action - self._centre) / self._radius
        columns = (
            dones.astype(np.float32)[:, None],
            rewards[:, None],
            *([] if discounts is None else [discounts[:, None]]),
        )
        if self._is_flat:
            tensors = [*map(torch.from_numpy, (with_width(before), _as_action(action), with_width(after), *columns))]
        else:
            arrays = map_tree(with_width, before), map_tree(_as_action, action), map_tree(with_width, after), *columns
            tensors = map_tree(torch.from_numpy, arrays)
        if (device := self._replay.device).type != "cpu":
            tensors = map_tree(lambda tensor: tensor.to(device), tuple(tensors))
        return ReplayBufferSamples(*tensors)


def _as_action(action: np.ndarray) -> np.ndarray:
    action = action if action.ndim == 2 else flat_rows(action)
    return action.astype(np.float32) if action.dtype == np.float64 else action


def _adapter_of(replay: Any) -> _Adapter:
    if "_sb3_adapter" not in (own := vars(replay)):
        own["_sb3_adapter"] = _Adapter(replay)
    return own["_sb3_adapter"]


def as_sb3_samples(sample: Sample) -> ReplayBufferSamples:
    replay, normalizer = sample.source
    dones = sample.discount == 0 if replay.gamma else replay.store.columns["terminated"][sample.index]
    return _adapter_of(replay).samples(sample, dones, sample.discount if replay.n_steps > 1 else None, normalizer)


class StoredBuffer(Replay):
    """What SB3's `ReplayBuffer` makes: a `Replay` with its arguments. It always stores each observation once.

    Without `handle_timeout_termination`, every `done` that is added counts as a termination.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **options: Any,
    ) -> None:
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        options.setdefault("seed", np.random.randint(2**31))  # so that seeding NumPy fixes the draws, as in SB3
        super().__init__(buffer_size, observation_space, action_space, n_envs, **options)
        self.device = get_device(device)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if env is not None or type(batch_size) is not int or batch_size < 1:
            return as_sb3_samples(super().sample(batch_size, env))
        batch = self._draw_batch(batch_size).arrays
        return _adapter_of(self).copied(batch) or as_sb3_samples(self._kept(batch, None))

    def reset(self) -> None:
        self._take_over(Replay(1, self.observation_space, self.action_space))

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.device, self.n_envs, self.optimize_memory_usage, self.handle_timeout_termination
        return type(self), (self.capacity, self.observation_space, self.action_space, *options), self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)


class SampleNames(Sample):
    """`Sample` gets from here the tensors of SB3's samples, under their plural names."""

    def __getattr__(self, name: str) -> Any:
        if name not in ReplayBufferSamples._fields:
            raise AttributeError(f"A batch has no {name!r}.")
        vars(self).update(as_sb3_samples(self)._asdict())
        return vars(self)[name]
