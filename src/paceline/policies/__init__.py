"""Policies: everything needed to act, with no agent and no env. Only the names in `__all__` are public."""

from paceline.policies import inherited as inherited  # a file can only name classes that are already defined
from paceline.policies.actor_critic import ActorCriticPolicy
from paceline.policies.critics import CriticPolicy
from paceline.policies.deterministic import TD3Policy
from paceline.policies.encoders import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    ImpalaCNN,
    NatureCNN,
    SymbolEncoder,
)
from paceline.policies.fractal import FractalPolicy
from paceline.policies.networks import NetworkPolicy
from paceline.policies.noise import (
    ActionNoise,
    NoisyPolicy,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
)
from paceline.policies.policy import Decision, Policy
from paceline.policies.q_values import DQNPolicy, QRDQNPolicy
from paceline.policies.soft import SACPolicy, TQCPolicy
from paceline.policies.uniform import RandomPolicy

__all__ = [
    "ActionNoise",
    "ActorCriticPolicy",
    "BaseFeaturesExtractor",
    "CombinedExtractor",
    "CriticPolicy",
    "DQNPolicy",
    "Decision",
    "FlattenExtractor",
    "FractalPolicy",
    "ImpalaCNN",
    "NatureCNN",
    "NetworkPolicy",
    "NoisyPolicy",
    "NormalActionNoise",
    "OrnsteinUhlenbeckActionNoise",
    "Policy",
    "QRDQNPolicy",
    "RandomPolicy",
    "SACPolicy",
    "SymbolEncoder",
    "TD3Policy",
    "TQCPolicy",
]
