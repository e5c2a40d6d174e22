"""Says where in the user's code something happened."""

import contextlib
import functools
import os
import sys

import torch

_ENGINE = os.path.dirname(os.path.dirname(__file__))
_INTERNAL = (os.path.dirname(torch.__file__) + os.sep, _ENGINE + os.sep, contextlib.__file__)


def place() -> str:
    """The innermost line outside PyTorch and the engine."""
    frame = sys._getframe(1)
    while _is_internal(frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    return _describe(frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def _is_internal(path: str) -> bool:
    return path.startswith(_INTERNAL)


@functools.cache
def _describe(path: str, line: int) -> str:
    return f"{os.path.basename(path)}:{line}"
