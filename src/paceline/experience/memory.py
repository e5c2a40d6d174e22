"""Refuses what can't fit in this machine's memory."""

import psutil

from paceline.errors import TooLargeError


def require_memory(count: int, bytes_each: int, things: str, cure: str, spare: int = 0) -> None:
    """Room for `count` things, and for `spare` more that the user didn't ask for."""
    needed, available = (count + spare) * bytes_each, psutil.virtual_memory().available
    if needed > available:
        raise TooLargeError(
            f"Storing {count:,} {things} needs {needed:,} bytes ({needed / 1e9:,.1f} GB), but {available:,} "
            f"({available / 1e9:,.1f} GB) are available. At most about {available // bytes_each:,} would fit. {cure}"
        )
