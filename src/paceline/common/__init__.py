"""The interface of Stable-Baselines3 and sb3-contrib, under their own import paths."""

from paceline.common.paths import submodule_getter

__getattr__ = submodule_getter(__name__)
