"""One file for each algorithm: its citation, settings, losses and update."""

from paceline.algorithms.ppo import PPO
from paceline.algorithms.sac import SAC
from paceline.training import Agent

ALGORITHMS: dict[str, type[Agent]] = {cls.__name__.lower(): cls for cls in (PPO, SAC)}

__all__ = ["PPO", "SAC"]
