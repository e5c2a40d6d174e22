"""Internal. PettingZoo's games as batches of envs, whose other seats have players: teams, matches and self-play."""

from paceline.multiagent.lineup import Lineup
from paceline.multiagent.matches import Match

__all__ = ["Lineup", "Match"]
