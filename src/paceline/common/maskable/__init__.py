"""sb3-contrib's helpers for action masks."""

from paceline.common.paths import submodule_getter

__getattr__ = submodule_getter(__name__)
