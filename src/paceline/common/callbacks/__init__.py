"""SB3's callbacks. Their frequencies count steps of the whole VecEnv, unless they say timesteps."""

from paceline.common.callbacks.base import BaseCallback, CallbackList, ConvertCallback, EventCallback
from paceline.common.callbacks.evaluating import (
    EvalCallback,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)
from paceline.common.callbacks.periodic import (
    CheckpointCallback,
    EveryNTimesteps,
    LogEveryNTimesteps,
    ProgressBarCallback,
    StopTrainingOnMaxEpisodes,
)
from paceline.common.paths import submodule_getter

__getattr__ = submodule_getter(__name__)

__all__ = [
    "BaseCallback",
    "CallbackList",
    "CheckpointCallback",
    "ConvertCallback",
    "EvalCallback",
    "EventCallback",
    "EveryNTimesteps",
    "LogEveryNTimesteps",
    "ProgressBarCallback",
    "StopTrainingOnMaxEpisodes",
    "StopTrainingOnNoModelImprovement",
    "StopTrainingOnRewardThreshold",
]
