"""A VecNormalize, ours or SB3's, as the plain data that files hold."""

from typing import Any

import numpy as np

FLAGS = ("training", "norm_obs", "norm_reward")
NUMBERS = ("clip_obs", "clip_reward", "gamma", "epsilon")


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
