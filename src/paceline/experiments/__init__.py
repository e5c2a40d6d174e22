"""From an algorithm's and an env's name to a folder of results."""

from paceline.experiments.resuming import resume

__all__ = ["resume"]
