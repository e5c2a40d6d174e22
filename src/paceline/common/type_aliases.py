"""The names that SB3's scripts annotate with."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from torch import Tensor

from paceline.common.adapters.rollout_buffer import RolloutBufferSamples
from paceline.common.adapters.store_names import ReplayBufferSamples
from paceline.common.callbacks import BaseCallback
from paceline.common.vec_env.base import VecEnv

GymEnv = gym.Env | VecEnv
GymObs = tuple[Any, ...] | dict[str, Any] | np.ndarray | int
GymResetReturn = AtariResetReturn = tuple[GymObs, dict[str, Any]]
GymStepReturn = AtariStepReturn = tuple[GymObs, float, bool, bool, dict[str, Any]]
TensorDict = dict[str, Tensor]
PyTorchObs = Tensor | TensorDict
OptimizerStateDict = dict[str, Any]
MaybeCallback = Callable[..., Any] | list[BaseCallback] | BaseCallback | None
Schedule = Callable[[float], float]
DictReplayBufferSamples, DictRolloutBufferSamples = ReplayBufferSamples, RolloutBufferSamples


class TrainFrequencyUnit(enum.StrEnum):
    STEP = "step"
    EPISODE = "episode"


class TrainFreq(NamedTuple):
    frequency: int
    unit: TrainFrequencyUnit


class RolloutReturn(NamedTuple):
    episode_timesteps: int
    n_episodes: int
    continue_training: bool


class GoalSelectionStrategy(enum.StrEnum):
    FUTURE = "future"
    FINAL = "final"
    EPISODE = "episode"


KEY_TO_GOAL_STRATEGY = {strategy.value: strategy for strategy in GoalSelectionStrategy}


class PolicyPredictor(Protocol):
    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]: ...
