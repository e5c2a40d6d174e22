import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from paceline.errors import MissingFileError, SettingError

PASSES_ARGUMENTS_ON = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def run(
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT | -m MODULE [ARGS]...", show_default=False)],
) -> None:
    """Run a program written for Stable-Baselines3 on Paceline, unchanged.

    \b
    paceline run train.py --seed 0
    paceline run -m rl_zoo3.train --algo ppo --env CartPole-v1
    """
    from paceline.common.patching import environment_for

    first = program[0]
    if program == ["-m"] or (first.startswith("-") and first != "-m"):
        raise SettingError(f"paceline run takes a script, or -m and a module, not {first} there.")
    if first != "-m" and not Path(first).exists():
        raise MissingFileError(f"There is no script {first}. For a module, write: paceline run -m {first}")
    folder = Path.cwd() if first == "-m" else Path(first) if Path(first).is_dir() else Path(first).resolve().parent
    # Python itself takes over, so that signals, tracebacks and the exit code are exactly the program's.
    os.execve(sys.executable, [sys.executable, *program], environment_for(folder))
