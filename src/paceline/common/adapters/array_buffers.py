"""SB3's buffers as plain arrays of [steps, envs, ...], which a subclass may read, write and add to."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from torch import Tensor

from paceline import archive, extensions
from paceline.common.adapters.store_names import Conversions, ReplayBufferSamples, StoredBuffer
from paceline.common.overrides import OF_BUFFERS, overridden, patchable
from paceline.common.preprocessing import get_action_dim, get_obs_shape
from paceline.common.utils import get_device
from paceline.common.vec_env.base import CUT
from paceline.envs.masks import MaskLayout
from paceline.errors import SettingError, SpaceError
from paceline.experience import Replay
from paceline.experience.memory import require_memory
from paceline.policies import recipes, snapshots
from paceline.spaces import Layout, Tree, map_tree


class RolloutBufferSamples(NamedTuple):
    observations: Any
    actions: Tensor
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor


class MaskableRolloutBufferSamples(NamedTuple):
    observations: Any
    actions: Tensor
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor
    action_masks: Tensor


class _AnyReplay(abc.ABCMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        """An agent's own replay has the same interface."""
        return (cls in (BaseBuffer, ReplayBuffer) and isinstance(instance, Replay)) or cls in type(instance).__mro__


@patchable(OF_BUFFERS)
class BaseBuffer(Conversions, extensions.Buffer, metaclass=_AnyReplay):
    def __init__(
        self, buffer_size: int, observation_space: Space, action_space: Space, device: Any = "auto", n_envs: int = 1
    ) -> None:
        super().__init__()
        self.buffer_size, self.n_envs, self.device = int(buffer_size), n_envs, get_device(device)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), get_action_dim(action_space)
        self.pos, self.full = 0, False

    @staticmethod
    def swap_and_flatten(arr: np.ndarray) -> np.ndarray:
        """To [envs * steps, ...], one env after another, with at least one further axis."""
        return arr.swapaxes(0, 1).reshape(arr.shape[0] * arr.shape[1], *(arr.shape[2:] or [1]))

    def size(self) -> int:
        return self.buffer_size if self.full else self.pos

    def add(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def extend(self, *args: Any) -> None:
        """Each argument has a row for each step."""
        for step in zip(*args, strict=True):
            self.add(*step)

    def reset(self) -> None:
        self.pos, self.full = 0, False

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if not (size := BaseBuffer.size(self)):
            raise SettingError("The buffer is empty, so nothing can be drawn.")
        return self._get_samples(np.random.randint(size, size=batch_size), env=env)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        raise NotImplementedError

    def _zeros(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        return np.zeros((self.buffer_size, self.n_envs, *shape), dtype)

    def _zero_observations(self) -> Any:
        layout = Layout(self.observation_space, "observation")
        return layout.nest(self._zeros(*leaf.shape or [1], dtype=leaf.dtype) for leaf in layout.leaves.values())

    def _put(self, arrays: Any, step: Any, row: int) -> None:
        if isinstance(arrays, dict):
            for key, array in arrays.items():
                self._put(array, step[key], row)
            return
        values = step.numpy(force=True) if isinstance(step, Tensor) else np.asarray(step)
        try:
            arrays[row] = values.reshape(arrays.shape[1:]) if values.ndim else values
        except ValueError:
            raise SpaceError(
                f"add needs the shape {arrays.shape[1:]}, a row for each env, not {values.shape}."
            ) from None


@patchable(OF_BUFFERS)
class ReplayBuffer(BaseBuffer):
    """A subclass has SB3's arrays. This class itself gives a `Replay` with the same interface, which is faster."""

    stands_for = Replay
    handle_timeout_termination = True
    optimize_memory_usage = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        is_plain = cls is ReplayBuffer and (args or kwargs) and not overridden(cls, OF_BUFFERS)
        return StoredBuffer(*args, **kwargs) if is_plain else super().__new__(cls)

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
    ) -> None:
        """Each observation is stored twice, whatever `optimize_memory_usage` says."""
        super().__init__(max(int(buffer_size) // n_envs, 1), observation_space, action_space, device, n_envs)
        leaves = Layout(observation_space, "observation").leaves.values()
        size = sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
        require_memory(
            self.buffer_size * n_envs, 2 * size + 4 * self.action_dim + 12, "transitions", "Lower buffer_size.", n_envs
        )
        self.handle_timeout_termination = handle_timeout_termination
        self.observations, self.next_observations = self._zero_observations(), self._zero_observations()
        self.actions = self._zeros(self.action_dim, dtype=self._maybe_cast_dtype(action_space.dtype))
        self.rewards, self.dones, self.timeouts = self._zeros(), self._zeros(), self._zeros()

    @staticmethod
    def _maybe_cast_dtype(dtype: Any) -> Any:
        return np.float32 if dtype == np.float64 else dtype

    def add(self, obs: Tree, next_obs: Tree, action: Any, reward: Any, done: Any, infos: Sequence[Any]) -> None:
        arrays = self.observations, self.next_observations, self.actions, self.rewards, self.dones
        for array, step in zip(arrays, (obs, next_obs, action, reward, done), strict=True):
            self._put(array, step, self.pos)
        if self.handle_timeout_termination:
            self.timeouts[self.pos] = [info.get(CUT, False) for info in infos]
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        places = batch_inds, np.random.randint(self.n_envs, size=len(batch_inds))
        return self._samples_at(places, places, self._normalize_reward(self.rewards[places][:, None], env), env)

    def _samples_at(self, first: Any, last: Any, rewards: np.ndarray, env: Any) -> ReplayBufferSamples:
        """Of transitions that start and end at these rows and envs."""
        before = self._normalize_obs(map_tree(lambda part: part[first], self.observations), env)
        after = self._normalize_obs(map_tree(lambda part: part[last], self.next_observations), env)
        terminated = (self.dones[last] * (1 - self.timeouts[last]))[:, None]
        return ReplayBufferSamples(*map_tree(self.to_torch, (before, self.actions[first], after, terminated, rewards)))

    def save(self, path: archive.File) -> None:
        """Its attributes, a subclass's too."""
        taker, own = snapshots.Taker(), {name: x for name, x in vars(self).items() if name != "device"}
        taken = {name: taker.take(value, name, is_remade=True) for name, value in own.items()}
        recipes.warn_of_unsaved(taker.unsaved, "After loading, it is as the constructor makes it.")
        archive.write(path, "replay", {"arrays": {name: each for name, each in taken.items() if each}})

    def restore(self, path: archive.File) -> None:
        """From what `save` wrote, or by adding each step of any other replay's file."""
        with archive.reading(path, "replay") as content:
            if "arrays" in content:
                snapshots.restore(self, {"kind": "object", "attributes": content["arrays"]})
                return
            saved = Replay(self.buffer_size * self.n_envs, self.observation_space, self.action_space, self.n_envs)
            saved.load_state_dict(content)
        self.reset()
        columns = saved.observations, saved.next_observations, saved.actions, saved.rewards, saved.dones
        timeouts = saved.timeouts
        for row in np.roll(np.arange(saved.size()), -saved.pos):
            step = map_tree(lambda column: column[row], columns)  # noqa: B023
            self.add(*step, [{CUT: bool(each)} for each in timeouts[row]])  # type: ignore[call-arg]


@patchable(OF_BUFFERS)
class NStepReplayBuffer(ReplayBuffer):
    """Sums up to `n_steps` discounted rewards, never past an episode's end or the newest step."""

    def __init__(self, *args: Any, n_steps: int = 3, gamma: float = 0.99, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.n_steps, self.gamma = n_steps, gamma

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        envs = np.random.randint(self.n_envs, size=len(batch_inds))
        rows, newest = (
            (batch_inds + np.arange(self.n_steps)[:, None]) % self.buffer_size,
            (self.pos - 1) % self.buffer_size,
        )
        ends = (self.dones[rows, envs] > 0) | (self.timeouts[rows, envs] > 0) | (rows == newest)
        counted = ends.cumsum(axis=0) - ends == 0
        weights = counted * self.gamma ** np.arange(self.n_steps)[:, None]
        returns = (weights * self._normalize_reward(self.rewards[rows, envs], env)).sum(axis=0, dtype=np.float32)
        steps = counted.sum(axis=0)
        last = (batch_inds + steps - 1) % self.buffer_size, envs
        discounts = self.to_torch((self.gamma**steps).astype(np.float32)[:, None])
        return self._samples_at((batch_inds, envs), last, returns[:, None], env)._replace(discounts=discounts)


@patchable(OF_BUFFERS)
class RolloutBuffer(BaseBuffer):
    stands_for = None
    _DRAWN: tuple[str, ...] = ("observations", "actions", "values", "log_probs", "advantages", "returns")
    _samples: Any = RolloutBufferSamples

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: Any = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
    ) -> None:
        super().__init__(buffer_size, observation_space, action_space, device, n_envs)
        self.gae_lambda, self.gamma = gae_lambda, gamma
        self.reset()

    def reset(self) -> None:
        self.observations = self._zero_observations()
        self.actions = self._zeros(self.action_dim, dtype=self.action_space.dtype)
        self.rewards, self.episode_starts, self.values, self.log_probs, self.advantages, self.returns = (
            self._zeros() for _ in range(6)
        )
        self.generator_ready = False
        super().reset()

    def add(self, obs: Tree, action: Any, reward: Any, episode_start: Any, value: Tensor, log_prob: Tensor) -> None:
        arrays = self.observations, self.actions, self.rewards, self.episode_starts, self.values, self.log_probs
        for array, step in zip(arrays, (obs, action, reward, episode_start, value, log_prob), strict=True):
            self._put(array, step, self.pos)
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: Tensor, dones: np.ndarray) -> None:
        """Generalised advantage estimation: Schulman et al. (2016), equation 16."""
        following = np.concatenate([self.values[1:], last_values.numpy(force=True).reshape(1, -1)])
        discounts = self.gamma * (1 - np.concatenate([self.episode_starts[1:], np.float32(dones).reshape(1, -1)]))
        self.advantages[:] = self.rewards + discounts * following - self.values
        for t in reversed(range(self.buffer_size - 1)):
            self.advantages[t] += self.gae_lambda * discounts[t] * self.advantages[t + 1]
        self.returns = self.advantages + self.values

    def get(self, batch_size: int | None = None) -> Iterator[Any]:
        """One pass in a random order. From the first on, what it draws from is [envs * steps, ...]."""
        if not self.full:
            raise SettingError(f"The rollout has {self.pos} of its {self.buffer_size} steps, so it can't be drawn yet.")
        for name in () if self.generator_ready else self._DRAWN:
            setattr(self, name, map_tree(self.swap_and_flatten, getattr(self, name)))
        self.generator_ready = True
        for chosen in shuffled(self.buffer_size * self.n_envs, batch_size):
            yield self._get_samples(chosen)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        drawn = (map_tree(lambda part: part[batch_inds], getattr(self, name)) for name in self._DRAWN)
        observations, actions, *others = drawn
        numbers, masks = [each.ravel() for each in others[:4]], others[4:]
        return self._samples(*map_tree(self.to_torch, (observations, actions.astype(np.float32), *numbers, *masks)))


def shuffled(count: int, batch_size: int | None) -> list[np.ndarray]:
    """The numbers below `count`, in batches. As in SB3, NumPy's global generator gives the order."""
    order, size = np.random.permutation(count), batch_size or count
    return [order[start : start + size] for start in range(0, count, size)]


@patchable(OF_BUFFERS)
class MaskableRolloutBuffer(RolloutBuffer):
    stands_for = None
    _DRAWN = (*RolloutBuffer._DRAWN, "action_masks")  # noqa: SLF001
    _samples = MaskableRolloutBufferSamples

    def reset(self) -> None:
        self.mask_dims = MaskLayout(self.action_space).size
        self.action_masks = self._zeros(self.mask_dims) + 1
        super().reset()

    def add(self, *args: Any, action_masks: Any = None, **kwargs: Any) -> None:
        if action_masks is not None:
            self._put(self.action_masks, action_masks, self.pos)
        super().add(*args, **kwargs)
