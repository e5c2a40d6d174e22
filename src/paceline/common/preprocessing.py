"""What a space looks like to a network."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from paceline.common.paths import submodule_getter
from paceline.errors import SpaceError
from paceline.policies.networks.preprocessing import Preprocessor
from paceline.spaces import Layout, Tree, is_image

__getattr__ = submodule_getter(__name__)


def is_image_space(observation_space: Any, check_channels: bool = False, normalized_image: bool = False) -> bool:
    """A `normalized_image` may have any type and bounds. `check_channels` asks for 1, 3 or 4 of them."""
    space = observation_space
    fits = isinstance(space, spaces.Box) and len(space.shape) == 3 if normalized_image else is_image(space)
    return fits and (not check_channels or space.shape[0 if is_image_space_channels_first(space) else -1] in (1, 3, 4))


def is_image_space_channels_first(observation_space: Any) -> bool:
    return int(np.argmin(observation_space.shape)) == 0


def maybe_transpose(observation: np.ndarray, observation_space: Any) -> np.ndarray:
    if is_image(observation_space) and observation.shape[-3:] != observation_space.shape:
        turned = np.moveaxis(observation, -1, -3)
        return turned if turned.shape[-3:] == observation_space.shape else observation
    return observation


def preprocess_obs(obs: Tree, observation_space: Space, normalize_images: bool = True) -> Tree:
    """What a feature extractor gets for a batch of tensors: floats, one-hot, and images channels first."""
    return Preprocessor(observation_space, normalize_images)(obs)


def get_obs_shape(observation_space: Any) -> Any:
    if isinstance(observation_space, spaces.Dict):
        return {key: get_obs_shape(part) for key, part in observation_space.items()}
    if observation_space.shape is None:
        raise SpaceError(f"{observation_space} has no one shape.")
    return observation_space.shape or (1,)


def get_flattened_obs_dim(observation_space: Space) -> int:
    return int(spaces.flatdim(observation_space))


def get_action_dim(action_space: Space) -> int:
    return sum(math.prod(leaf.shape) for leaf in Layout(action_space, "action").leaves.values())


def check_for_nested_spaces(obs_space: Space) -> None:
    """Nesting is fine here. This refuses only what Paceline can't take."""
    Layout(obs_space, "observation")
