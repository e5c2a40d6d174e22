"""Policies: everything needed to act, with no agent and no env. Only the names in `__all__` are public."""

from paceline.policies.exploration.noise import (
    ActionNoise,
    NoisyPolicy,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
)
from paceline.policies.exploration.uniform import RandomPolicy
from paceline.policies.families.actor_critic import ActorCriticPolicy
from paceline.policies.families.critics import CriticPolicy
from paceline.policies.families.deterministic import TD3Policy
from paceline.policies.families.embedded import TD7Policy
from paceline.policies.families.q_values import DQNPolicy, PQNPolicy, QRDQNPolicy
from paceline.policies.families.renormalized import CrossQPolicy
from paceline.policies.families.soft import SACPolicy, TQCPolicy
from paceline.policies.fractal.policy import FractalPolicy
from paceline.policies.networks.base import Network, NetworkPolicy
from paceline.policies.networks.encoders import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    ImpalaCNN,
    NatureCNN,
    SymbolEncoder,
)
from paceline.policies.policy import Decision, Policy

__all__ = [
    "ActionNoise",
    "ActorCriticPolicy",
    "BaseFeaturesExtractor",
    "CombinedExtractor",
    "CriticPolicy",
    "CrossQPolicy",
    "DQNPolicy",
    "Decision",
    "FlattenExtractor",
    "FractalPolicy",
    "ImpalaCNN",
    "NatureCNN",
    "Network",
    "NetworkPolicy",
    "NoisyPolicy",
    "NormalActionNoise",
    "OrnsteinUhlenbeckActionNoise",
    "PQNPolicy",
    "Policy",
    "QRDQNPolicy",
    "RandomPolicy",
    "SACPolicy",
    "SymbolEncoder",
    "TD3Policy",
    "TD7Policy",
    "TQCPolicy",
]
