"""An env's action masks."""

from typing import Any

import numpy as np

from paceline.common.vec_env.base import is_vec_env

EXPECTED_METHOD_NAME = "action_masks"


def get_action_masks(env: Any) -> np.ndarray:
    """For a VecEnv, with a row for each env."""
    if is_vec_env(env):
        return np.stack(env.env_method(EXPECTED_METHOD_NAME))
    return env.get_wrapper_attr(EXPECTED_METHOD_NAME)()


def is_masking_supported(env: Any) -> bool:
    return bool((env.has_attr if is_vec_env(env) else env.has_wrapper_attr)(EXPECTED_METHOD_NAME))
