"""Episodes as videos and ttyrecs. Nothing here imports PyTorch or the training code."""

from paceline.reporting.recording.making import make_recorded
from paceline.reporting.recording.sources import FORMATS
from paceline.reporting.recording.ttyrec import read_ttyrec
from paceline.reporting.recording.wrapper import RecordEpisodes

__all__ = ["FORMATS", "RecordEpisodes", "make_recorded", "read_ttyrec"]
