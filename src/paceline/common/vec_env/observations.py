"""VecEnv wrappers that look at or rearrange each step, and keep nothing."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.common.vec_env.base import FINAL, VecEnvStepReturn, VecEnvWrapper
from paceline.errors import EnvError, SpaceError, suggest
from paceline.policies.networks.preprocessing import encoded_space
from paceline.spaces import Layout, Tree, is_channels_last, is_image


class _Rearranging(VecEnvWrapper):
    def _rearranged(self, observation: Tree) -> Tree:
        """Of a batch, or of one env's final observation."""
        raise NotImplementedError

    def reset(self) -> Tree:
        return self._rearranged(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observation, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if FINAL in info:
                info[FINAL] = self._rearranged(info[FINAL])
        return self._rearranged(observation), rewards, dones, infos


class VecExtractDictObs(_Rearranging):
    def __init__(self, venv: Any, key: str) -> None:
        super().__init__(venv)
        parts = venv.observation_space.spaces if isinstance(venv.observation_space, spaces.Dict) else {}
        if key not in parts:
            raise SpaceError(f"The observation is no Dict with the key {key!r}. {suggest(key, parts)}")
        self.key, self.observation_space = key, parts[key]

    def _rearranged(self, observation: Tree) -> Tree:
        return observation[self.key]


class VecTransposeImage(_Rearranging):
    """Shows images channels first, unless `skip`. An agent doesn't need it: its networks take either layout."""

    def __init__(self, venv: Any, skip: bool = False) -> None:
        super().__init__(venv)
        self.skip, self._layout = skip, Layout(venv.observation_space, "observation")
        if not (is_image(venv.observation_space) or isinstance(venv.observation_space, spaces.Dict)):
            raise SpaceError(f"VecTransposeImage needs images of uint8 from 0 to 255, not {venv.observation_space}.")
        self._turns = [not skip and is_channels_last(leaf) for leaf in self._layout.leaves.values()]
        self.observation_space = venv.observation_space if skip else encoded_space(venv.observation_space)

    transpose_space = staticmethod(encoded_space)

    @staticmethod
    def transpose_image(image: np.ndarray) -> np.ndarray:
        return np.moveaxis(image, -1, -3)

    def _rearranged(self, observation: Tree) -> Tree:
        parts = zip(self._layout.flatten(observation), self._turns, strict=True)
        return self._layout.nest(self.transpose_image(part) if turns else part for part, turns in parts)

    transpose_observations = _rearranged


class VecCheckNan(VecEnvWrapper):
    """Warns of, or refuses, NaN and infinity in actions, observations and rewards."""

    def __init__(
        self, venv: Any, raise_exception: bool = False, warn_once: bool = True, check_inf: bool = True
    ) -> None:
        super().__init__(venv)
        self.raise_exception, self.warn_once, self.check_inf = raise_exception, warn_once, check_inf
        self._has_warned = False
        self._actions = self._observations = None

    def reset(self) -> Tree:
        self._observations = self.venv.reset()
        self._check("the env's reset", None, observations=self._observations)
        return self._observations

    def step_async(self, actions: Any) -> None:
        self._check("the model, after the observations", self._observations, actions=actions)
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self._observations, rewards, dones, infos = self.venv.step_wait()
        self._check("the env, after the actions", self._actions, observations=self._observations, rewards=rewards)
        return self._observations, rewards, dones, infos

    def _check(self, source: str, given: Any, **values: Any) -> None:
        """`source` made these values from what it was `given`."""
        found = [complaint for name, value in values.items() for complaint in self._complaints(name, value)]
        if not found:
            return
        message = f"{', '.join(found)}. It came from {source}{'' if given is None else f' {given}'}."
        if self.raise_exception:
            raise EnvError(message)
        if not (self.warn_once and self._has_warned):
            self._has_warned = True
            warnings.warn(message, stacklevel=3)

    def _complaints(self, name: str, value: Any) -> list[str]:
        if isinstance(value, dict | tuple | list):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            return [complaint for key, part in parts for complaint in self._complaints(f"{name}.{key}", part)]
        kinds = {"nan": np.isnan(value).any(), "inf": self.check_inf and np.isinf(value).any()}
        return [f"found {kind} in {name}" for kind, is_there in kinds.items() if is_there]
