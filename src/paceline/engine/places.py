"""Says where in the user's code something happened."""

import functools
import os
import sys

from paceline.engine.guards.known import Role, role_of


def place() -> str:
    """The innermost line outside the engine, PyTorch, NumPy and the standard library."""
    frame = sys._getframe(1)
    while role_of(frame.f_code.co_filename) is not Role.USERS and frame.f_back:
        frame = frame.f_back
    return _describe(frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def _describe(path: str, line: int) -> str:
    return f"{os.path.basename(path)}:{line}"
