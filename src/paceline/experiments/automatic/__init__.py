"""`auto`: the best policy that a few minutes can buy, with no algorithm or settings to choose."""

from paceline.experiments.automatic.contest import auto

__all__ = ["auto"]
