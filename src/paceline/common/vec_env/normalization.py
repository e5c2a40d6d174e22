"""The statistics of a VecNormalize, ours or SB3's: into a file, out of one, and into another env."""

import copy
from typing import Any

import numpy as np

from paceline.common.vec_env.base import layers_of, normalizer_of
from paceline.envs import Envs
from paceline.errors import EnvError, SpaceError
from paceline.extensions import is_a

FLAGS = ("training", "norm_obs", "norm_reward")
NUMBERS = ("clip_obs", "clip_reward", "gamma", "epsilon")


class _Normalization:
    """A VecNormalize, as the core sees it."""

    def __init__(self, normalizer: Any) -> None:
        self._normalizer = normalizer

    @property
    def of_observations(self) -> bool:
        return bool(self._normalizer.norm_obs)

    @property
    def of_rewards(self) -> bool:
        return bool(self._normalizer.norm_reward)

    def state_dict(self) -> dict[str, Any]:
        return describe_normalizer(self._normalizer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore_statistics(self._normalizer, state)

    def share_with(self, envs: Envs) -> None:
        sync_envs_normalization(self._normalizer, envs.vec_env)


def normalization_of(env: Any) -> _Normalization | None:
    return None if (normalizer := normalizer_of(env)) is None else _Normalization(normalizer)


def describe_normalizer(normalizer: Any) -> dict[str, Any]:
    keys = normalizer.norm_obs_keys
    return {
        **{name: bool(getattr(normalizer, name)) for name in FLAGS},
        **{name: float(getattr(normalizer, name)) for name in NUMBERS},
        "norm_obs_keys": None if keys is None else list(keys),
        "obs_rms": _moments(vars(normalizer).get("obs_rms")),
        "ret_rms": _moments(normalizer.ret_rms),
    }


def _moments(rms: Any) -> dict[str, Any] | None:
    if rms is None or isinstance(rms, dict):
        return rms and {key: _moments(part) for key, part in rms.items()}
    return {"mean": np.array(rms.mean, np.float64), "var": np.array(rms.var, np.float64), "count": float(rms.count)}


def restore_statistics(normalizer: Any, saved: dict[str, Any]) -> None:
    """From what `describe_normalizer` gave. The wrapper keeps its own settings."""
    for name in ("obs_rms", "ret_rms"):
        if name in vars(normalizer) and saved[name] is not None:
            _restore_moments(getattr(normalizer, name), saved[name])


def _restore_moments(rms: Any, saved: dict[str, Any]) -> None:
    if isinstance(rms, dict):
        for key, part in rms.items():
            _restore_moments(part, saved[key])
        return
    if np.shape(saved["mean"]) != rms.mean.shape:
        raise SpaceError(
            f"The saved statistics have shape {np.shape(saved['mean'])}, and this env needs {rms.mean.shape}."
        )
    rms.mean, rms.var = np.array(saved["mean"], np.float64), np.array(saved["var"], np.float64)
    rms.count = float(saved["count"])


def sync_envs_normalization(env: Any, eval_env: Any) -> None:
    """Copies the statistics of `env`'s VecNormalize to `eval_env`'s. Their other wrappers may differ."""
    sources, targets = ([layer for layer in layers_of(each) if is_a(layer, "VecNormalize")] for each in (env, eval_env))
    if len(targets) < len(sources) and any(source.norm_obs for source in sources):
        raise EnvError(
            "The training env normalises observations, and the evaluation env doesn't. "
            "Wrap it too: VecNormalize(eval_env, training=False, norm_reward=False)."
        )
    for source, target in zip(sources, targets, strict=False):
        for name in ("obs_rms", "ret_rms"):
            if name in vars(source) and source is not target:
                setattr(target, name, copy.deepcopy(getattr(source, name)))
