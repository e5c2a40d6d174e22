"""The interface of Stable-Baselines3 and sb3-contrib, under their own import paths.

Most of it re-exports or adapts the rest of Paceline. What only SB3's scripts need, such as its callbacks and VecEnv
wrappers, is written here, and nothing below imports it.
"""

from paceline.common.paths import submodule_getter

__getattr__ = submodule_getter(__name__)
