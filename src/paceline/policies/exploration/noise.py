"""Exploration that wraps a policy, or stands in for one."""

import contextlib
import copy
import inspect
import math
import random
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from paceline import engine
from paceline.errors import SettingError, SpaceError
from paceline.policies import recipes, snapshots
from paceline.policies.actions import BoxActions, is_bounded
from paceline.policies.policy import Carry, Decision, Policy
from paceline.spaces import Tree, map_tree


class ActionNoise(recipes.Recipe):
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
        rows = noise.numpy(force=True)
        with _COPIES.setdefault(self, _Copies()).of(self, len(rows)) as noises:
            for each, before, row in zip(noises, previous.numpy(force=True), rows, strict=False):
                if not before.any():
                    each.reset()
                row[:] = np.ravel(each())
        noise.copy_(torch.from_numpy(rows))

    def __call__(self) -> np.ndarray:
        """One env's next noise, from NumPy's global generator."""
        raise NotImplementedError

    def reset(self) -> None:
        """An episode starts."""

    def __repr__(self) -> str:
        args, kwargs = self._arguments
        return f"{type(self).__name__}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"


class _Copies:
    """A noise's copies for the further envs. They keep their own state, and get each change that a user makes to it."""

    def __init__(self) -> None:
        self.noises: list[ActionNoise] = []
        self._as_left: dict[str, Any] = {}

    @contextlib.contextmanager
    def of(self, noise: ActionNoise, n_envs: int) -> Iterator[list[ActionNoise]]:
        """Gives one noise for each env, of which the first is `noise` itself."""
        changed = [name for name, x in self._as_left.items() if snapshots.fingerprint(vars(noise).get(name)) != x]
        for name in (*changed, *(vars(noise).keys() - self._as_left.keys() if self._as_left else ())):
            for each in self.noises:
                vars(each)[name] = _copy(vars(noise).get(name), noise)
        self.noises += (_copy(noise, noise) for _ in range(n_envs - 1 - len(self.noises)))
        yield [noise, *self.noises]
        self._as_left = {name: snapshots.fingerprint(x) for name, x in vars(noise).items()} if self.noises else {}


_COPIES: WeakKeyDictionary[ActionNoise, _Copies] = WeakKeyDictionary()


def _copy(value: Any, noise: ActionNoise) -> Any:
    """It shares `noise`'s random generators, or every env would get the same numbers."""
    kinds = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
    return copy.deepcopy(value, {id(x): x for x in vars(noise).values() if isinstance(x, kinds)})


def describe_noise(noise: ActionNoise, name: str) -> list[Any]:
    """The state of the noise, and of its copy for each further env."""
    taker, copies = snapshots.Taker(), _COPIES.get(noise, _Copies())
    with copies.of(noise, 1) as noises:
        states = [taker.take(each, name, is_remade=True) for each in noises]
    recipes.warn_of_unsaved([*dict.fromkeys(taker.unsaved)], "After loading, it is as the constructor makes it.")
    return states


def restore_noise(noise: ActionNoise, states: list[Any]) -> None:
    with _COPIES.setdefault(noise, _Copies()).of(noise, len(states)) as noises:
        for each, state in reversed([*zip(noises, states, strict=True)]):  # the first has the shared generators' state
            snapshots.restore(each, state)


def _move(noise: ActionNoise, device: torch.device) -> None:
    for name, value in vars(noise).items():
        if isinstance(value, ActionNoise):
            _move(value, device)
        elif isinstance(value, Tensor):
            setattr(noise, name, value.to(device))


def _as_array(name: str) -> Any:
    """SB3's name for a tensor. Scripts assign it to decay the noise, which needs no new tape, and is saved."""

    def assign(self: Any, value: Any) -> None:
        old, new = getattr(self, name), torch.tensor(np.asarray(value, np.float32)).reshape(-1)
        setattr(self, name, old.copy_(new) if len(new) in (1, len(old)) else new.to(old.device))
        if type(self).__module__ == __name__:
            args, kwargs = self._arguments
            self._arguments = (), inspect.signature(self.__init__).bind(*args, **kwargs).arguments
            self._arguments[1][name] = np.array(value)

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
        _move(noise, policy.device)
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
