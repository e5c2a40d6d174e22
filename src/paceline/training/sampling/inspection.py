"""Looks into what an env gave."""

import numbers
from typing import Any

import numpy as np

from paceline.envs import Envs
from paceline.errors import EnvError


def find_non_finite(envs: Envs, reward: np.ndarray | None, lengths: np.ndarray) -> str | None:
    """Says where the first NaN or infinity is. Without `reward`, the envs have only been reset."""
    layout = envs.observation_layout
    firsts = dict(zip(layout.leaves, layout.flatten(envs.observation), strict=True))
    stepped = dict(zip(layout.leaves, layout.flatten(envs.next_observation), strict=True)) | {"reward": reward}
    for arrays in [firsts] if reward is None else [stepped, firsts]:
        for name, array in arrays.items():
            if len(bad := np.argwhere(~np.isfinite(array))):
                env, *position = bad[0].tolist()
                when = "on reset" if arrays is firsts else f"at step {lengths[env]} of its episode"
                return f"{envs.name} (env {env}) gave {array[env, *position]} in {name}{position or ''} {when}"
    return None


def numbers_in(info: dict[str, Any], prefix: str = "") -> dict[str, float]:
    found: dict[str, float] = {}
    for key, value in info.items():
        if isinstance(value, dict):
            found |= numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value[()] if isinstance(value, np.ndarray) else value, numbers.Real | np.bool_):
            try:
                found[f"{prefix}{key}"] = float(value)
            except OverflowError:
                raise EnvError(f"info has a number beyond any float under {prefix}{key}. Give it as text.") from None
    return found
