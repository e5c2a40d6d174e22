"""Agents, their parts, callbacks and evaluation, and what a new algorithm is made from."""

from paceline.training import kinds
from paceline.training.agent import Agent
from paceline.training.callbacks.base import Callback
from paceline.training.callbacks.evaluator import Evaluator, Variant
from paceline.training.callbacks.run_folder import RunFolder
from paceline.training.capturing import captured, captured_in_eval_mode
from paceline.training.evaluation import Evaluation, evaluate
from paceline.training.growth import grow
from paceline.training.off_policy import ActorCriticSettings, OffPolicyAgent, OffPolicySettings
from paceline.training.on_policy import OnPolicyAgent, OnPolicySettings
from paceline.training.sampling.sampler import Sampler, StepProcessor

__all__ = [
    "ActorCriticSettings",
    "Agent",
    "Callback",
    "Evaluation",
    "Evaluator",
    "OffPolicyAgent",
    "OffPolicySettings",
    "OnPolicyAgent",
    "OnPolicySettings",
    "RunFolder",
    "Sampler",
    "StepProcessor",
    "Variant",
    "captured",
    "captured_in_eval_mode",
    "evaluate",
    "grow",
    "kinds",
]
