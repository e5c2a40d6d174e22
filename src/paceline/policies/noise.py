"""Exploration that wraps a policy, or stands in for one."""

import copy
import inspect
import math
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from paceline import engine
from paceline.errors import SettingError, SpaceError
from paceline.policies.actions import BoxActions, is_bounded
from paceline.policies.policy import Carry, Decision, Policy
from paceline.policies.recipes import Recipe
from paceline.spaces import Tree, map_tree


class ActionNoise(Recipe):
    """Noise on actions scaled to [-1, 1].

    A subclass writes `following`, a formula whose state for each env is in the policy's carry. Or it writes SB3's
    `__call__` and `reset`, which then run in Python, on a copy for each further env.
    """

    def __init__(self, mean: Any = 0.0, sigma: Any = 0.0, dtype: Any = np.float32) -> None:
        self.mean, self.sigma = (torch.tensor(np.asarray(x, np.float32)).reshape(-1) for x in (mean, sigma))
        if not (self.mean.isfinite().all() and self.sigma.isfinite().all() and (self.sigma >= 0).all()):
            raise SettingError(f"Action noise needs a finite mean and a sigma of 0 or more, not {mean} and {sigma}.")
        self._dtype = dtype

    def __init_subclass__(cls) -> None:
        if "__call__" in vars(cls) and "following" not in vars(cls):
            cls.following = ActionNoise.following  # type: ignore[method-assign]

    def following(self, previous: Tensor) -> Tensor:
        """The next noise, [envs, actions]. At an episode's start, `previous` is zero."""
        noise = torch.zeros_like(previous)
        engine.uncaptured(self._call_for_each_env, previous, noise)
        return noise

    def _call_for_each_env(self, previous: Tensor, noise: Tensor) -> None:
        copies = _COPIES.setdefault(self, [])
        copies += (copy.deepcopy(self) for _ in range(len(noise) - 1 - len(copies)))
        rows = noise.numpy(force=True)
        for each, before, row in zip([self, *copies], previous.numpy(force=True), rows, strict=False):
            if not before.any():
                each.reset()
            row[:] = np.ravel(each())
        noise.copy_(torch.from_numpy(rows))

    def _move_to(self, device: torch.device) -> None:
        for name, value in vars(self).items():
            if isinstance(value, ActionNoise):
                value._move_to(device)
            elif isinstance(value, Tensor):
                setattr(self, name, value.to(device))

    def __call__(self) -> np.ndarray:
        """One env's next noise, from NumPy's global generator."""
        raise NotImplementedError

    def reset(self) -> None:
        """An episode starts."""

    def __repr__(self) -> str:
        args, kwargs = self._arguments
        return f"{type(self).__name__}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"


_COPIES: WeakKeyDictionary[ActionNoise, list[ActionNoise]] = WeakKeyDictionary()


def _as_array(name: str) -> Any:
    """SB3's name for a tensor. Scripts assign it to decay the noise, which needs no new tape, and is saved."""

    def assign(noise: Any, value: Any) -> None:
        old, new = getattr(noise, name), torch.tensor(np.asarray(value, np.float32)).reshape(-1)
        setattr(noise, name, old.copy_(new) if len(new) in (1, len(old)) else new.to(old.device))
        if type(noise).__module__ == __name__:
            arguments = inspect.signature(noise.__init__).bind(*noise._arguments[0], **noise._arguments[1]).arguments
            noise._arguments = (), arguments | {name: np.array(value)}

    return property(lambda noise: getattr(noise, name).numpy(force=True), assign)


class _Gaussian(ActionNoise):
    _mu, _sigma = _as_array("mean"), _as_array("sigma")

    def _finish(self) -> None:
        """A type can't be saved, but its name can."""
        args, kwargs = map_tree(lambda x: np.dtype(x).name if isinstance(x, type | np.dtype) else x, self._arguments)
        self._arguments = args, kwargs


class NormalActionNoise(_Gaussian):
    """Drawn anew at each step, with one `mean` and `sigma` or one for each action."""

    def following(self, previous: Tensor) -> Tensor:
        return self.mean + self.sigma * torch.randn_like(previous)

    def __call__(self) -> np.ndarray:
        return np.random.normal(self._mu, self._sigma).astype(self._dtype)


class OrnsteinUhlenbeckActionNoise(_Gaussian):
    """dx = θ (mean - x) dt + σ √dt N(0, 1): noise that drifts, like a particle with friction."""

    def __init__(
        self,
        mean: Any,
        sigma: Any,
        theta: float = 0.15,
        dt: float = 1e-2,
        initial_noise: Any = None,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(mean, sigma, dtype)
        if theta < 0 or dt <= 0:
            raise SettingError(f"theta must not be negative and dt must be positive, not {theta} and {dt}.")
        self.theta, self.dt = theta, dt
        self._initial = None if initial_noise is None else torch.tensor(np.ravel(initial_noise), dtype=torch.float32)
        self._last: Any = None

    def following(self, previous: Tensor) -> Tensor:
        if self._initial is not None:
            previous = torch.where(previous == 0, self._initial, previous)
        return self._moved(previous, self.mean, self.sigma, torch.randn_like(previous))

    def _moved(self, previous: Any, mean: Any, sigma: Any, shock: Any) -> Any:
        return previous + self.theta * self.dt * (mean - previous) + sigma * math.sqrt(self.dt) * shock

    def __call__(self) -> np.ndarray:
        if self._last is None:
            self._last = 0.0 if self._initial is None else self._initial.numpy(force=True)
        shock = np.random.normal(size=max(len(self.mean), len(self.sigma)))
        self._last = self._moved(self._last, self._mu, self._sigma, shock)
        return self._last.astype(self._dtype)

    def reset(self) -> None:
        self._last = None


class VectorizedActionNoise(ActionNoise):
    """`base_noise` apart for each env. An agent does that with any noise, so this is only for calling by hand."""

    def __init__(self, base_noise: ActionNoise, n_envs: int) -> None:
        if not isinstance(base_noise, ActionNoise) or not isinstance(n_envs, int | np.integer) or n_envs < 1:
            raise SettingError(f"This needs an ActionNoise and a count of envs, not {base_noise!r} and {n_envs!r}.")
        super().__init__()
        self.base_noise, self.n_envs = base_noise, n_envs
        self.noises = [copy.deepcopy(base_noise) for _ in range(n_envs)]

    def following(self, previous: Tensor) -> Tensor:
        return self.base_noise.following(previous)

    def __call__(self) -> np.ndarray:
        return np.stack([noise() for noise in self.noises])

    def reset(self, indices: Iterable[int] | None = None) -> None:
        for i in range(self.n_envs) if indices is None else indices:
            self.noises[i].reset()


class NoisyPolicy(Policy):
    """`policy` with noise added to its actions, apart for each env, unless they are to be deterministic."""

    def __init__(self, policy: Policy, noise: ActionNoise) -> None:
        super().__init__(policy.observation_space, policy.action_space)
        if not is_bounded(policy.action_space):
            raise SpaceError(f"Action noise needs a bounded Box of floats, not {policy.action_space}.")
        self.policy, self.noise = policy, noise
        self.actions = BoxActions(policy.action_space)  # type: ignore[arg-type]
        self.to(policy.device)
        noise._move_to(policy.device)
        if isinstance(noise, _Gaussian) and not {len(noise.mean), len(noise.sigma)} <= {1, self.actions.size}:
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
