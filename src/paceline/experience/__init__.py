"""Experience, and the ways to draw from it."""

from paceline.experience.batch import Batch
from paceline.experience.replay import Replay
from paceline.experience.transition import Transition

__all__ = ["Batch", "Replay", "Transition"]
