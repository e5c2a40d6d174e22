"""Policies: everything needed to act, with no agent and no env."""

from paceline.policies.actor_critic import ActorCriticPolicy
from paceline.policies.encoders import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from paceline.policies.noise import (
    ActionNoise,
    NoisyPolicy,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    RandomPolicy,
)
from paceline.policies.policy import Decision, Policy
from paceline.policies.soft import SACPolicy

__all__ = [
    "ActionNoise",
    "ActorCriticPolicy",
    "BaseFeaturesExtractor",
    "CombinedExtractor",
    "Decision",
    "FlattenExtractor",
    "NatureCNN",
    "NoisyPolicy",
    "NormalActionNoise",
    "OrnsteinUhlenbeckActionNoise",
    "Policy",
    "RandomPolicy",
    "SACPolicy",
]
