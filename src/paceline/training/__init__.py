"""Agents, and the loop, sampler and evaluation that they share."""

from paceline.training.agent import Agent
from paceline.training.callbacks import Callback
from paceline.training.evaluation import Evaluation, evaluate
from paceline.training.evaluator import Evaluator, Variant
from paceline.training.growth import grow
from paceline.training.learner import captured, captured_in_eval_mode  # noqa: F401
from paceline.training.off_policy import OffPolicyAgent  # noqa: F401
from paceline.training.on_policy import OnPolicyAgent  # noqa: F401
from paceline.training.run_folder import RunFolder
from paceline.training.sampler import Sampler, StepProcessor

__all__ = [
    "Agent",
    "Callback",
    "Evaluation",
    "Evaluator",
    "RunFolder",
    "Sampler",
    "StepProcessor",
    "Variant",
    "evaluate",
    "grow",
]
