"""What a run writes down."""

from paceline.reporting.episodes import Episode
from paceline.reporting.logger import ConsoleOutput, CsvOutput, JsonLinesOutput, Logger, TensorBoardOutput
from paceline.reporting.monitor import Monitor

__all__ = ["ConsoleOutput", "CsvOutput", "Episode", "JsonLinesOutput", "Logger", "Monitor", "TensorBoardOutput"]
