from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options
from paceline.cli.options import flag, repeatable
from paceline.errors import FileError


def convert(
    old: Annotated[Path, typer.Argument(metavar="OLD_FILE", help="A model, replay buffer or VecNormalize pickle.")],
    new: Annotated[Path, typer.Argument(metavar="NEW_FILE", help="Without a suffix, it gets .zip.")],
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="The env to note. Default: from the name or the monitor files.")
    ] = None,
    stats: options.Stats = None,
    no_stats: options.NoStats = False,
    settings: Annotated[list[str] | None, repeatable("--set", "KEY=VALUE", "Replace a saved setting.")] = None,
    overwrite: Annotated[bool, flag("--overwrite", "Replace NEW_FILE if it exists.")] = False,
    allow: options.Allowed = None,
) -> None:
    """Turn a file of Stable-Baselines into one of Paceline.

    The old file stays as it is.
    """
    from paceline import archive
    from paceline.experiments import converting

    old, new = archive.find(old), archive.destination(new)
    if new.exists() and any(each and each.exists() and new.samefile(each) for each in (old, stats)):
        raise FileError(f"{new} is the old file itself. Give the new one another name.")
    if new.exists() and not overwrite:
        raise FileError(f"{new} exists. Give another name, or add --overwrite.")
    options.import_modules(allow)
    changes = options.read_settings(settings)
    print(f"Wrote {new}: {converting.convert(old, new, env=env, stats=stats, no_stats=no_stats, settings=changes)}.")
