from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli import messages, options
from paceline.errors import SettingError


def resume(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")],
    steps: Annotated[str | None, options.count("A new total of steps, counted from the start of the run.")] = None,
    minutes: Annotated[str | None, typer.Option(metavar="M", help="A new total of minutes, counted likewise.")] = None,
    grow: Annotated[bool, options.flag("--grow", "Add a level to a fractal network first.")] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as cpu or cuda. Default: the run's own.")
    ] = None,
    allow: options.Allowed = None,
    quiet: options.Quiet = False,
) -> None:
    """Continue a run from its newest checkpoint."""
    from paceline import experiments
    from paceline.experiments.automatic import contest
    from paceline.training.kinds import DURATION
    from paceline.training.settings import convert

    modules = options.import_modules(allow)
    if contest.holds_auto(run):
        if steps or minutes or grow or device:
            raise SettingError(
                f"A run of auto only goes on as it was planned. To change one, resume a run in {run / 'candidates'}."
            )
        with messages.resumable(messages.command("resume", run, allow=modules)):
            contest.go_on(run, modules, not quiet)
        return messages.report_auto_ending(run, modules)
    changes: dict[str, Any] = {"device": device} if device else {}
    changes["total_seconds"] = None if minutes is None else 60 * convert("minutes", minutes, DURATION)
    with messages.resumable(messages.command("resume", run, allow=modules)):
        agent = experiments.resume(run, total_timesteps=steps, progress_bar=not quiet, grow=grow, **changes)
    messages.report_ending(agent, run, modules)
