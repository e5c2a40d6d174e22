import contextlib
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options
from paceline.errors import FileError, SettingError

_SLOWEST = 1e-4


def play(
    source: Annotated[
        Path, typer.Argument(metavar="RUN_FILE_OR_RECORDING", help="A run's folder, a model or policy, or a ttyrec.")
    ],
    env: options.OtherEnv = None,
    env_args: options.EnvArguments = None,
    episodes: Annotated[int, typer.Option(metavar="N", min=1, help="Episodes to play.")] = 5,
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="Of the env, and of stochastic actions.")] = 0,
    stochastic: options.Stochastic = False,
    speed: Annotated[float, typer.Option(metavar="X", help="2 is twice as fast; inf never waits.")] = 1.0,
    stats: options.Stats = None,
    no_stats: options.NoStats = False,
    allow: options.Allowed = None,
) -> None:
    """Watch a trained agent, or replay a ttyrec. Ctrl-C stops."""
    if not speed >= _SLOWEST:
        raise SettingError(f"--speed must be at least {_SLOWEST}, not {speed}.")
    with contextlib.suppress(KeyboardInterrupt):
        if _is_recording(source):
            from paceline.reporting.recording import read_ttyrec, viewing

            viewing.replay(read_ttyrec(source), speed)
        else:
            from paceline.experiments import opening, values, watching

            options.import_modules(allow, env)
            file, policy = opening.open_policy(source, stats, no_stats)
            plan = opening.plan_for(file, env, values.parse_assignments(env_args or []))
            watching.watch(policy, plan, episodes, seed, stochastic, speed)


def _is_recording(source: Path) -> bool:
    if not source.is_file():
        return ".ttyrec" in source.name and not source.is_dir()
    with source.open("rb") as file:
        start = file.read(8)
    if start.startswith((b"GIF87a", b"GIF89a")) or start[4:] == b"ftyp":
        raise FileError(f"{source} is a video. Open it in a browser or a video player.")
    # A damaged model should get the model reader's error.
    return not start.startswith(b"PK\x03\x04") and source.suffix not in (".zip", ".pkl")
