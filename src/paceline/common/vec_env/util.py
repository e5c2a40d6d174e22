"""What a VecEnv of one's own uses to keep each part of its observations in an array."""

from typing import Any

from gymnasium import Space, spaces

from paceline.common.paths import submodule_getter

__getattr__ = submodule_getter(__name__)


def obs_space_info(obs_space: Space) -> tuple[list[Any], dict[Any, Any], dict[Any, Any]]:
    """The parts' keys, and their shapes and dtypes by key. A space without parts has the one key None."""
    parts: dict[Any, Space] = {None: obs_space}
    if isinstance(obs_space, spaces.Dict | spaces.Tuple):
        parts = dict(obs_space.items() if isinstance(obs_space, spaces.Dict) else enumerate(obs_space))
    return [*parts], {key: x.shape for key, x in parts.items()}, {key: x.dtype for key, x in parts.items()}


def dict_to_obs(obs_space: Space, obs_dict: dict[Any, Any]) -> Any:
    """An observation from its parts, by the keys of `obs_space_info`."""
    if isinstance(obs_space, spaces.Tuple):
        return tuple(obs_dict[i] for i in range(len(obs_space)))
    return obs_dict if isinstance(obs_space, spaces.Dict) else obs_dict[None]
