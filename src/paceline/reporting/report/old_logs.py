"""What Stable-Baselines logs in another form than we do: evaluations, and the names of columns."""

import math
from pathlib import Path

import numpy as np

from paceline import archive
from paceline.reporting.confidence import confidence_interval

PROGRESS_NAMES = {
    "time/total_timesteps": ["time/total timesteps", "total_timesteps", "total timesteps", "timestepssofar", "steps"],
    "time/time_elapsed": ["time_elapsed", "timeelapsed"],
    "time/fps": ["fps"],
    "rollout/ep_rew_mean": ["ep_reward_mean", "ep_rewmean", "eprewmean", "mean 100 episode reward"],
    "rollout/ep_len_mean": ["ep_len_mean", "eplenmean"],
}
"""Ours, and those of early SB3 and of Stable-Baselines 2, in lower case."""


def with_our_names(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    ours = {old: name for name, olds in PROGRESS_NAMES.items() if name not in columns for old in olds}
    return {ours.get(name, name): column for name, column in columns.items()}


def read_evaluations(path: Path) -> dict[str, np.ndarray]:
    """`EvalCallback`'s evaluations.npz, as the columns of our evaluations.csv."""
    data = path.read_bytes()
    with archive.blaming(path):
        arrays = archive.read_npz(data)
        steps = arrays["timesteps"].astype(float).ravel()
        returns, lengths = (arrays[name].astype(float).reshape(len(steps), -1) for name in ("results", "ep_lengths"))
        successes = arrays["successes"].reshape(len(steps), -1) if "successes" in arrays else returns * math.nan
        intervals = [confidence_interval(row.tolist() if np.isfinite(row).all() else []) for row in returns]
        low, high = np.transpose(intervals)
        return {
            "step": steps,
            "episodes": np.full(len(steps), returns.shape[1]),
            "mean_return": returns.mean(axis=1),
            "ci_low": low,
            "ci_high": high,
            "mean_length": lengths.mean(axis=1),
            "success_rate": successes.mean(axis=1),
            "capped": np.zeros(len(steps)),
        }
