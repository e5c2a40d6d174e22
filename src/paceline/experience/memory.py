"""Refuses what can't fit in this machine's memory."""

import contextlib
from pathlib import Path

import psutil

from paceline.errors import TooLargeError


def available_memory() -> int:
    """In bytes, within any limit on this process or its container."""
    limits, process = [psutil.virtual_memory().available], psutil.Process()
    if hasattr(process, "rlimit") and (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        limits.append(addresses - process.memory_info().vms)
    with contextlib.suppress(OSError, ValueError):  # it says "max" where there is none
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - process.memory_info().rss)
    return max(0, min(limits))


def require_memory(count: int, bytes_each: int, things: str, cure: str, spare: int = 0) -> None:
    """Room for `count` things, and for `spare` more that the user didn't ask for."""
    needed, available = (count + spare) * bytes_each, available_memory()
    if needed > available:
        raise TooLargeError(
            f"Storing {count:,} {things} needs {needed:,} bytes ({needed / 1e9:,.1f} GB), but {available:,} "
            f"({available / 1e9:,.1f} GB) are available. At most about {available // bytes_each:,} would fit. {cure}"
        )
