"""What the commands do beyond `load`: they find a model's file, its normalisation statistics and its env."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from paceline import archive
from paceline.envs import atari
from paceline.errors import FileError, SettingError
from paceline.experiments import runs
from paceline.legacy import normalization
from paceline.policies import Policy
from paceline.reporting import tables
from paceline.training import Agent, model_file

_WITH_A_POLICY = ("model", "policy", "checkpoint")


def open_policy(run_or_file: Path, stats: Path | None = None, no_stats: bool = False) -> tuple[Path, Policy]:
    """The file and its policy, which normalises observations itself even if a `VecNormalize` did in training."""
    file = _model_path(run_or_file)
    policy = Policy.load(file)
    with archive.reading(file, *_WITH_A_POLICY) as content:
        statistics, source = _statistics(file, content, stats, no_stats)
        if statistics and statistics["norm_obs"]:
            normalization.move_into(policy, statistics)
            if source and not stats:
                warnings.warn(
                    f"Observations are normalised as in {source}. --no-stats would leave it out.", stacklevel=1
                )
    return file, policy


def _model_path(run_or_file: Path) -> Path:
    """A run of the RL Zoo names its model after its env."""
    if run_or_file.is_dir() and not (run_or_file / "model.zip").exists():
        models = [each for each in run_or_file.iterdir() if each.suffix in (".zip", ".pkl") and _successor(each.stem)]
        if len(models) == 1:
            return models[0]
    return archive.find(runs.model_path(run_or_file))


def _statistics(
    file: Path, content: dict[str, Any], stats: Path | None, no_stats: bool
) -> tuple[normalization.Statistics | None, Path | None]:
    """Also the file that they are from, if it is another."""
    if stats and no_stats:
        raise SettingError("--stats and --no-stats contradict each other.")
    if no_stats:
        return None, None
    if stats is None and "origin" in content:
        stats = normalization.find_beside(file)
        if stats is None and content.get("was_normalized"):
            warnings.warn(
                f"{file} was trained under VecNormalize, but its statistics are not beside it. Without them it "
                "will act badly: give their path with --stats.",
                stacklevel=1,
            )
    return (normalization.read(stats), stats) if stats else (content.get("wrapper_statistics"), None)


def env_id_for(file: Path, env: str | None) -> str | None:
    """`env`, except for an old file: then its name or its monitor files may give one, and in a version that is gone."""
    with archive.reading(file, *_WITH_A_POLICY) as content:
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


def convert(
    old: Path, new: Path, *, env: str | None, stats: Path | None, no_stats: bool, settings: dict[str, Any]
) -> str:
    """Writes a file of ours with what `old` holds, and gives a description of that."""
    with archive.reading(old, *_WITH_A_POLICY, "replay", "normalization") as content:
        if "origin" not in content:
            raise FileError(f"{old} is already a Paceline file.")
        kind = "model" if "algorithm" in content else "policy" if "policy" in content else None
        if kind is None:
            if env or stats or settings:
                raise SettingError(f"--env, --stats and --set are for models, and {old} is none.")
            kind = "replay" if "store" in content else "normalization"
            content = content if kind == "replay" else normalization.read(old)
            archive.write(new, kind, {name: part for name, part in content.items() if name != "origin"})
            return f"a {kind} file"
        agent = model_file.build(Agent, old, content, settings) if kind == "model" else None
        policy = agent.policy if agent else Policy.load(old, **settings)
        statistics, source = _statistics(old, content, stats, no_stats)
        if statistics:
            options = normalization.move_into(policy, statistics)
            if agent:
                agent.settings = dataclasses.replace(agent.settings, normalize=options)
    env = env_id_for(old, env)
    wrappers = [each.describe() for each in runs.plan_for(old, env, {}).wrappers] if env else []
    written = model_file.describe(agent) if agent else {"policy": policy.describe()}
    archive.write(new, kind, written | {"env": env and {"id": env, "kwargs": {}, "wrappers": wrappers}})
    description = f"a {type(agent).__name__} agent" if agent else f"the policy of {content['origin']}, for inference"
    return description + (f" for {env}" if env else "") + (f", which normalises as in {source}" if source else "")
