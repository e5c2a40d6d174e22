import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options, studying
from paceline.cli.options import count
from paceline.errors import SettingError


def sweep(
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new one, or that of a sweep to go on with.")],
    seeds: Annotated[str, count("Runs of each combination.")],
    algorithms: Annotated[list[str] | None, typer.Argument(metavar="ALGO...", help="Such as ppo a2c.")] = None,
    envs: Annotated[list[str] | None, typer.Option("--env", metavar="ENV...", help="Gymnasium ids.")] = None,
    steps: studying.Steps = None,
    first_seed: studying.FirstSeed = 0,
    settings: studying.Fixed = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to try, such as policy_kwargs.net_arch=[64],[64,64]. Repeatable."),
    ] = None,
    configs: Annotated[
        list[Path] | None, typer.Option("--config", metavar="FILE", help="A settings file to try. Repeatable.")
    ] = None,
    env_args: options.EnvArguments = None,
    preset: studying.Preset = None,
    eval_every: Annotated[str | None, count("Steps between evaluations. Default: a tenth of the run.")] = None,
    eval_episodes: studying.EvalEpisodes = "10",
    checkpoint_every: studying.CheckpointEvery = None,
    processes: studying.Processes = None,
    threads: studying.Threads = 1,
    scheduler: studying.Scheduler = None,
    allow: options.Allowed = None,
    quiet: options.Quiet = False,
) -> None:
    """Train every combination of algorithms, envs, settings and seeds."""
    from paceline.experiments import studies
    from paceline.experiments.studies import grids, spelling

    # An option takes one word, so the second of `--env A B` arrives among the algorithms.
    further = [word for word in algorithms or [] if re.search(r"-v\d+$|[:/]", word)]
    envs = [*(envs or []), *further]
    modules = studying.import_all(allow, envs)
    with studying.resumable(), _hinting_at_vary(settings or []):
        results = studies.sweep(
            [word for word in algorithms or [] if word not in further],
            envs,
            seeds=grids.seeds_from(seeds, first_seed),
            out=out,
            steps=steps,
            settings=studying.fixed_settings(settings, env_args),
            vary=spelling.assignments(vary or []),
            configs=configs or [],
            preset=preset,
            eval_every=eval_every,
            eval_episodes=eval_episodes,
            checkpoint_every=checkpoint_every,
            processes=processes,
            threads=threads,
            scheduler=scheduler,
            allow=modules,
            progress_bar=not quiet,
        )
    for (env, label), cell in itertools.groupby(results, lambda each: (each.env, each.label)):
        print(f"{env}, {label}: {studying.summary(list(cell))}")
    print(f"Next: paceline report {shlex.quote(str(out))}")
    studying.exit_if_failed(results)


@contextlib.contextmanager
def _hinting_at_vary(settings: list[str]) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        for each in settings:
            key, _, value = each.partition("=")
            if "," in value and str(error).startswith(f"{key} must be"):
                raise SettingError(f"{error} To try each value, use --vary {key}={value.strip('[]')}.") from None
        raise
