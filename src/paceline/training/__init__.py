"""Agents, the loop, sampler and evaluation that they share, and what a new algorithm is made from."""

from paceline.training import kinds
from paceline.training.agent import Agent
from paceline.training.callbacks import Callback
from paceline.training.evaluation import Evaluation, evaluate
from paceline.training.evaluator import Evaluator, Variant
from paceline.training.growth import grow
from paceline.training.learner import captured, captured_in_eval_mode
from paceline.training.off_policy import ActorCriticSettings, OffPolicyAgent, OffPolicySettings
from paceline.training.on_policy import OnPolicyAgent, OnPolicySettings
from paceline.training.run_folder import RunFolder
from paceline.training.sampler import Sampler, StepProcessor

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
