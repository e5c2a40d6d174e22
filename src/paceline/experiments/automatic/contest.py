"""Trains a plan's candidates side by side, and keeps the best policy among them."""

import copy
import functools
import json
import os
import secrets
import time
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from paceline import archive, pools
from paceline.envs.recipe import require_no_import
from paceline.errors import FileError, SettingError, WorkerError
from paceline.experiments import runs, values
from paceline.experiments.automatic.judging import judge
from paceline.experiments.automatic.planning import Candidate, Plan
from paceline.experiments.resuming import STUDY_MANIFEST
from paceline.experiments.studies import best_file, spelling
from paceline.experiments.studies.dispatch import Dispatcher, Execution
from paceline.experiments.studies.folders import StudyFolder
from paceline.experiments.studies.jobs import Job
from paceline.training import Agent
from paceline.training.callbacks.run_files import BEST_MODEL, MODEL
from paceline.training.kinds import DURATION, NONE, Either, Whole
from paceline.training.parts import parts_of
from paceline.training.settings import convert

SETTINGS_FILE, _SCORES_FILE, _KIND = "settings.yml", "scores.csv", "run of auto"


def auto(
    env: Any,
    minutes: float | str,
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    cores: int | None = None,
    allow: Iterable[str] = (),
    progress_bar: bool = True,
) -> Agent:
    """Chooses algorithms and settings, trains on all cores, and gives the best agent. Called again, it goes on.

    Args:
        env: An id, a function that makes an env, or an env to copy.
        minutes: For all of it: measuring the env, training, and judging the policies.
        out: Gets `model.zip`, its `settings.yml`, and a run for each candidate. By default a new folder in `runs`.
        settings: Laid over each candidate's, such as `env_kwargs` or `gamma`.
        allow: Modules for the worker processes to import.
        progress_bar: Whether it says what it chose, and how that goes.
    """
    deadline = time.monotonic() + 60 * (minutes := convert("minutes", minutes, DURATION))
    env, settings = _id_of(env), values.nested(values.by_full_key(settings or {}))
    for name in settings.keys() & {"seed", "steps", "minutes"}:
        raise SettingError(f"{name} is no setting for auto, which takes minutes and a seed as arguments.")
    seed = convert("seed", seed, Either(NONE, Whole(0, 2**32 - 1)))
    cores = convert("cores", cores, Either(NONE, Whole(1, 1024))) or pools.count_cores()
    root = Path(out) if out else runs.unused_folder("auto", env)
    plan = Plan.load(root, env) or Plan.make(
        env, settings, deadline, secrets.randbelow(2**31) if seed is None else seed, cores
    )
    given = json.loads(json.dumps(spelling.plain(settings)))
    purpose = {"env": env.rpartition(":")[2], "minutes": minutes, "seed": seed, "settings": given}
    return _carry_out(plan, StudyFolder(root, _KIND, purpose), allow, progress_bar)


def holds_auto(root: Path) -> bool:
    return _manifest(root).get("kind") == _KIND


def go_on(root: Path, allow: Iterable[str], progress_bar: bool) -> Agent:
    """With a run of `auto` that was interrupted."""
    with archive.blaming(root / STUDY_MANIFEST):
        purpose = _manifest(root)["purpose"]
        plan = Plan.load(root, require_no_import(purpose["env"], "use --allow"))
    if plan is None:
        raise FileError(f"{root} holds no plan yet. Run the command that started it again.")
    return _carry_out(plan, StudyFolder(root, _KIND, purpose), allow, progress_bar)


def _manifest(root: Path) -> dict[str, Any]:
    with archive.blaming(file := root / STUDY_MANIFEST):
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def _id_of(env: Any) -> str:
    """Workers and settings files know an env by its id, so one without is registered under its class's name."""
    if isinstance(env, str):
        return env
    make = functools.partial(copy.deepcopy, env) if isinstance(env, gym.Env) else env
    if not callable(make) or not isinstance(sample := make(), gym.Env):
        raise SettingError(f"auto takes an id, a gymnasium.Env or a function that makes one, not {env!r:.100}.")
    sample.close()
    name = "".join(filter(str.isalnum, type(sample.unwrapped).__name__))
    gym.registry.pop(env_id := f"given/{name}-v0", None)
    gym.register(env_id, functools.partial(make))  # or Gymnasium would check a wrapper class as if it were the env
    return env_id


def _carry_out(plan: Plan, folder: StudyFolder, allow: Iterable[str], progress_bar: bool) -> Agent:
    execution = Execution(processes=len(plan.candidates), threads=plan.threads, allow=allow, progress_bar=progress_bar)
    root, spec = folder.path, plan.candidates[0].setup.env_spec()
    with Dispatcher(folder, execution) as dispatcher:
        plan.save(root)
        display = dispatcher.display
        display.units, display.total = "candidates", len(plan.candidates)
        for each in plan.candidates:
            dispatcher.submit(Job(each.setup, spec, each.seed, each.folder(root)))
        display.say(plan.findings)
        for each in plan.candidates:
            threads = f" on {plan.threads} threads" if plan.threads > 1 else ""
            display.say(f"Trying {each.name} for {each.setup.budget}{threads}, seed {each.seed}. {each.reason}")
            display.say("  " + " ".join(f"{key}={spelling.text(x)}" for key, x in each.setup.settings.items()))
        errors = {job.folder.name: outcome.error for job, outcome in dispatcher.outcomes() if outcome.error}
        if len(errors) == len(plan.candidates):
            raise WorkerError(" ".join(dict.fromkeys(errors.values())))
        for name, error in errors.items():
            warnings.warn(f"{name} failed, and is left out. {error}", stacklevel=1)
        display.say(_crown([each for each in plan.candidates if each.name not in errors], folder, plan.judging_seconds))
        winner = Agent.load(root / MODEL)
        for finding in parts_of(winner).log.checkups.diagnosis.findings:
            display.say(f"diagnosis: {finding.message}")
    return winner


def _crown(candidates: list[Candidate], folder: StudyFolder, seconds: float) -> str:
    """Judges each one's last model, and the one that did best in its evaluations. Says which has won."""
    root = folder.path
    owners = {each.folder(root) / name: each for each in candidates for name in (MODEL, BEST_MODEL)}
    ranking = judge([file for file in owners if file.exists()], candidates[0].setup, candidates[0].seed, seconds)
    rows = ({"model": file.relative_to(root).as_posix(), **each.summary()} for file, each in ranking.items())
    folder.write_table(_SCORES_FILE, rows)
    file, evaluation = next(iter(ranking.items()))
    with archive.atomic_writer(root / MODEL) as stream:
        stream.write(file.read_bytes())
    best_file.write(root / SETTINGS_FILE, owners[file].setup, f"Chosen by auto. {owners[file].reason}")
    return f"The best is {file.relative_to(root)}: {evaluation}"
