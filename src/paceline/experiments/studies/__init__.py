"""Many runs with one purpose: sweeps and tuning, on this machine's cores or a cluster."""

from paceline.experiments.studies.sweeping import sweep
from paceline.experiments.studies.tuning import tune

__all__ = ["sweep", "tune"]
