"""Internal. From an algorithm's and an env's name to a folder of results."""

from paceline.experiments.automatic import auto
from paceline.experiments.checking import examine_env
from paceline.experiments.configs import from_config
from paceline.experiments.resuming import resume
from paceline.experiments.studies import sweep, tune

__all__ = ["auto", "examine_env", "from_config", "resume", "sweep", "tune"]
