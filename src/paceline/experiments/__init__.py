"""Internal. From an algorithm's and an env's name to a folder of results."""

from paceline.experiments.automatic import auto
from paceline.experiments.configs import from_config
from paceline.experiments.resuming import resume
from paceline.experiments.studies import sweep, tune

__all__ = ["auto", "from_config", "resume", "sweep", "tune"]
