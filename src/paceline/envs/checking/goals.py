"""Checks that hindsight replay can work out again what a goal-conditioned env's step gave."""

from collections.abc import Callable
from typing import Any

import numpy as np

from paceline.envs.checking.findings import Findings

GOALS = "achieved_goal", "desired_goal"


def check_goal_function(
    name: str, function: Callable[..., Any], observation: Any, info: Any, expected: float, when: str, findings: Findings
) -> None:
    """`function` is the env's `compute_reward` or `compute_terminated`, and `expected` what step gave."""
    achieved, desired = (np.array(observation[key]) for key in GOALS)
    try:
        alone = np.asarray(function(achieved, desired, info), float).item()
    except Exception as error:
        cure = "Make it take (achieved_goal, desired_goal, info) and give one number"
        findings.mistake(name, f"{name} failed on the goals {when}: {error!r}. {cure}.", error)
        return
    if not np.isclose(alone, expected, atol=1e-6):
        findings.mistake(
            name,
            f"{name} gives {alone:g} for the goals {when}, but step gave {expected:g}. Hindsight replay would mix "
            f"the two. Have step call {name} on the observation that it returns.",
        )
    try:
        # The second row is a goal that has been reached, which shows a result that runs across rows.
        rows = np.stack([achieved, achieved]), np.stack([desired, achieved])
        singly = [alone, np.asarray(function(achieved, achieved.copy(), info), float).item()]
        together = np.asarray(function(*rows, np.array([info, info])), float).reshape(2)
    except Exception:
        findings.advise(
            name, f"{name} doesn't take a batch of goals, which slows hindsight replay. Compute along axis=-1."
        )
        return
    if not np.allclose(together, singly, atol=1e-6):
        findings.mistake(
            f"{name} batch",
            f"{name} gives {together.tolist()} for a batch of goals, but {singly} for each alone. Use axis=-1.",
        )
