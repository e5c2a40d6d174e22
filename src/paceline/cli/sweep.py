import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import messages, options
from paceline.cli.options import count, repeatable
from paceline.cli.studying import StudyOptions, with_study_options
from paceline.errors import SettingError


@with_study_options
def sweep(
    shared: StudyOptions,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new one, or that of a sweep to go on with.")],
    seeds: Annotated[str, count("Runs of each combination.")],
    algorithms: Annotated[list[str] | None, typer.Argument(metavar="ALGO", help="Such as ppo a2c.")] = None,
    envs: Annotated[list[str] | None, typer.Option("--env", metavar="ENV...", help="Gymnasium ids.")] = None,
    vary: Annotated[
        list[str] | None, repeatable("--vary", "KEY=A,B", "Values to try, such as policy_kwargs.net_arch=[64],[64,64].")
    ] = None,
    configs: Annotated[list[Path] | None, repeatable("--config", "FILE", "A settings file to try.")] = None,
    minutes: options.Minutes = None,
    eval_every: Annotated[
        str | None, count("Steps between evaluations, or as in 30s. Default: a tenth of the run.")
    ] = None,
    eval_episodes: options.EvalEpisodes = "10",
) -> None:
    """Train every combination of algorithms, envs, settings and seeds.

    After an interruption, the same command goes on with what is left.

    \b
    paceline sweep ppo a2c --env CartPole-v1 Acrobot-v1 --seeds 10 --out study
    """
    from paceline.experiments import studies
    from paceline.experiments.studies import spelling

    # An option takes one word, so the second of `--env A B` arrives among the algorithms.
    further = [word for word in algorithms or [] if re.search(r"-v\d+$|[:/]", word)]
    envs = [*(envs or []), *further]
    modules = options.import_modules(shared.allow, *envs)
    with messages.resumable(), _hinting_at_vary(shared.settings or []):
        results = studies.sweep(
            [word for word in algorithms or [] if word not in further],
            envs,
            out=out,
            vary=spelling.assignments(vary or []),
            configs=configs or [],
            minutes=minutes,
            eval_every=eval_every,
            eval_episodes=eval_episodes,
            **shared.arguments(seeds, modules),
        )
    for (env, label), cell in itertools.groupby(results, lambda each: (each.env, each.label)):
        print(f"{env}, {label}: {messages.summary(list(cell))}")
    print(f"Next: {messages.command('report', out)}")
    messages.exit_if_failed(results)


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
