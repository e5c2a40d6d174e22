"""Write eager PyTorch, run it captured. This package knows nothing of reinforcement learning."""

from paceline.engine.averages import Averages
from paceline.engine.captured import Captured, EagerWarning, capture, verify_tapes  # noqa: F401
from paceline.engine.devices import raise_failed_checks
from paceline.engine.optim import Adam, AdamW, RMSprop, make_optimizer, minimize, polyak_update  # noqa: F401
from paceline.engine.primitives import check, uncaptured
from paceline.engine.random import Generator
from paceline.engine.report import Report

__all__ = [
    "Adam",
    "AdamW",
    "Averages",
    "Captured",
    "EagerWarning",
    "Generator",
    "RMSprop",
    "Report",
    "capture",
    "check",
    "minimize",
    "polyak_update",
    "raise_failed_checks",
    "uncaptured",
]
