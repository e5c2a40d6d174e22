"""Says where in the user's code something happened."""

import contextlib
import os
import sys

import torch

_ENGINE = os.path.dirname(os.path.dirname(__file__))
_INTERNAL = (os.path.dirname(torch.__file__) + os.sep, _ENGINE + os.sep, contextlib.__file__)


def place() -> str:
    """The innermost line outside PyTorch and the engine."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
