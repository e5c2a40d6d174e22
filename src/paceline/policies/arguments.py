"""Checks on the values in `policy_kwargs`."""

import math
from typing import Any

import numpy as np

from paceline.errors import SettingError

_WHOLE = (int, np.integer)


def split_net_arch(net_arch: Any, *networks: str) -> list[list[int]]:
    """The widths for each of `networks`, from one list for all or a dict of lists."""
    if isinstance(net_arch, list) and len(net_arch) == 1 and isinstance(net_arch[0], dict):
        net_arch = net_arch[0]  # SB3's older form
    by_network = net_arch if isinstance(net_arch, dict) else dict.fromkeys(networks, net_arch)
    lists = [by_network.get(name, []) for name in networks]
    if by_network.keys() - set(networks) or not all(
        isinstance(widths, list | tuple) and all(isinstance(n, _WHOLE) and n > 0 for n in widths) for widths in lists
    ):
        by_name = f", or a dict of such lists under {' and '.join(networks)}" if len(networks) > 1 else ""
        raise SettingError(
            f"net_arch must be a list of positive widths such as [64, 64]{by_name}, not {net_arch!r:.200}."
        )
    return [list(map(int, widths)) for widths in lists]


def positive_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise SettingError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def number_in(name: str, value: Any, low: float = -math.inf, below: float = math.inf) -> float:
    if not (isinstance(value, int | float | np.number) and low <= value < below and math.isfinite(value)):
        raise SettingError(f"{name} must be a number in [{low:g}, {below:g}), not {value!r}.")
    return float(value)
