from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options
from paceline.cli.options import flag
from paceline.errors import FileError

Stats = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="VecNormalize's statistics. Default: those in the file, or beside an old one."),
]
NoStats = Annotated[bool, flag("--no-stats", "Use no statistics of VecNormalize.")]


def convert(
    old: Annotated[Path, typer.Argument(metavar="OLD_FILE", help="A model, replay buffer or VecNormalize pickle.")],
    new: Annotated[Path, typer.Argument(metavar="NEW_FILE", help="Without a suffix, it gets .zip.")],
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="The env to note. Default: from the name or the monitor files.")
    ] = None,
    stats: Stats = None,
    no_stats: NoStats = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a saved setting. Repeatable.")
    ] = None,
    overwrite: Annotated[bool, flag("--overwrite", "Replace NEW_FILE if it exists.")] = False,
    allow: options.Allowed = None,
) -> None:
    """Turn a file of Stable-Baselines into one of Paceline. The old file stays as it is."""
    from paceline import archive
    from paceline.experiments import opening
    from paceline.experiments.values import parse_assignments

    old, new = archive.find(old), archive.destination(new)
    if new.exists() and any(each and each.exists() and new.samefile(each) for each in (old, stats)):
        raise FileError(f"{new} is the old file itself. Give the new one another name.")
    if new.exists() and not overwrite:
        raise FileError(f"{new} exists. Give another name, or add --overwrite.")
    options.import_modules(allow)
    settings = parse_assignments(assignments or [])
    print(f"Wrote {new}: {opening.convert(old, new, env=env, stats=stats, no_stats=no_stats, settings=settings)}.")
