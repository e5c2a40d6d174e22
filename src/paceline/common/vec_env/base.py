"""The base classes of VecEnvs. They are made to be subclassed, so SB3's underscored helpers keep their names."""

import contextlib
import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from paceline.errors import EnvError
from paceline.extensions import is_a
from paceline.spaces import Tree, tile_images

VecEnvIndices = int | Iterable[int] | None
VecEnvObs = np.ndarray | dict[str, np.ndarray] | tuple[np.ndarray, ...]
VecEnvStepReturn = tuple[Tree, np.ndarray, np.ndarray, list[dict[str, Any]]]

FINAL, CUT = "terminal_observation", "TimeLimit.truncated"
"""The keys of an ending step's info."""


class VecEnv(ABC):
    """Envs that step together. One whose episode ends is reset at once, and leaves its last observation in the info."""

    _seeds: list[Any]
    _options: list[dict[str, Any]]

    def __init__(self, num_envs: int, observation_space: Space, action_space: Space) -> None:
        self.num_envs, self.observation_space, self.action_space = num_envs, observation_space, action_space
        self._reset_seeds()
        self._reset_options()
        if not hasattr(self, "reset_infos"):
            self.reset_infos: Sequence[dict[str, Any]] = [{} for _ in range(num_envs)]
        self.render_mode = getattr(self, "render_mode", None)
        with contextlib.suppress(AttributeError, NotImplementedError, TypeError, IndexError):
            self.render_mode = self.get_attr("render_mode")[0]
        modes = ["human", "rgb_array"] if self.render_mode == "rgb_array" else [self.render_mode]
        self.metadata: dict[str, Any] = {"render_modes": modes if self.render_mode else []}

    @abstractmethod
    def reset(self) -> Tree: ...

    @abstractmethod
    def step_async(self, actions: Any) -> None: ...

    @abstractmethod
    def step_wait(self) -> VecEnvStepReturn: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]: ...

    @abstractmethod
    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None: ...

    @abstractmethod
    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]: ...

    @abstractmethod
    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]: ...

    def step(self, actions: Any) -> VecEnvStepReturn:
        """Gives observations, rewards, dones and infos."""
        self.step_async(actions)
        return self.step_wait()

    def has_attr(self, attr_name: str) -> bool:
        try:
            self.get_attr(attr_name)
        except AttributeError:
            return False
        return True

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Gives the seeds of the next reset. One env gets `seed` itself, and several get a run that it hashes to."""
        first = int(np.random.randint(2**30)) if seed is None else int(seed)
        if self.num_envs > 1:  # or the envs of neighbouring seeds would share streams
            first = int(np.random.SeedSequence(first).generate_state(1)[0] >> 2)
        self._seeds = list(range(first, first + self.num_envs))
        return self._seeds

    def set_options(self, options: dict[str, Any] | list[dict[str, Any]] | None = None) -> None:
        """The options of the next reset: for all envs, or a list."""
        each = options if isinstance(options, list) else [options or {}] * self.num_envs
        if len(each) != self.num_envs:
            raise EnvError(f"set_options needs a dict, or a list of {self.num_envs}, not of {len(each)}.")
        self._options = [copy.deepcopy(one) for one in each]

    def get_images(self) -> Sequence[Any]:
        return self.env_method("render")

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """The envs' pictures as one, or shown in a window if `mode` is "human"."""
        own = self.render_mode
        if own is None or (mode not in (None, own) and (mode, own) != ("human", "rgb_array")):
            warnings.warn(
                f"These envs have the render_mode {own!r}. Pass render_mode={mode or 'rgb_array'!r} to make them.",
                stacklevel=2,
            )
        elif own != "rgb_array":
            self.env_method("render")
        elif mode == "human":
            _show(tile_images(self.get_images()))
        else:
            return tile_images(self.get_images())
        return None

    @property
    def unwrapped(self) -> Any:
        return [*layers_of(self)][-1]

    def _reset_seeds(self) -> None:
        self._seeds = [None] * self.num_envs

    def _reset_options(self) -> None:
        self._options = [{} for _ in range(self.num_envs)]

    def _get_indices(self, indices: VecEnvIndices) -> Iterable[int]:
        if indices is None:
            return range(self.num_envs)
        return indices if isinstance(indices, Iterable) else [indices]

    def getattr_depth_check(self, name: str, already_found: bool) -> None:
        """SB3's own wrappers ask this of what they wrap. Here the outermost attribute of a name always wins."""
        return None


class VecEnvWrapper(VecEnv):
    """A subclass writes `reset` and `step_wait`. All else, unknown attributes too, goes to `venv`."""

    def __init__(self, venv: Any, observation_space: Space | None = None, action_space: Space | None = None) -> None:
        if not is_vec_env(venv):
            raise EnvError(
                f"{type(self).__name__} wraps a VecEnv, not {venv!r:.100}. "
                "Use make_vec_env, or DummyVecEnv([lambda: env])."
            )
        self.venv = venv
        super().__init__(
            venv.num_envs,
            venv.observation_space if observation_space is None else observation_space,
            venv.action_space if action_space is None else action_space,
        )
        self.render_mode = getattr(venv, "render_mode", self.render_mode)

    def __getattr__(self, name: str) -> Any:
        if name == "venv" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.venv, name)

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(actions)

    def close(self) -> None:
        self.venv.close()

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return self.venv.seed(seed)

    def set_options(self, options: dict[str, Any] | list[dict[str, Any]] | None = None) -> None:
        self.venv.set_options(options)

    def render(self, mode: str | None = None) -> np.ndarray | None:
        return self.venv.render(mode=mode)

    def get_images(self) -> Sequence[Any]:
        return self.venv.get_images()

    def has_attr(self, attr_name: str) -> bool:
        return self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.venv.get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.venv.set_attr(attr_name, value, indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self.venv.env_method(method_name, *args, indices=indices, **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return self.venv.env_is_wrapped(wrapper_class, indices)


def is_vec_env(env: Any) -> bool:
    """By its interface, since other libraries hand over SB3's own classes."""
    needs = "step_wait", "reset", "num_envs", "observation_space", "action_space"
    return all(hasattr(env, name) for name in needs) and not isinstance(env, VectorEnv)


def layers_of(env: Any) -> Iterator[Any]:
    """A VecEnv and all that it wraps, outermost first."""
    while env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get("venv")


def normalizer_of(env: Any) -> Any:
    """The outermost VecNormalize of a VecEnv, or None."""
    return next((layer for layer in layers_of(env) if is_a(layer, "VecNormalize")), None)


def _show(image: np.ndarray) -> None:
    try:
        import pygame
    except ImportError as error:
        raise EnvError("Showing a VecEnv needs pygame. Run: pip install 'gymnasium[classic-control]'") from error
    size, window = image.shape[1::-1], pygame.display.get_surface()
    if window is None or window.get_size() != size:
        window = pygame.display.set_mode(size)
    window.blit(pygame.surfarray.make_surface(image.swapaxes(0, 1)), (0, 0))
    pygame.event.pump()
    pygame.display.flip()
