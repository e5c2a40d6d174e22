"""Options and messages that several commands share."""

import contextlib
import importlib
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.errors import SettingError


def count(text: str) -> Any:
    """Taken as text, so that 1e6 is a count too."""
    return typer.Option(metavar="N", help=text)


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


Quiet = Annotated[bool, flag("--quiet", "Show no progress.")]
EnvArguments = Annotated[
    list[str] | None, typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument for the env. Repeatable.")
]
Allowed = Annotated[
    list[str] | None,
    typer.Option("--allow", metavar="MODULE", help="Import a module that defines your env or classes. Repeatable."),
]


def import_modules(names: list[str] | None, env: str | None = None) -> None:
    """With the module of a `module:Env` id. They may be in the current folder, though never ahead of packages."""
    sys.path.append(os.getcwd())
    if env and ":" in env:
        with contextlib.suppress(ImportError, TypeError, ValueError):  # making the env reports it
            importlib.import_module(env.partition(":")[0])
    for name in names or []:
        module = name.removesuffix(".py")
        try:
            importlib.import_module(module)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            if isinstance(error, ModuleNotFoundError) or not module.replace(".", "_").isidentifier():
                raise SettingError(f"--allow {name} failed: {error}. Give a module's name, as for import.") from None
            raise


@contextlib.contextmanager
def resumable(run: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        print(f"Interrupted. To go on: paceline resume {shlex.quote(str(run))}", file=sys.stderr)
        raise typer.Exit(int(getattr(stop, "code", 130) or 0)) from None


def report_ending(agent: Any, run: Path) -> None:
    if agent.team.rank:
        return
    if not agent.n_updates:
        print("warning: the budget ended before the first update, so the agent is untrained.", file=sys.stderr)
    early = f", because {agent.stop_reason}" if agent.stop_reason else ""
    print(f"Finished after {agent.num_timesteps:,} steps{early}. Next: paceline evaluate {shlex.quote(str(run))}")
