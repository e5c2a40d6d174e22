"""Options and messages that `sweep` and `tune` share."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from paceline.cli import options
from paceline.cli.options import count

Steps = Annotated[str | None, count("Steps of each run, such as 1e6. Default: the preset's, or 1e5.")]
FirstSeed = Annotated[int, typer.Option(metavar="S", help="The seeds count up from this one.")]
Fixed = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting for every run. Repeatable.")
]
Preset = Annotated[
    bool | None, typer.Option(help="Start from the tuned settings for the env. Default: unless there is --config.")
]
EvalEpisodes = Annotated[str, count("Episodes in each evaluation.")]
CheckpointEvery = Annotated[str | None, count("Steps between checkpoints. Default: every two minutes.")]
Processes = Annotated[
    int | None, typer.Option(metavar="N", help="Runs at a time. Default: enough for all cores. 0 trains in this one.")
]
Threads = Annotated[int, typer.Option(metavar="N", help="Threads for each run.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Train on this Dask scheduler's workers.")]


def import_all(allow: list[str] | None, envs: list[str]) -> list[str]:
    """Gives the modules that workers must import too."""
    options.import_modules(allow)
    for env in envs:
        options.import_modules([], env)
    return [name.removesuffix(".py") for name in allow or []] + [env.split(":")[0] for env in envs if ":" in env]


def fixed_settings(settings: list[str] | None, env_args: list[str] | None) -> dict[str, Any]:
    from paceline.experiments.values import merge, parse_assignments

    return merge(parse_assignments(settings or []), {"env_kwargs": parse_assignments(env_args)} if env_args else {})


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:
        print("Interrupted. To go on, run the same command again.", file=sys.stderr)
        raise typer.Exit(int(getattr(stop, "code", 130) or 0)) from None


def summary(results: list[Any]) -> str:
    from paceline.reporting import comparison
    from paceline.reporting.report.text import counted

    scores = [each.score for each in results if each.score is not None]
    failures = f", and {len(results) - len(scores)} failed" if len(scores) < len(results) else ""
    if not scores:
        return "every run failed"
    value, low, high = comparison.interquartile_mean([scores])
    spread = (
        f"95% interval {low:.1f} to {high:.1f}" if len(scores) >= comparison.MIN_SEEDS else "too few for an interval"
    )
    return f"IQM return {value:.1f} over {counted(len(scores), 'seed')} ({spread}){failures}"


def exit_if_failed(results: list[Any]) -> None:
    if failed := [each for each in results if each.error is not None]:
        for each in failed:
            print(f"error: {each.folder}: {each.error}", file=sys.stderr)
        raise typer.Exit(1)
