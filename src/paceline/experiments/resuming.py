"""Continues a run from its newest checkpoint."""

import contextlib
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline import algorithms, archive  # noqa: F401 (a file's algorithm is found among those already defined)
from paceline.envs import EnvLike
from paceline.errors import EnvError, FileError, SettingError
from paceline.experiments.env_plan import EnvPlan
from paceline.imitation.offline import WITHOUT_ENV
from paceline.training import Agent, Callback, Evaluator, Variant, growth, model_file
from paceline.training.callbacks import saved_states
from paceline.training.callbacks.base import as_list
from paceline.training.callbacks.checkpoints import warn_of_other_numerics
from paceline.training.callbacks.resumed_folder import ResumedFolder
from paceline.training.clock import Budget
from paceline.training.kinds import DURATION, Whole
from paceline.training.learning.team import launched_ranks
from paceline.training.log import RunState
from paceline.training.parts import parts_of
from paceline.training.settings import convert

STUDY_MANIFEST = "study.json"


def resume(
    path: str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    total_timesteps: float | str | None = None,
    total_seconds: float | str | None = None,
    eval_env: EnvLike | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    progress_bar: bool = False,
    grow: bool = False,
    **overrides: Any,
) -> Agent:
    """Trains on to the end of the run's budget, as if it had never stopped, and gives the agent.

    Args:
        env, eval_env: Needed where an id and plain arguments don't make them.
        total_timesteps, total_seconds: A new budget, counted from the start of the run. Schedules stretch to it,
            and a run that had stopped early goes on.
        callback: The run's callbacks, made anew. Each gets back what its `state_dict` gave.
        grow: Adds a level to a fractal network first.
        overrides: Replace saved settings, such as a schedule function, which was saved as a table.
    """
    if Path(path, STUDY_MANIFEST).exists():
        raise FileError(f"{path} holds a study. To go on, run the sweep or tune command, or the call of auto, again.")
    with ResumedFolder(path) as folder:
        is_extended = total_timesteps is not None or total_seconds is not None
        file, content = folder.read_checkpoint(is_extended or grow or bool(overrides), is_extended)
        with archive.blaming(file):
            run, agent = content["run"], model_file.build(Agent, Agent, file, content, overrides)
            if is_extended:
                _extend(agent, total_timesteps, total_seconds)
            log, callbacks = parts_of(agent).log, as_list(callback)
            log.run, log.notes = folder.state(), run["notes"]
            _note_tables(log.run, content["tabulated"], overrides)
            callbacks += _evaluator(log.run, run["evaluator"], callbacks, eval_env)
            copies, needs_env = parts_of(agent).feed.copies, env is None and not run["notes"].get(WITHOUT_ENV)
            plan = _plan(content["env"], "env", copies, run["notes"].get("env", {})) if needs_env else None
        saved_states.restore(saved_states.named(callbacks), log.run.unclaimed or [])
        if plan or env is not None:
            agent.set_env(plan.make(None if launched_ranks()[0] else folder.path) if plan else env)
        with contextlib.closing(agent.sampler.envs) if plan else contextlib.nullcontext():
            with archive.blaming(file):
                model_file.restore_wrapper_statistics(agent, content)
                model_file.restore_replay(agent, content)
                warn_of_other_numerics(content["numerics"], agent)
            if grow:
                growth.grow(agent)
            return agent.learn(None, [*callbacks, folder], run["log_interval"], None, False, progress_bar)


def _note_tables(state: RunState, tabulated: list[str], overrides: dict[str, Any]) -> None:
    for name in tabulated:
        state.departures[name] = f"{name} follows a table of its function. Pass it again to be exact."
    for name in overrides:
        state.departures.pop(name, None)


def _extend(agent: Agent, steps: Any, seconds: Any) -> None:
    steps = math.inf if steps is None else convert("steps", steps, Whole(1))
    seconds = math.inf if seconds is None else convert("total_seconds", seconds, DURATION)
    if seconds < min(agent.seconds, agent.budget.seconds):  # a run ends a moment after its time
        raise SettingError(
            f"The run has trained for {agent.seconds / 60:.3g} minutes already. "
            f"Give a larger total, not {seconds / 60:.3g}."
        )
    if steps < agent.num_timesteps:
        raise SettingError(
            f"The run has taken {agent.num_timesteps:,} steps already. Give a larger total, not {steps:,}."
        )
    agent.budget = Budget(steps, seconds=seconds)


def _plan(recipe: Any, argument: str, n_envs: int, options: dict[str, Any]) -> EnvPlan:
    if not recipe:
        raise EnvError(
            f"The checkpoint can't say how to make the run's {argument}. Call paceline.resume(run, {argument}=...)."
        )
    return EnvPlan.from_file(recipe, n_envs=n_envs, **options)


def _evaluator(state: RunState, saved: Any, given: list[Any], eval_env: EnvLike | None) -> list[Evaluator]:
    """The run's, made again unless one is given. What a file can't hold of it is noted in `state`."""
    is_given = any(isinstance(each, Evaluator) for each in given)
    if eval_env is not None and (is_given or not saved):
        warnings.warn("eval_env is for the run's own Evaluator, and there is none to take it.", stacklevel=3)
    if is_given:
        state.departures = {key: text for key, text in state.departures.items() if not key.startswith("Evaluator")}
        return []
    if not saved:
        return []
    cure, variants = "Pass an Evaluator to paceline.resume.", {}
    if place := saved.get("best_model_path"):  # a file must not choose where training writes
        state.departures["Evaluator"] = f"The run's best model went to {place}, and now goes to its folder. {cure}"
    for name, arguments in saved.get("variants", []):
        if arguments is None:
            state.departures[f"Evaluator/{name}"] = (
                f"The run's evaluation had the variant {name!r}, which a file can't hold, and goes on without. {cure}"
            )
        else:
            recipe = arguments["env"]
            env = recipe and _plan(recipe, "eval_env", recipe["n_envs"], {}).make
            variants[name] = Variant(env, arguments["policy"], arguments["deterministic"])
    if eval_env is None:
        recipe = saved["env"]
        eval_env = _plan(recipe, "eval_env", recipe and recipe["n_envs"], {}).make
    return [Evaluator(eval_env, variants=variants, **saved["options"])]
