"""Says where in the user's code something happened."""

import functools
import os

from paceline.engine.guards.known import Role, role_of
from paceline.engine.internals import get_frame


def place() -> str:
    """The innermost line outside the engine, PyTorch, NumPy and the standard library."""
    frame = get_frame(1)
    while not _is_users(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return _describe(frame.f_code.co_filename, frame.f_lineno)


def _is_users(path: str) -> bool:
    return role_of(path) is Role.USERS and path != "<string>"  # code that a library generates has no file


@functools.cache
def _describe(path: str, line: int) -> str:
    return f"{os.path.basename(path)}:{line}"
