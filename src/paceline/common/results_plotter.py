"""Learning curves from monitor files. `paceline report` draws fuller ones."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paceline.common.monitor import load_results
from paceline.common.paths import submodule_getter
from paceline.errors import FileError, MissingExtraError, SettingError

__getattr__ = submodule_getter(__name__)

X_TIMESTEPS, X_EPISODES, X_WALLTIME = POSSIBLE_X_AXES = ["timesteps", "episodes", "walltime_hrs"]
EPISODES_WINDOW = 100


def rolling_window(array: np.ndarray, window: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(array, window, axis=-1)


def window_func(var_1: np.ndarray, var_2: np.ndarray, window: int, func: Callable[..., Any]) -> tuple[Any, Any]:
    """`func` of each window of `var_2`, and `var_1` at that window's end."""
    return var_1[window - 1 :], func(rolling_window(var_2, window), axis=-1)


def ts2xy(data_frame: Any, x_axis: str) -> tuple[np.ndarray, np.ndarray]:
    """When each episode ended, and its return."""
    if x_axis not in POSSIBLE_X_AXES:
        raise SettingError(f"x_axis must be one of {POSSIBLE_X_AXES}, not {x_axis!r}.")
    lengths, seconds, returns = (data_frame[key].to_numpy() for key in "ltr")
    axes = {X_TIMESTEPS: lengths.cumsum(), X_EPISODES: np.arange(len(returns)), X_WALLTIME: seconds / 3600}
    return axes[x_axis], returns


def plot_curves(xy_list: Sequence[Any], x_axis: str, title: str, figsize: tuple[int, int] = (8, 2)) -> None:
    """In pyplot's figure of this title: a dot for each episode, and their running mean."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise MissingExtraError("Plotting", "report") from error
    if not any(len(x) for x, _ in xy_list):
        raise FileError("There are no finished episodes to plot.")
    figure = pyplot.figure(title, figsize=figsize)
    axes = figure.gca()
    for x, y in xy_list:
        axes.scatter(x, y, s=2)
        if len(x) >= EPISODES_WINDOW:
            axes.plot(*window_func(x, y, EPISODES_WINDOW, np.mean))
    axes.set(title=title, xlabel=x_axis, ylabel="Episode Rewards", xlim=(0, max(x[-1] for x, _ in xy_list if len(x))))
    figure.tight_layout()


def plot_results(
    dirs: Sequence[str | os.PathLike[str]],
    num_timesteps: float | None,
    x_axis: str,
    task_name: str,
    figsize: tuple[int, int] = (8, 2),
) -> None:
    frames = [load_results(folder) for folder in ([dirs] if isinstance(dirs, str | os.PathLike) else dirs)]
    kept = frames if num_timesteps is None else [frame[frame["l"].cumsum() <= num_timesteps] for frame in frames]
    plot_curves([ts2xy(frame, x_axis) for frame in kept], x_axis, task_name, figsize)
