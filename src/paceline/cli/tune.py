from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import messages, options
from paceline.cli.options import count, repeatable
from paceline.cli.studying import StudyOptions, with_study_options


@with_study_options
def tune(
    shared: StudyOptions,
    algorithm: options.Algorithm = None,
    env: options.Env = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="New, or a study's to go on. Default: runs/tune-ALGO-ENV.")
    ] = None,
    trials: Annotated[str, count("Trials in all, with those that the folder has.")] = "30",
    seeds: Annotated[str, count("Runs in each trial.")] = "2",
    finalists: Annotated[str, count("The best trials, of which further seeds pick the winner.")] = "3",
    confirm: Annotated[str, count("Further seeds for each finalist, and fresh ones for the winner.")] = "5",
    search: Annotated[
        list[str] | None, repeatable("--search", "KEY=RANGE", "Such as 'tau=log(1e-3,0.1)' or use_sde=true,false.")
    ] = None,
    space: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A search space in place of the algorithm's own.")
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The settings that aren't searched.")] = None,
    prune: Annotated[bool, typer.Option(help="End trials that fall behind.")] = True,
    eval_every: Annotated[str | None, count("Steps between evaluations. Default: a quarter of the run.")] = None,
    eval_episodes: options.EvalEpisodes = "20",
) -> None:
    """Search for good settings, and confirm the best on fresh seeds.

    After an interruption, the same command goes on with what is left.

    \b
    paceline tune ppo Pendulum-v1 --trials 30 --search 'n_epochs=int(3,10)'
    """
    from paceline.experiments import configs, studies
    from paceline.experiments.studies import grids, spelling

    modules = options.import_modules(shared.allow, env)
    if out is None:
        base = configs.config_for(config, algorithm, env)
        out = Path("runs", grids.slug(f"tune-{base.algorithm}-{base.env.rpartition(':')[2]}"))
    with messages.resumable():
        tuned = studies.tune(
            algorithm,
            env,
            out=out,
            trials=trials,
            finalists=finalists,
            confirm=confirm,
            space=space,
            search=spelling.assignments(search or []),
            config=config,
            prune=prune,
            eval_every=eval_every,
            eval_episodes=eval_episodes,
            **shared.arguments(seeds, modules),
        )
    print(f"Trial {tuned.trial} won:")
    for key, value in tuned.settings.items():
        print(f"  {key}={spelling.text(value)}")
    if tuned.confirmation:
        scores = ", ".join("failed" if each.score is None else f"{each.score:.1f}" for each in tuned.confirmation)
        print(f"On fresh seeds: {scores}. {messages.summary(tuned.confirmation)}")
    print(f"Next: {messages.command('train', '--config', out / tuned.file.name, allow=modules)}")
    messages.exit_if_failed(tuned.confirmation)
