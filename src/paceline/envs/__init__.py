"""Batches of environments, with one behaviour at episode boundaries. Importing it registers the bundled envs.

Only the names in `__all__` are public.
"""

import gymnasium as gym

from paceline.envs.checking import EnvCheckError, EnvWarning, check_env
from paceline.envs.compiling import compile_env
from paceline.envs.making import EnvLike as EnvLike
from paceline.envs.making import make_envs as make_envs
from paceline.envs.protocol import Envs as Envs
from paceline.envs.workers import WorkerEnvs
from paceline.envs.wrapped import make_atari, make_wrapped
from paceline.envs.wrappers import register_without_velocities

__all__ = ["EnvCheckError", "EnvWarning", "WorkerEnvs", "check_env", "compile_env", "make_atari", "make_wrapped"]

gym.register("paceline/BitFlipping-v0", "paceline.envs.bit_flipping:BitFlipping")
gym.register(
    "paceline/GameOfLife-v0",
    "paceline.envs.life:GameOfLife",
    vector_entry_point="paceline.envs.life:GameOfLifeVector",
    max_episode_steps=100,
)
register_without_velocities()
