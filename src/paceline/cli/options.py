"""Options that several commands share, and their reading."""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.errors import SettingError


def count(text: str) -> Any:
    """Taken as text, so that 1e6 is a count too."""
    return typer.Option(metavar="N", help=text)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def repeatable(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=f"{text} Repeatable.")


Algorithm = Annotated[
    str | None,
    typer.Argument(
        metavar="ALGO",
        help="a2c, ppo, recurrentppo, maskableppo, trpo, dqn, qrdqn, pqn, "
        "ddpg, td3, td7, sac, tqc, droq or crossq. For train, also auto.",
    ),
]
Env = Annotated[
    str | None,
    typer.Argument(
        metavar="ENV",
        help="An id, such as CartPole-v1, my_module:MyEnv-v0 or classic/connect_four-v3, or my_module:function.",
    ),
]
Steps = Annotated[str | None, count("Steps over all envs, such as 1e6. Default: the preset's, or 1e5.")]
Minutes = Annotated[str | None, typer.Option(metavar="M", help="Train for this long. Schedules follow the time.")]
Settings = Annotated[
    list[str] | None, repeatable("--set", "KEY=VALUE", "A setting, such as n_envs=8 or policy_kwargs.net_arch=[64,64].")
]
EnvArguments = Annotated[list[str] | None, repeatable("--env-arg", "KEY=VALUE", "An argument for the env.")]
Preset = Annotated[
    bool | None, typer.Option(help="Start from the env's tuned settings, if any. Default: unless there is --config.")
]
EvalEpisodes = Annotated[str, count("Episodes in each evaluation.")]
CheckpointEvery = Annotated[str | None, count("Steps between checkpoints. Default: every two minutes.")]
Allowed = Annotated[
    list[str] | None, repeatable("--allow", "MODULE", "Import a module that defines your env or classes.")
]
Quiet = Annotated[bool, flag("--quiet", "Show no progress.")]

Source = Annotated[
    Path, typer.Argument(metavar="RUN_OR_FILE", help="A model or policy file, or a run's folder for its model.zip.")
]
OtherEnv = Annotated[str | None, typer.Option("--env", metavar="ID", help="Default: the env that it was trained on.")]
Stochastic = Annotated[bool, flag("--stochastic", "Sample actions, as in training.")]
Stats = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="VecNormalize's statistics. Default: those in the file, or beside an old one."),
]
NoStats = Annotated[bool, flag("--no-stats", "Use no statistics of VecNormalize.")]


def read_settings(settings: list[str] | None, env_args: list[str] | None = None) -> dict[str, Any]:
    """What `--set` and `--env-arg` say, as a settings file would hold it."""
    from paceline.experiments import values

    of_the_env = {"env_kwargs": values.parse_assignments(env_args)} if env_args else {}
    return values.merge(values.by_full_key(values.parse_assignments(settings or [])), of_the_env)


def import_modules(allow: list[str] | None, *envs: str | None) -> list[str]:
    """Those of `--allow` and of `module:Env` ids. They may be in the current folder, though never ahead of packages."""
    from paceline.envs import ids

    sys.path.append(os.getcwd())
    allowed = [_import(name) for name in allow or []]
    of_envs = [env.partition(":")[0] for env in envs if env and ":" in env]
    for module in of_envs:
        with contextlib.suppress(ImportError, TypeError, ValueError):  # making the env reports it
            importlib.import_module(module)
    ids.ALLOWED.update(allowed + of_envs)
    return list(dict.fromkeys(allowed + of_envs))


def _import(name: str) -> str:
    module = ".".join(Path(name.removesuffix(".py")).parts)
    problem = "it is no module's name"
    try:
        if all(module.split(".")) and not Path(name).is_absolute():
            return importlib.import_module(module).__name__
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise SettingError(f"--allow {name} failed, because it imports {error.name}, which is missing.") from None
        problem = "there is no such module"
    raise SettingError(f"--allow {name} failed: {problem}. Name one that is installed, or below the current folder.")
