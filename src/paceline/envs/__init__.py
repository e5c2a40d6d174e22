"""Batches of environments, with one behaviour at episode boundaries."""

import gymnasium as gym

from paceline.envs.making import EnvLike, make_envs
from paceline.envs.protocol import Envs
from paceline.envs.workers import WorkerEnvs

__all__ = ["EnvLike", "Envs", "WorkerEnvs", "make_envs"]

gym.register("paceline/BitFlipping-v0", "paceline.envs.bit_flipping:BitFlipping")
