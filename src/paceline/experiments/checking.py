"""What can be told of an env before training on it."""

import contextlib
import math
import time
import warnings
from dataclasses import dataclass
from typing import Any

from paceline.envs.checking import EnvCheckError, EnvWarning, check_env
from paceline.envs.game import Game
from paceline.errors import PacelineError
from paceline.experiments.automatic import measuring
from paceline.experiments.env_plan import EnvPlan
from paceline.reporting.episodes import Episode
from paceline.training import Agent, Evaluation
from paceline.training.diagnosis.checkups import record_of
from paceline.training.diagnosis.record import Returns
from paceline.training.evaluation import global_generators_set_aside
from paceline.training.parts import parts_of

_EPISODES = 100
_QUICK_STEPS, _QUICK_SECONDS, _QUICK_SHARE = 5000, 0.5, 0.05
_FULL_STEPS, _FULL_SECONDS = 100_000, 5.0


@dataclass(frozen=True)
class EnvReport:
    """What `examine_env` has found. Print it."""

    env: str
    mistakes: list[str]
    advice: list[str]
    step_seconds: float | None = None
    """In Python. This and the rest are None if a mistake keeps the env from being sampled."""
    compiled_step_seconds: float | None = None
    why_not_compiled: str | None = None
    random_play: Evaluation | None = None
    """None too if no episode ended."""

    def __str__(self) -> str:
        lines = [*(f"Mistake: {each}" for each in self.mistakes), *(f"Advice: {each}" for each in self.advice)]
        lines = lines or [f"The checks found nothing wrong with {self.env}."]
        if self.step_seconds is not None:
            lines.append(f"A step takes {self.step_seconds * 1e6:,.1f} µs in Python.")
            if self.compiled_step_seconds is None:
                lines.append(f"It doesn't compile. {self.why_not_compiled}")
            else:
                lines.append(
                    f"It compiles, to {self.compiled_step_seconds * 1e6:,.2f} µs a step. Set compile_env=True."
                )
            lines.append(f"The random policy: {self.random_play or 'no episode ended'}.")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))


def examine_env(env: str, **env_kwargs: Any) -> EnvReport:
    """Looks for mistakes in the env with that id, times its step, tries to compile it, and plays it at random."""
    plan = EnvPlan(env, env_kwargs)
    with global_generators_set_aside(0):
        mistakes, advice = _findings(plan, max_seconds=_FULL_SECONDS)
        try:
            facts, episodes = measuring.measure(plan, 0, True), _random_episodes(plan, _FULL_STEPS, _FULL_SECONDS)
        except Exception:
            if mistakes:
                return EnvReport(env, mistakes, advice)
            raise
    compiled = None if facts.not_compiled else facts.step_seconds
    played = Evaluation(episodes) if episodes else None
    return EnvReport(env, mistakes, advice, facts.python_step_seconds, compiled, facts.not_compiled, played)


def check_before_training(agent: Agent, plan: EnvPlan, budget: int | None) -> None:
    """On envs of its own, warns of mistakes and finds the random policy's return. The agent's checkups see the rest."""
    if not agent.settings.diagnostics or plan.workers:  # an env may be in a worker because it crashes or hangs
        return
    plan, steps = plan.for_evaluation(), math.ceil(min(_QUICK_STEPS, _QUICK_SHARE * (budget or math.inf)))
    with global_generators_set_aside(0):
        try:
            mistakes, _ = _findings(plan, max_steps=steps, max_seconds=_QUICK_SECONDS)
            episodes = [] if mistakes else _random_episodes(plan, steps, _QUICK_SECONDS)
        except (PacelineError, OSError) as error:  # there may be room for only one such env
            mistakes, episodes = [f"It couldn't be checked: {error}"], []
    for each in mistakes:
        warnings.warn(f"{plan.id}: {each}", EnvWarning, stacklevel=1)
    record_of(parts_of(agent), is_new_run=True).random = Returns.of(episodes)


def _findings(plan: EnvPlan, **limits: Any) -> tuple[list[str], list[str]]:
    if isinstance((made := [plan.make_unchecked()])[0].unwrapped, Game):
        made[0].close()
        return [], ["The checker is for one agent. For a game, run pettingzoo.test's api_test or parallel_api_test."]
    mistakes: list[str] = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            check_env(lambda: made.pop() if made else plan.make_unchecked(), **limits)
        except EnvCheckError as error:
            mistakes = error.mistakes
    return mistakes, [str(each.message) for each in caught if each.category is EnvWarning]


def _random_episodes(plan: EnvPlan, steps: int, seconds: float) -> list[Episode]:
    with contextlib.closing(plan.make()) as envs:
        envs.reset(0)
        sampler = measuring.at_random(envs, envs.action_masks()[0] is not None, 0, history=None)
        deadline, taken = time.monotonic() + seconds, 0
        while taken < steps and len(sampler.episodes) < _EPISODES and time.monotonic() < deadline:
            sampler.collect(stride := taken // 8 + 1)
            taken += stride
    return [*sampler.episodes][:_EPISODES]
