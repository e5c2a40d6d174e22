"""Checks on single values that an env returns. `when` says where one came from."""

import math
import numbers
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.envs.checking.findings import Findings, kind_of
from paceline.spaces import bounds_of


def check_observation(value: Any, space: Any, name: str, when: str, findings: Findings) -> bool:
    """Says whether it has the form of its space, whatever its numbers are."""

    def wrong(topic: str, text: str) -> bool:
        findings.mistake(f"{topic} {name}", f"{name} {when} {text}")
        return False

    if isinstance(space, spaces.Dict):
        if not isinstance(value, dict):
            return wrong("type", f"is {kind_of(value)}, but its space is a Dict. Return a dict.")
        if value.keys() != space.keys():
            wrong("keys", f"has the keys {list(value)}, but its space has {list(space)}. Make them the same.")
        fits = [check_observation(value[k], space[k], f"{name}.{k}", when, findings) for k in space if k in value]
        return all(fits) and len(fits) == len(space)
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space):
            return wrong("type", f"is {value!r:.80}, but its space is a Tuple of {len(space)}. Return such a tuple.")
        fits = [check_observation(value[i], part, f"{name}.{i}", when, findings) for i, part in enumerate(space)]
        return all(fits)
    if isinstance(space, spaces.Discrete):
        if not _is_one(value, numbers.Integral):
            return wrong("type", f"is {kind_of(value)}, but its space is {space}. Return an int.")
    elif not isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return False  # the space itself has been reported
    elif not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        return wrong("type", f"is {kind_of(value)}, not an array of numbers. Return np.array(x, np.{space.dtype}).")
    else:
        if not np.can_cast(value.dtype, space.dtype):
            cure = f"Return x.astype(np.{space.dtype}), or give the space that dtype"
            wrong("dtype", f"has dtype {value.dtype}, but its space has {space.dtype}. {cure}.")
        if value.shape != space.shape:
            return wrong("shape", f"has shape {value.shape}, but its space has {space.shape}. Make them the same.")

    array, (low, high) = np.asarray(value), bounds_of(space)
    if not (finite := np.isfinite(array)).all():
        wrong("finite", f"holds {_first(array, ~finite)}. Look for a division by zero, an overflow or missing data.")
    elif (outside := _rounded(array, space) < low).any() or (outside := _rounded(array, space) > high).any():
        ends = " to ".join(f"{np.broadcast_to(end, array.shape)[outside][0]:g}" for end in (low, high))
        wrong("bounds", f"holds {_first(array, outside)}, but its space allows {ends}. Widen the space, or clip.")
    return True


def _is_one(value: Any, kind: type) -> bool:
    return isinstance(value[()] if isinstance(value, np.ndarray) else value, kind | np.bool_)


def _rounded(array: np.ndarray, space: Any) -> np.ndarray:
    """A float64 that is right on a bound may be just beyond that bound's float32."""
    return array.astype(space.dtype, copy=False) if space.dtype.kind == "f" else array


def _first(array: np.ndarray, where: np.ndarray) -> str:
    return f"{array[where][0]}" + (f" at {np.argwhere(where)[0].tolist()}" if array.ndim else "")


def check_reward(reward: Any, when: str, findings: Findings) -> float:
    """Gives it as a float, or NaN."""
    if not _is_one(reward, numbers.Real):
        findings.mistake("reward type", f"The reward {when} is {kind_of(reward)}. Return one float.")
        return math.nan
    if not math.isfinite(reward):
        findings.mistake("reward", f"The reward {when} is {reward}. Return a finite number, also as a penalty.")
    return float(reward)


def check_flag(flag: Any, name: str, when: str, findings: Findings) -> bool:
    if not isinstance(flag, bool | np.bool_):
        findings.mistake(name, f"{name} {when} is {kind_of(flag)}. Return True or False, as bool(x) gives.")
    return bool(np.any(np.asarray(flag, object)))


def check_info(info: Any, when: str, findings: Findings) -> dict[str, Any]:
    if not isinstance(info, dict):
        findings.mistake("info", f"The info {when} is {kind_of(info)}. Return a dict, if only an empty one.")
        return {}
    return info
