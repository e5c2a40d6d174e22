"""The one way in which the rest of Paceline sees environments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium import Space

from paceline.errors import SpaceError
from paceline.spaces import Layout, Tree


class Normalization(Protocol):
    """A wrapper around a batch that normalises by running statistics, as SB3's `VecNormalize` does."""

    @property
    def of_observations(self) -> bool: ...

    @property
    def of_rewards(self) -> bool: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def share_with(self, envs: "Envs") -> None:
        """Gives its statistics to the like wrapper of evaluation's envs, which must have one if they need it."""


class RawSteps(Protocol):
    """Lets a replay under such a wrapper hold raw values, to be normalised as of when they are drawn."""

    def unnormalize(self, step: Any) -> None:
        """Changes a copy of the last step in place."""

    def normalize(self, observations: list[Tree], rewards: np.ndarray) -> None:
        """Changes drawn arrays in place."""


class Company:
    """Whoever else acts in a batch of envs. Only in a game does anyone."""

    @property
    def returns_show_progress(self) -> bool:
        """They don't if the learner's gains are another copy's losses."""
        return True

    def follow(self, policy: Any, deterministic: bool, use_masking: bool | None, eager: bool) -> None:
        """Tells it who is about to act in the envs, and how."""

    def statistics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What outlasts the episodes."""
        return {}


class Envs(ABC):
    """A batch of environments that start their next episode by themselves.

    `reset` and `step` write into the arrays below, which are never replaced and never an env's own.
    """

    observation: Tree
    """What to act on next. After an ending it is the new episode's first."""
    next_observation: Tree
    """What the last action led to. After an ending it is the final observation."""
    stepped: np.ndarray
    """False for an env that made no transition in the last call, and after `reset`."""
    restarts_on_resume = False
    """Whether its users expect a loaded agent to start new episodes, so that this needs no warning."""
    before_reset: Callable[[int | None], int | None] | None = None
    """Gets each reset's seed, and gives the one to use."""
    _next_seed: int | None = None

    def __init__(self, num_envs: int, observation_space: Space, action_space: Space, name: str) -> None:
        self.num_envs = self.copies = num_envs
        """The copies of the env are fewer if each has several lanes of the batch, as a game has."""
        self.company = Company()
        self.observation_space, self.action_space = observation_space, action_space
        self.name = name
        self.observation_layout = Layout(observation_space, "observation")
        self.action_layout = Layout(action_space, "action")
        self.observation = self.observation_layout.allocate(num_envs)
        self.next_observation = self.observation_layout.allocate(num_envs)
        self.recipe: dict[str, Any] | None = None
        """The id and arguments that make one of these envs, if that is all it takes."""
        self.normalization: Normalization | None = None
        self.vec_env: Any = None
        """What shows this batch to a user's script, if anything does."""
        self.frame_stack = 1
        """How many frames an observation is known to stack, so that replay can keep each once."""
        self.only_resetting = np.zeros(num_envs, bool)
        """The envs that will spend the next step on a reset."""
        self.reward = np.zeros(num_envs)
        self.terminated, self.truncated, self.stepped = (np.zeros(num_envs, bool) for _ in range(3))

    def reset(self, seed: int | None = None) -> None:
        """Env i gets the seed `seed + i`."""
        seed, self._next_seed = self._next_seed if seed is None else seed, None
        self._reset(seed if self.before_reset is None else self.before_reset(seed))
        self.terminated[:] = self.truncated[:] = self.stepped[:] = False

    def seed_next_reset(self, seed: int) -> None:
        """For a reset that is given no seed."""
        if self.vec_env is None:
            self._next_seed = seed
        else:
            self.vec_env.seed(seed)

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def step(self, action: Tree) -> list[int]:
        """Gives the envs whose episode ended."""

    def stage(self, action: Tree, ended: list[int]) -> Any:
        """For the driver, a function or a `Stage`: it steps with what `action` then holds, and extends `ended`."""
        return lambda: ended.extend(self.step(action))

    @abstractmethod
    def info(self, index: int) -> dict[str, Any]:
        """One env's info from the last step: after an ending, that of the final step."""

    @abstractmethod
    def method(self, name: str) -> Callable[..., Any] | None:
        """A method of the first env, found through its wrappers, or None."""

    @abstractmethod
    def close(self) -> None: ...

    def action_masks(self) -> Sequence[Any]:
        """Each env's mask for `observation`, in the form that the env gives it, or None if it has none."""
        return [None] * self.num_envs

    def keep_final_masks(self) -> None:  # noqa: B027
        """From now on, `final_action_mask` will be asked for."""

    def final_action_mask(self, index: int) -> Any:
        """The mask for the `next_observation` of an episode that has just ended, or None if it is lost."""
        return self.info(index).get("action_mask")

    def raw_steps(self) -> RawSteps | None:
        """None unless `normalization` has the last word on what an agent sees."""
        return None

    def fitted_to(self, observation_space: Space) -> "Envs":
        """For a policy with that space. Itself, unless it has more to show."""
        return self

    def innermost(self) -> "Envs":
        """The batch that steps the envs, below all adapters."""
        return self

    def identities(self) -> set[int]:
        """Those of the objects that it steps, below all wrappers."""
        batch = self.innermost()
        members = getattr(batch, "envs", None) or [getattr(batch, "env", batch)]
        return {id(getattr(member, "unwrapped", member)) for member in members}

    def snapshot(self) -> list[Any] | None:
        """For each env, data from which `restore` can repeat its open episode. None if this kind of batch can't."""
        return None

    def restore(self, states: list[Any]) -> list[bool]:
        """Repeats each episode, and tells where that led to the saved observation. The others start anew."""
        raise NotImplementedError

    def _write(self, target: Tree, index: Any, observation: Tree) -> None:
        """`target[index] = observation`, without NumPy's silent broadcasting and truncation."""
        layout = self.observation_layout
        for name, array, part in zip(layout.leaves, layout.flatten(target), layout.flatten(observation), strict=True):
            write_part(layout, self.name, name, array, index, part)


def write_part(layout: Layout, source: str, name: str, array: np.ndarray, index: Any, part: Any) -> None:
    """`array[index] = part`, for the leaf `name` of an observation that the env called `source` gave."""
    part, expected = as_array(part), array[index].shape
    if part.shape != expected:
        raise SpaceError(f"{source} gave {name} of shape {part.shape}, but its space says {expected}.")
    array[index] = part if part.dtype.kind in "biuf" else 0
    if part.dtype != array.dtype and not _survives(part, array[index]):
        raise SpaceError(f"{source} gave {name} = {part}, which its space's {array.dtype} can't hold.")
    layout.require_known_categories(name, part, source)


def _survives(value: np.ndarray, stored: np.ndarray) -> bool:
    return value.dtype.kind in "biuf" and (stored.dtype.kind == "f" or bool((value == stored).all()))


def copy_info(info: dict[str, Any]) -> dict[str, Any]:
    """A copy that the env can't change by reusing its dict or arrays."""
    return {
        key: copy_info(value) if isinstance(value, dict) else value.copy() if isinstance(value, np.ndarray) else value
        for key, value in info.items()
    }


def as_number(value: Any) -> Any:
    """A Python number, from one or from an array or a tensor of one element."""
    return (value if hasattr(value, "item") else np.asarray(value)).item()


def as_array(value: Any) -> np.ndarray:
    """Also from a tensor that has a gradient, or is on another device."""
    return value.numpy(force=True) if hasattr(value, "requires_grad") else np.asarray(value)
