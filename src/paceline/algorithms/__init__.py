"""Internal. One file for each algorithm: its citation, settings, losses and update. Import them from `paceline`."""

from paceline.algorithms.a2c import A2C
from paceline.algorithms.crossq import CrossQ
from paceline.algorithms.ddpg import DDPG
from paceline.algorithms.dqn import DQN
from paceline.algorithms.droq import DroQ
from paceline.algorithms.ppo import PPO
from paceline.algorithms.ppo_variants import MaskablePPO, RecurrentPPO
from paceline.algorithms.pqn import PQN
from paceline.algorithms.qrdqn import QRDQN
from paceline.algorithms.sac import SAC
from paceline.algorithms.td3 import TD3
from paceline.algorithms.td7 import TD7
from paceline.algorithms.tqc import TQC
from paceline.algorithms.trpo import TRPO
from paceline.training import Agent

ALGORITHMS: dict[str, type[Agent]] = {
    cls.__name__.lower(): cls
    for cls in (A2C, PPO, TRPO, DQN, QRDQN, PQN, DDPG, TD3, TD7, SAC, TQC, DroQ, CrossQ, RecurrentPPO, MaskablePPO)
}

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "PQN",
    "QRDQN",
    "SAC",
    "TD3",
    "TD7",
    "TQC",
    "TRPO",
    "CrossQ",
    "DroQ",
    "MaskablePPO",
    "RecurrentPPO",
]
