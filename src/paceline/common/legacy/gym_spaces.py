"""The pickled spaces of Gym and Gymnasium, of any version."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from paceline.common.legacy.pickles import Inert
from paceline.errors import SpaceError

_MAX_CATEGORIES = 2**24


def rebuild_space(saved: Inert) -> spaces.Space:
    """Goes by the attributes, so that a user's subclass of a space is read too."""
    match saved.attributes:
        case {"spaces": dict(parts)}:
            return spaces.Dict([(key, rebuild_space(part)) for key, part in parts.items()])
        case {"spaces": parts}:
            return spaces.Tuple([rebuild_space(part) for part in parts])
        case {"low": np.ndarray() as low, "high": np.ndarray() as high, "dtype": dtype}:
            return spaces.Box(low.astype(dtype), high.astype(dtype), low.shape, dtype.type)
        case {"nvec": np.ndarray() as counts, **others}:
            _require_few(counts.sum(dtype=float))
            return spaces.MultiDiscrete(counts, others.get("dtype", np.int64), start=others.get("start"))
        case {"n": n} if saved.name == "MultiBinary":
            _require_few(math.prod(np.ravel(n).astype(float).tolist()))
            return spaces.MultiBinary(n)
        case {"n": int(n), **others}:
            _require_few(n)
            return spaces.Discrete(n, start=others.get("start", 0))
    raise SpaceError(f"The file has a {saved} space, which Paceline doesn't support.")


def _require_few(count: Any) -> None:
    if count > _MAX_CATEGORIES:
        raise SpaceError(f"The file has a space of more than {_MAX_CATEGORIES:,} categories.")
