"""SB3's buffers. Each serves any kind of observation."""

from paceline.common.adapters.array_buffers import (
    BaseBuffer,
    NStepReplayBuffer,
    ReplayBuffer,
    RolloutBuffer,
    RolloutBufferSamples,
)
from paceline.common.adapters.store_names import ReplayBufferSamples
from paceline.common.paths import submodule_getter

__all__ = [
    "BaseBuffer",
    "DictReplayBuffer",
    "DictRolloutBuffer",
    "NStepReplayBuffer",
    "ReplayBuffer",
    "ReplayBufferSamples",
    "RolloutBuffer",
    "RolloutBufferSamples",
]
__getattr__ = submodule_getter(__name__)

DictReplayBuffer, DictRolloutBuffer = ReplayBuffer, RolloutBuffer
