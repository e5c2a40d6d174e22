"""What a run writes down."""

from paceline.reporting.episodes import Episode
from paceline.reporting.logger import Logger

__all__ = ["Episode", "Logger"]
