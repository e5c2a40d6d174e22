"""What the commands do beyond `load`: they find a model's file, its normalisation statistics and its env."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from paceline import archive
from paceline.common.legacy import normalization
from paceline.envs import atari
from paceline.errors import EnvError, FileError, PacelineError, SettingError
from paceline.experiments.env_plan import EnvPlan
from paceline.policies import Policy, recipes
from paceline.policies.export.wrapper_statistics import move_into
from paceline.policies.policy import tells_of_vec_normalize
from paceline.reporting import diagnosis, tables
from paceline.reporting.diagnosis import Diagnosis

WITH_A_POLICY = ("model", "policy", "checkpoint")
_LARGEST_STATISTICS = 2**20  # bytes; a larger pickle is likelier a replay, and slow to look into


def open_policy(run_or_file: Path, stats: Path | None = None, no_stats: bool = False) -> tuple[Path, Policy]:
    """The file and its policy, which normalises observations itself even if a `VecNormalize` did in training."""
    file = _model_in(run_or_file) if run_or_file.is_dir() else archive.find(run_or_file)
    policy = Policy.load(file)
    with archive.reading(file, *WITH_A_POLICY) as content:
        statistics, source = statistics_for(file, content, stats, no_stats)
        if statistics and statistics["norm_obs"]:
            move_into(policy, statistics)
            if source and not stats:
                warnings.warn(
                    f"Observations are normalised as in {source}. --no-stats would leave it out.", stacklevel=1
                )
    if statistics or no_stats:
        policy.was_normalized = False  # that is settled, one way or the other
    return file, policy


def _model_in(folder: Path) -> Path:
    """A run of the RL Zoo names its model after its env."""
    if (folder / "model.zip").is_file():
        return folder / "model.zip"
    models = [each for each in folder.iterdir() if each.suffix in (".zip", ".pkl") and _successor(each.stem)]
    if len(models) == 1:
        return models[0]
    patterns = "*.zip", "*/model.zip", "*/*/seed-*/model.zip"  # the last as in a study
    nearby = next((found for each in patterns if (found := min(folder.glob(each), default=None))), None)
    example = f", such as {nearby}" if nearby else ""
    raise FileError(f"{folder} holds no model.zip. Give a run's folder, or a model or policy file{example}.")


def statistics_for(
    file: Path, content: dict[str, Any], stats: Path | None, no_stats: bool
) -> tuple[normalization.Statistics | None, Path | None]:
    """Those of the `VecNormalize` that a model was trained under, and the file that they are from, if it is another."""
    if stats and no_stats:
        raise SettingError("--stats and --no-stats contradict each other.")
    if no_stats:
        return None, None
    if stats := stats or (normalization.find_beside(file) if "origin" in content else None):
        return normalization.read(stats), stats
    if not content.get("wrapper_statistics"):
        _require_no_statistics(file, content)
    return content.get("wrapper_statistics"), None


def _require_no_statistics(file: Path, content: dict[str, Any]) -> None:
    """An agent without its statistics acts badly, and nothing else would show why."""
    if (was_normalized := tells_of_vec_normalize(content)) is False:
        return
    nearby = next((each for each in sorted(file.parent.glob("*.pkl")) if _holds_statistics(each)), None)
    guess = f" Perhaps they are in {nearby}." if nearby else ""
    cure = f"Name their file with --stats, or go without them with --no-stats.{guess}"
    if was_normalized:
        raise FileError(f"{file} was trained under VecNormalize, and lacks the statistics. {cure}")
    if nearby and "origin" in content:
        raise FileError(f"{file} doesn't tell whether it needs the statistics of a VecNormalize. {cure}")


def _holds_statistics(file: Path) -> bool:
    with contextlib.suppress(PacelineError, OSError):
        return file.stat().st_size <= _LARGEST_STATISTICS and bool(normalization.read(file))
    return False


def open_diagnosis(run_or_file: Path) -> Diagnosis:
    """A run's own file is ahead of its model's copy while it trains."""
    if (run_or_file / diagnosis.FILE).is_file():
        return Diagnosis.read(run_or_file / diagnosis.FILE)
    file = _model_in(run_or_file) if run_or_file.is_dir() else archive.find(run_or_file)
    with archive.reading(file, "model", "checkpoint") as content:
        return Diagnosis.from_state(content["checkups"]["diagnosis"]) if "checkups" in content else Diagnosis()


def plan_for(file: Path, env: str | None, env_kwargs: dict[str, Any]) -> EnvPlan:
    """The env that a model was trained on. `env_kwargs` are laid over its arguments.

    `env` names another one, which gets only `env_kwargs`, and the same wrappers. If the file doesn't
    tell those, an Atari game gets the standard ones.
    """
    env = env_id_for(file, env)
    with archive.reading(file, *WITH_A_POLICY) as content:
        recipe = content.get("env")
        if env is not None:
            is_game = atari.is_atari(env) and "obs_type" not in env_kwargs
            usual = atari.STANDARD if is_game else None
            return EnvPlan(env, env_kwargs, recipes.decode(recipe.get("wrappers")) if recipe else usual)
        if not recipe:
            raise EnvError(f"{file} doesn't say how to make its env. Name one with --env.")
        return EnvPlan.from_file(recipe, env_kwargs)


def wrapper_names(file: Path) -> list[str]:
    """Of those that the model's env was under. This needs none of them imported."""
    with archive.reading(file, *WITH_A_POLICY) as content:
        return [name for each in (content.get("env") or {}).get("wrappers") or [] for name in each]


def env_id_for(file: Path, env: str | None) -> str | None:
    """`env`, except for an old file: then its name or its monitor files may give one, and in a version that is gone."""
    with archive.reading(file, *WITH_A_POLICY) as content:
        if "origin" not in content:
            return env
    named: Any = env or (_successor(file.stem) and file.stem)
    if not named:
        logged = {str(tables.read_monitor_header(each).get("env_id")) for each in file.parent.glob("*monitor.csv")}
        named = logged.pop() if len(logged) == 1 else ""
    if (current := _successor(named)) not in (None, named):
        warnings.warn(f"Gymnasium no longer has {named}, so this is {current}.", stacklevel=1)
    return current or env


def _successor(env_id: str) -> str | None:
    """The id if it is registered, or else a later version of it."""
    if ":" in env_id:  # Gymnasium would import a module
        return None
    if env_id in gym.registry or atari.is_atari(env_id):
        return env_id
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        return None
    newest = find_highest_version(namespace, name)
    return get_env_id(namespace, name, newest) if version is not None and version < (newest or 0) else None
