"""What a run writes down: logs, recordings and reports. Only the names in `__all__`, and `comparison`, are public."""

import importlib
from typing import TYPE_CHECKING, Any

from paceline.reporting.diagnosis import Finding
from paceline.reporting.episodes import Episode
from paceline.reporting.logger import Logger
from paceline.reporting.monitor import Monitor
from paceline.reporting.outputs import ConsoleOutput, CsvOutput, JsonLinesOutput, TensorBoardOutput

if TYPE_CHECKING:
    from paceline.reporting.recording import RecordEpisodes, make_recorded, read_ttyrec
    from paceline.reporting.report import write_report

__all__ = [
    "ConsoleOutput",
    "CsvOutput",
    "Episode",
    "Finding",
    "JsonLinesOutput",
    "Logger",
    "Monitor",
    "RecordEpisodes",
    "TensorBoardOutput",
    "make_recorded",
    "read_ttyrec",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Imports the recorder and the report on first use, since training needs neither."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    package = "report" if name == "write_report" else "recording"
    return getattr(importlib.import_module(f"{__name__}.{package}"), name)
