import sys
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options
from paceline.cli.options import count, flag


def train(
    algorithm: Annotated[
        str | None,
        typer.Argument(
            metavar="ALGO", help="a2c, ppo, recurrentppo, maskableppo, trpo, dqn, qrdqn, ddpg, td3, sac, tqc or droq."
        ),
    ] = None,
    env: Annotated[
        str | None, typer.Argument(metavar="ENV", help="A Gymnasium id, such as CartPole-v1 or module:MyEnv-v0.")
    ] = None,
    steps: Annotated[str | None, count("Steps over all envs, such as 1e6. Default: the preset's, or 1e5.")] = None,
    episodes: Annotated[str | None, count("Stop after this many episodes.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Default: a random one, noted in params.json.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: a new one in runs/.")
    ] = None,
    overwrite: Annotated[bool, flag("--overwrite", "Delete the run that is in that folder.")] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="A setting, such as n_envs=8 or policy_kwargs.net_arch=[64,64]. Repeatable.",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings in YAML, TOML or JSON, or from RL Zoo.")
    ] = None,
    env_args: options.EnvArguments = None,
    preset: Annotated[
        bool | None, typer.Option(help="Start from the tuned settings for this env. Default: unless there is --config.")
    ] = None,
    eval_every: Annotated[str | None, count("Evaluate every N steps, and keep the best model.")] = None,
    eval_episodes: Annotated[str, count("Episodes in each evaluation.")] = "10",
    stop_at_return: Annotated[
        float | None, typer.Option(metavar="R", help="Stop when an evaluation reaches R.")
    ] = None,
    patience: Annotated[str | None, count("Stop after N evaluations without a gain.")] = None,
    checkpoint_every: Annotated[str | None, count("Steps between checkpoints. Default: every two minutes.")] = None,
    record_every: Annotated[str | None, count("Record every Nth training episode.")] = None,
    record_format: Annotated[str | None, typer.Option(metavar="F", help="mp4, gif, ttyrec or ttyrec.bz2.")] = None,
    log: Annotated[list[str] | None, typer.Option(metavar="F", help="Log to jsonl or tensorboard too.")] = None,
    workers: Annotated[str | None, count("Step the envs in N processes. For slow envs.")] = None,
    worker_timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long a worker's step may take.")] = 600,
    restart_workers: Annotated[bool, flag("--restart-workers", "Replace a worker that fails, and go on.")] = False,
    allow: options.Allowed = None,
    quiet: options.Quiet = False,
) -> None:
    """Train an agent, and write a run folder."""
    from paceline.errors import SettingError
    from paceline.experiments.configs import Config, read_config
    from paceline.experiments.values import parse_assignments
    from paceline.training import Callback, Evaluator, RunFolder
    from paceline.training.team import launched_ranks

    options.import_modules(allow, env)
    if config:
        base = read_config(config, algorithm, env)
    elif algorithm and env:
        base = Config(algorithm, env, {}, use_preset=True)
    else:
        raise SettingError("Name an algorithm and an env, as in: paceline train ppo CartPole-v1")
    changes, env_kwargs = parse_assignments(settings or []), parse_assignments(env_args or [])
    run = base.run(changes, preset, steps=steps, episodes=episodes, seed=seed, env_kwargs=env_kwargs)
    folder = RunFolder(out or run.unused_folder(), checkpoint_every, log_formats=log or (), overwrite=overwrite)
    callbacks: list[Callback] = []
    if eval_every is not None:
        eval_env = run.plan().for_evaluation().make
        callbacks.append(
            Evaluator(eval_env, eval_every, eval_episodes, stop_at_return=stop_at_return, patience=patience)
        )
    elif stop_at_return is not None or patience is not None:
        raise SettingError("--stop-at-return and --patience need --eval-every.")
    if (record_format and not record_every) or (restart_workers and not workers):
        raise SettingError("--record-format needs --record-every, and --restart-workers needs --workers.")
    if workers and "n_envs" not in run.settings:
        run.settings["n_envs"] = workers
    rank, ranks = launched_ranks()
    agent = run.make_agent(
        None if rank else folder.path,
        workers=workers,
        worker_timeout=worker_timeout,
        restart_workers=restart_workers,
        record_every=record_every,
        record_format=record_format,
    )
    if ranks > 1 and getattr(agent, "distributed", False) is False:
        raise SettingError("Several ranks can only train PPO or A2C together. For separate runs, use paceline sweep.")
    if not (quiet or rank):
        source = (
            " and ".join(filter(None, ["its preset" if run.preset else "", str(config or "")])) or "default settings"
        )
        print(
            f"Training {type(agent).__name__} on {run.env} from {source}, seed {run.seed}, in {folder.path}",
            file=sys.stderr,
        )
    with options.resumable(folder.path):
        run.train(agent, folder, callbacks, show_progress=not quiet)
    options.report_ending(agent, folder.path)
