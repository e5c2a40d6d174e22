import shlex
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options, studying
from paceline.cli.options import count


def tune(
    algorithm: Annotated[str | None, typer.Argument(metavar="ALGO", help="Such as ppo.")] = None,
    env: Annotated[str | None, typer.Argument(metavar="ENV", help="A Gymnasium id.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="New, or a study's to go on. Default: runs/tune-ALGO-ENV.")
    ] = None,
    trials: Annotated[str, count("Trials in all, with those that the folder has.")] = "30",
    seeds: Annotated[str, count("Runs in each trial.")] = "2",
    finalists: Annotated[str, count("The best trials, of which further seeds pick the winner.")] = "3",
    confirm: Annotated[str, count("Further seeds for each finalist, and fresh ones for the winner.")] = "5",
    steps: studying.Steps = None,
    first_seed: studying.FirstSeed = 0,
    search: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=RANGE", help="Such as learning_rate=log(1e-5,1e-2) or use_sde=true,false. Repeatable."
        ),
    ] = None,
    space: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A search space in place of the algorithm's own.")
    ] = None,
    settings: studying.Fixed = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The settings that aren't searched.")] = None,
    env_args: options.EnvArguments = None,
    preset: studying.Preset = None,
    prune: Annotated[bool, typer.Option(help="End trials that fall behind.")] = True,
    eval_every: Annotated[str | None, count("Steps between evaluations. Default: a quarter of the run.")] = None,
    eval_episodes: studying.EvalEpisodes = "20",
    checkpoint_every: studying.CheckpointEvery = None,
    processes: studying.Processes = None,
    threads: studying.Threads = 1,
    scheduler: studying.Scheduler = None,
    allow: options.Allowed = None,
    quiet: options.Quiet = False,
) -> None:
    """Search for good settings, and confirm the best on fresh seeds."""
    from paceline.experiments import runs, studies
    from paceline.experiments.studies import grids, spelling

    modules = studying.import_all(allow, [env] if env else [])
    if out is None:
        base = grids.base_config(config, algorithm, env)
        out = Path("runs", grids.slug(f"tune-{runs.algorithm_named(base.algorithm)}-{base.env}"))
    with studying.resumable():
        tuned = studies.tune(
            algorithm,
            env,
            out=out,
            trials=trials,
            seeds=grids.seeds_from(seeds, first_seed),
            finalists=finalists,
            confirm=confirm,
            steps=steps,
            space=space,
            search=spelling.assignments(search or []),
            settings=studying.fixed_settings(settings, env_args),
            config=config,
            preset=preset,
            prune=prune,
            eval_every=eval_every,
            eval_episodes=eval_episodes,
            checkpoint_every=checkpoint_every,
            processes=processes,
            threads=threads,
            scheduler=scheduler,
            allow=modules,
            progress_bar=not quiet,
        )
    print(f"Trial {tuned.trial} won:")
    for key, value in tuned.settings.items():
        print(f"  {key}={spelling.text(value)}")
    if tuned.confirmation:
        scores = ", ".join("failed" if each.score is None else f"{each.score:.1f}" for each in tuned.confirmation)
        print(f"On fresh seeds: {scores}. {studying.summary(tuned.confirmation)}")
    imports = [word for module in modules for word in ("--allow", module)]
    print(f"Next: {shlex.join(['paceline', 'train', '--config', str(out / tuned.file.name), *imports])}")
    studying.exit_if_failed(tuned.confirmation)
