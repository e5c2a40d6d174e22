from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli import messages, options


def resume(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")],
    steps: Annotated[str | None, options.count("A new total of steps, counted from the start of the run.")] = None,
    grow: Annotated[bool, options.flag("--grow", "Add a level to a fractal network first.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as cpu or cuda. Default: the run's own.")
    ] = None,
    allow: options.Allowed = None,
    quiet: options.Quiet = False,
) -> None:
    """Continue a run from its newest checkpoint."""
    from paceline import experiments

    modules = options.import_modules(allow)
    changes: dict[str, Any] = {"device": device} if device else {}
    with messages.resumable(messages.command("resume", run, allow=modules)):
        agent = experiments.resume(run, total_timesteps=steps, progress_bar=not quiet, grow=grow, **changes)
    messages.report_ending(agent, run, modules)
