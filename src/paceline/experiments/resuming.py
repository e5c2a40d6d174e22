"""Continues a run from its newest checkpoint."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline import algorithms, archive  # noqa: F401 (a file's algorithm is found among those already defined)
from paceline.envs import EnvLike
from paceline.errors import EnvError, FileError, SettingError
from paceline.experiments.env_plan import EnvPlan
from paceline.training import Agent, Callback, Evaluator, Variant, growth, model_file
from paceline.training.callbacks import run_folder
from paceline.training.callbacks.base import as_list
from paceline.training.callbacks.checkpoints import warn_of_other_numerics
from paceline.training.kinds import Whole
from paceline.training.learning.team import launched_ranks
from paceline.training.parts import parts_of
from paceline.training.settings import convert

STUDY_MANIFEST = "study.json"


def resume(
    path: str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    total_timesteps: float | str | None = None,
    eval_env: EnvLike | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    progress_bar: bool = False,
    grow: bool = False,
    **overrides: Any,
) -> Agent:
    """Trains on to the end of the run's budget, as if it had never stopped, and gives the agent.

    Args:
        env, eval_env: Needed where an id and plain arguments don't make them.
        total_timesteps: A new total, counted from the start of the run. Schedules stretch to it.
        callback: The run's callbacks, made anew. Each gets back what its `state_dict` gave.
        grow: Adds a level to a fractal network first.
        overrides: Replace saved settings, such as a schedule function, which was saved as a table.
    """
    if Path(path, STUDY_MANIFEST).exists():
        raise FileError(f"{path} holds a study. To go on, run the sweep or tune command that started it again.")
    with run_folder.reopening(path) as (folder, file, content):
        with archive.blaming(file):
            run, agent = content["run"], model_file.build(Agent, Agent, file, content, overrides)
            if total_timesteps is not None:
                _extend(agent, convert("steps", total_timesteps, Whole(1)))
            callbacks = _callbacks(as_list(callback), run, eval_env)
            plan = None if env is not None else _plan(content["env"], "env", agent.n_envs, run["notes"].get("env", {}))
        agent.set_env(plan.make(None if launched_ranks()[0] else Path(path)) if plan else env)
        with contextlib.closing(agent.sampler.envs) if plan else contextlib.nullcontext():
            with archive.blaming(file):
                _restore(agent, content, overrides)
                log = parts_of(agent).log
                log.last_run, log.notes = (Path(path).resolve(), run["rows"]), run["notes"]
            if grow:
                growth.grow(agent)
            return agent.learn(None, [*callbacks, folder], run["log_interval"], None, False, progress_bar)


def _restore(agent: Agent, content: dict[str, Any], overrides: dict[str, Any]) -> None:
    """What had to wait for the envs."""
    model_file.restore_wrapper_statistics(agent, content)
    model_file.restore_replay(agent, content)
    warn_of_other_numerics(content["numerics"], agent)
    if tables := sorted(set(content["tabulated"]) - set(overrides)):
        warnings.warn(f"{', '.join(tables)} follows a table of its function. Pass it again to be exact.", stacklevel=3)


def _extend(agent: Agent, steps: int) -> None:
    if steps < agent.num_timesteps:
        raise SettingError(
            f"The run has taken {agent.num_timesteps:,} steps already. Give a larger total, not {steps:,}."
        )
    agent.budget = dataclasses.replace(agent.budget, steps=steps, episodes=float("inf"))


def _plan(recipe: Any, argument: str, n_envs: int, options: dict[str, Any]) -> EnvPlan:
    if not recipe:
        raise EnvError(
            f"The checkpoint can't say how to make the run's {argument}. Call paceline.resume(run, {argument}=...)."
        )
    return EnvPlan.from_file(recipe, n_envs=n_envs, **options)


def _callbacks(given: list[Callback], run: dict[str, Any], eval_env: EnvLike | None) -> list[Callback]:
    unmatched = list(given)
    for name, state in run["callbacks"]:
        if match := next((each for each in unmatched if type(each).__qualname__ == name), None):
            match.load_state_dict(state)
            unmatched.remove(match)
        else:
            warnings.warn(
                f"The run had a {name} callback, and goes on without. Pass one to paceline.resume.", stacklevel=3
            )
    saved = run["evaluator"]
    if not saved or any(isinstance(each, Evaluator) for each in given):
        return given
    if eval_env is None:
        recipe = saved["env"]
        eval_env = _plan(recipe, "eval_env", recipe and recipe["n_envs"], {}).make
    return [*given, Evaluator(eval_env, variants=_variants(saved.get("variants", [])), **saved["options"])]


def _variants(saved: list[Any]) -> dict[str, Variant]:
    variants = {}
    for name, arguments in saved:
        if arguments is None:
            warnings.warn(
                f"The run's evaluation had the variant {name!r}, which a file can't hold, and goes on without. "
                "Pass an Evaluator to paceline.resume.",
                stacklevel=4,
            )
        else:
            recipe = arguments["env"]
            env = recipe and _plan(recipe, "eval_env", recipe["n_envs"], {}).make
            variants[name] = Variant(env, arguments["policy"], arguments["deterministic"])
    return variants
