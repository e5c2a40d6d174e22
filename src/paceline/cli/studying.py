"""The options that `sweep` and `tune` share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from paceline.cli import options


@dataclass
class StudyOptions:
    steps: options.Steps = None
    first_seed: Annotated[int, typer.Option(metavar="S", help="The seeds count up from this one.")] = 0
    settings: options.Settings = None
    env_args: options.EnvArguments = None
    preset: options.Preset = None
    checkpoint_every: options.CheckpointEvery = None
    processes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Runs at a time. Default: enough for all cores. 0 trains in this one."),
    ] = None
    threads: Annotated[int, typer.Option(metavar="N", help="Threads for each run.")] = 1
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")
    ] = None
    allow: options.Allowed = None
    quiet: options.Quiet = False

    def arguments(self, seeds: str, modules: list[str]) -> dict[str, Any]:
        """As `paceline.sweep` and `paceline.tune` take them."""
        from paceline.experiments.studies.grids import seeds_from

        as_they_are = "steps", "preset", "checkpoint_every", "processes", "threads", "scheduler"
        return {name: getattr(self, name) for name in as_they_are} | {
            "seeds": seeds_from(seeds, self.first_seed),
            "settings": options.read_settings(self.settings, self.env_args),
            "allow": modules,
            "progress_bar": not self.quiet,
        }


def with_study_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `StudyOptions` as options, and hands them to the command as its first argument."""
    _, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(StudyOptions).parameters

    @functools.wraps(command)
    def joined(**given: Any) -> None:
        command(StudyOptions(**{name: given.pop(name) for name in shared}), **given)

    joined.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return joined
