"""The names that SB3's scripts annotate with."""

import enum
from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from torch import Tensor

from paceline.common.adapters.arguments import RolloutReturn, TrainFreq, TrainFrequencyUnit  # noqa: F401
from paceline.common.adapters.array_buffers import RolloutBufferSamples
from paceline.common.adapters.store_names import ReplayBufferSamples
from paceline.common.callbacks import BaseCallback
from paceline.common.paths import submodule_getter
from paceline.common.vec_env.base import VecEnv

__getattr__ = submodule_getter(__name__)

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


class GoalSelectionStrategy(enum.StrEnum):
    FUTURE = "future"
    FINAL = "final"
    EPISODE = "episode"


KEY_TO_GOAL_STRATEGY = {strategy.value: strategy for strategy in GoalSelectionStrategy}


class PolicyPredictor(Protocol):
    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]: ...
