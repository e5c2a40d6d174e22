"""What an env has to show: a terminal in its observations, pixels, or text."""

import io
import math
import numbers
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.errors import EnvError, MissingExtraError, SettingError, suggest
from paceline.reporting.recording.terminal import Screen

Frame = Screen | np.ndarray | str

TTY, PIXELS, TEXT = "tty", "rgb_array", "ansi"
"""The sources of frames. The last two are Gymnasium's render modes."""
FORMATS = ("mp4", "gif", "ttyrec", "ttyrec.bz2")
VIDEO_FORMATS = ("mp4", "gif")
_DEFAULT_FPS, _ATARI_FPS = 30, 60


def sources_for(format: str | None) -> tuple[str, ...]:
    """The sources that `format` can hold, best first."""
    if format is None:
        return TTY, PIXELS, TEXT
    if format not in FORMATS:
        raise SettingError(f"There is no recording format {format!r}. {suggest(str(format), FORMATS)}")
    return (PIXELS,) if format in VIDEO_FORMATS else (TTY, TEXT)


def offered(env: gym.Env, wanted: tuple[str, ...]) -> str | None:
    """The first of `wanted` that the env has, or would have if it were made with that render mode."""
    modes = env.metadata.get("render_modes") or ()
    return next((source for source in wanted if _has(env, source) or source in modes), None)


def source_of(env: gym.Env, wanted: tuple[str, ...]) -> str:
    """The first of `wanted` that the env has as it is."""
    for source in wanted:
        if _has(env, source):
            return source
    name = name_of(env)
    if mode := offered(env, wanted):
        raise EnvError(f"{name} has render_mode={env.render_mode!r}. Make it with render_mode={mode!r}.")
    if other := offered(env, sources_for(None)):
        has, formats = ("pixels", "mp4 or gif") if other == PIXELS else ("text", "ttyrec or ttyrec.bz2")
        raise EnvError(f"{name} shows only {has}. Choose the format {formats}.")
    raise EnvError(
        f"{name} has nothing to record or show. It needs 'rgb_array' or 'ansi' in metadata['render_modes'], "
        "or tty_chars in its observations."
    )


def _has(env: gym.Env, source: str) -> bool:
    if source != TTY:
        return env.render_mode == source
    space = env.observation_space
    return isinstance(space, gym.spaces.Dict) and len(getattr(space.get("tty_chars"), "shape", None) or ()) == 2


def name_of(env: gym.Env) -> str:
    return env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__


def frame_rate(env: gym.Env) -> float:
    fps = env.metadata.get("render_fps")
    if hasattr(env.unwrapped, "ale") and env.spec and type(skip := env.spec.kwargs.get("frameskip")) is int:
        fps = _ATARI_FPS / skip  # ale-py states one rate, however many frames a step takes
    return float(fps) if isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf else _DEFAULT_FPS


def capture(env: gym.Env, source: str, observation: Any) -> Frame:
    """What the env shows now, as a copy, since envs may reuse their arrays."""
    if source == TTY:
        return _screen(observation)
    frame = _render(env)
    if source == TEXT:
        frame = frame.getvalue() if isinstance(frame, io.StringIO) else frame
        if not isinstance(frame, str):
            raise EnvError(f"{name_of(env)}.render must return a string in 'ansi' mode, not {frame!r:.60}.")
        return frame
    pixels = np.array(frame, order="C")
    if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.dtype != np.uint8 or not pixels.size:
        found = "None" if frame is None else f"{pixels.dtype} of shape {pixels.shape}"
        raise EnvError(f"{name_of(env)}.render must return uint8 of shape (height, width, 3), not {found}.")
    return pixels


def _render(env: gym.Env) -> Any:
    try:
        return env.render()
    except gym.error.DependencyNotInstalled as error:
        if "pygame" in str(error):
            raise MissingExtraError(f"Drawing {name_of(env)}", "video") from error
        raise EnvError(f"{name_of(env)} can't be drawn: {error}") from error
    except Exception as error:
        if not type(error).__module__.startswith("mujoco"):
            raise
        raise EnvError(
            f"{name_of(env)} can't be drawn: {error}. Without a display, set MUJOCO_GL to egl or osmesa."
        ) from error


def _screen(observation: Mapping[str, np.ndarray]) -> Screen:
    characters, colors = observation["tty_chars"], observation.get("tty_colors")
    row, column = observation["tty_cursor"].tolist() if "tty_cursor" in observation else (0, 0)
    grid = _as_bytes(characters)
    gray = b"\x07"
    return Screen(grid, gray * len(grid) if colors is None else _as_bytes(colors), characters.shape[1], (row, column))


def _as_bytes(grid: np.ndarray) -> bytes:
    return (grid if grid.itemsize == 1 else grid.astype(np.uint8)).tobytes()
