"""The statistics of `VecNormalize`: read from its pickles, and found beside a model."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from paceline import archive
from paceline.common.legacy.pickles import Inert
from paceline.errors import FileError

Statistics = dict[str, Any]
"""The attributes of a `VecNormalize`, with a dict of mean, var and count for each `RunningMeanStd`."""

_DEFAULTS: Statistics = {"norm_obs": True, "norm_reward": True, "training": True}
_DEFAULTS |= {"clip_obs": 10.0, "clip_reward": 10.0, "gamma": 0.99, "epsilon": 1e-8}
_STATISTICS_FILE = re.compile(r".*vec[-_]?norm.*\.(pkl|zip)|obs_rms\.pkl", re.IGNORECASE)


def from_wrapper(attributes: dict[str, Any]) -> Statistics:
    statistics = {name: type(default)(attributes.get(name, default)) for name, default in _DEFAULTS.items()}
    statistics |= {"origin": "Stable-Baselines", "ret_rms": _moments(attributes["ret_rms"])}
    saved = attributes["obs_rms"] if statistics["norm_obs"] else None
    if isinstance(saved, dict):
        return statistics | {"norm_obs_keys": list(saved), "obs_rms": {key: _moments(x) for key, x in saved.items()}}
    return statistics | {"norm_obs_keys": None, "obs_rms": saved and _moments(saved)}


def from_observation_moments(saved: Inert) -> Statistics:
    """Stable-Baselines 2's `obs_rms.pkl`, which has nothing else."""
    unseen = Inert(saved.module, saved.name, (), {"mean": 0.0, "var": 1.0, "count": 1e-4})
    return from_wrapper({"norm_reward": False, "obs_rms": saved, "ret_rms": unseen})


def _moments(saved: Inert) -> dict[str, Any]:
    mean, var = (np.array(saved.attributes[name], np.float64) for name in ("mean", "var"))
    if mean.shape != var.shape or not (np.isfinite(mean).all() and np.isfinite(var).all() and (var >= 0).all()):
        raise ValueError("means and variances that are impossible")
    return {"mean": mean, "var": var, "count": float(saved.attributes["count"])}


def read(path: Path) -> Statistics:
    """`obs_rms.pkl` is joined by the `ret_rms.pkl` beside it."""
    with archive.reading(path, "normalization") as statistics:
        if path.name == "obs_rms.pkl" and (returns := path.with_name("ret_rms.pkl")).is_file():
            return statistics | {"norm_reward": True, "ret_rms": read(returns)["obs_rms"]}
        return statistics


def find_beside(model: Path) -> Path | None:
    """Where SB3's `CheckpointCallback`, its examples and the RL Zoos put the statistics of `model`."""
    if step := re.fullmatch(r"(.*)_(\d+_steps)", model.stem):
        own = model.with_name(f"{step[1]}_vecnormalize_{step[2]}.pkl")
        if own.is_file():
            return own
    # A Zoo's run has a model and a folder that are named after the env. That folder serves the best model too.
    namesakes = [model, *sorted(model.parent.glob("*.zip"))] if model.stem == "best_model" else [model]
    folders = [*(each.with_suffix("") for each in namesakes), model.parent]
    for folder in filter(Path.is_dir, folders):
        found = [each for each in sorted(folder.iterdir()) if _STATISTICS_FILE.fullmatch(each.name) and each != model]
        found = [each for each in found if not each.stem.endswith("_steps")]
        found = [each for each in found if each.stem.startswith(f"{model.stem}_")] or found
        if len(found) > 1:
            names = " and ".join(each.name for each in found[:2])
            raise FileError(f"{folder} has {names}. Choose the statistics of {model.name} with --stats, or --no-stats.")
        if found:
            return found[0]
    return None
