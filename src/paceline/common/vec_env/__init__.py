"""SB3's VecEnvs and their wrappers."""

from typing import Any

from paceline.common.paths import submodule_getter
from paceline.common.unsupported import stand_in
from paceline.common.vec_env.base import VecEnv, VecEnvWrapper, layers_of, normalizer_of
from paceline.common.vec_env.batches import DummyVecEnv, SubprocVecEnv
from paceline.common.vec_env.normalization import sync_envs_normalization
from paceline.common.vec_env.observations import VecCheckNan, VecExtractDictObs, VecTransposeImage
from paceline.common.vec_env.vec_frame_stack import StackedObservations, VecFrameStack
from paceline.common.vec_env.vec_monitor import VecMonitor
from paceline.common.vec_env.vec_normalize import VecNormalize
from paceline.common.vec_env.vec_video_recorder import VecVideoRecorder

__all__ = [
    "AsyncEval",
    "CloudpickleWrapper",
    "DummyVecEnv",
    "StackedObservations",
    "SubprocVecEnv",
    "VecCheckNan",
    "VecEnv",
    "VecEnvWrapper",
    "VecExtractDictObs",
    "VecFrameStack",
    "VecMonitor",
    "VecNormalize",
    "VecTransposeImage",
    "VecVideoRecorder",
    "is_vecenv_wrapped",
    "sync_envs_normalization",
    "unwrap_vec_normalize",
    "unwrap_vec_wrapper",
]

__getattr__ = submodule_getter(__name__)
AsyncEval, CloudpickleWrapper = stand_in("AsyncEval"), stand_in("CloudpickleWrapper")
unwrap_vec_normalize = normalizer_of


def unwrap_vec_wrapper(env: Any, vec_wrapper_class: type) -> Any:
    return next((layer for layer in layers_of(env) if isinstance(layer, vec_wrapper_class)), None)


def is_vecenv_wrapped(env: Any, vec_wrapper_class: type) -> bool:
    return unwrap_vec_wrapper(env, vec_wrapper_class) is not None
