import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli import messages, options
from paceline.cli.options import count, flag, repeatable
from paceline.errors import SettingError

_FOR_AUTO = ("algorithm", "env", "minutes", "seed", "out", "settings", "env_args", "allow", "quiet")


def train(
    context: typer.Context,
    algorithm: options.Algorithm = None,
    env: options.Env = None,
    steps: options.Steps = None,
    minutes: options.Minutes = None,
    episodes: Annotated[str | None, count("Stop after this many episodes.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Default: a random one, noted in params.json.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: a new one in runs/.")
    ] = None,
    overwrite: Annotated[bool, flag("--overwrite", "Delete the run that is in that folder.")] = False,
    settings: options.Settings = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Settings in YAML, TOML or JSON, or from RL Zoo.")
    ] = None,
    env_args: options.EnvArguments = None,
    preset: options.Preset = None,
    demonstrations: Annotated[
        str | None, typer.Option(metavar="FILE", help="Clone these first: an .npz, a replay, or a Minari dataset's id.")
    ] = None,
    offline: Annotated[
        bool, flag("--offline", "Learn from the demonstrations alone. A step is then an update.")
    ] = False,
    eval_every: Annotated[str | None, count("Evaluate every N steps, or as in 30s, and keep the best model.")] = None,
    eval_episodes: options.EvalEpisodes = "10",
    stop_at_return: Annotated[
        float | None, typer.Option(metavar="R", help="Stop when an evaluation reaches R.")
    ] = None,
    patience: Annotated[str | None, count("Stop after N evaluations without a gain.")] = None,
    checkpoint_every: options.CheckpointEvery = None,
    record_every: Annotated[str | None, count("Record every Nth training episode.")] = None,
    record_format: Annotated[str | None, typer.Option(metavar="F", help="mp4, gif, ttyrec or ttyrec.bz2.")] = None,
    log: Annotated[
        list[str] | None, repeatable("--log", "F", "Also log to jsonl, tensorboard, mlflow or wandb.")
    ] = None,
    workers: Annotated[str | None, count("Step the envs in N processes. For slow envs.")] = None,
    worker_timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long a worker's step may take.")] = 600,
    restart_workers: Annotated[bool, flag("--restart-workers", "Replace a worker that fails, and go on.")] = False,
    allow: options.Allowed = None,
    quiet: options.Quiet = False,
) -> None:
    """Train an agent, and write a run folder.

    \b
    paceline train auto LunarLander-v3 --minutes 1
    paceline train ppo CartPole-v1
    paceline train sac Pendulum-v1 --steps 2e4 --eval-every 2000 --set gamma=0.98
    """
    if algorithm and algorithm.lower() == "auto":
        return _train_automatically(
            context, env, minutes, seed, out, options.read_settings(settings, env_args), allow, quiet
        )

    from paceline.algorithms import ALGORITHMS
    from paceline.experiments.checking import check_before_training
    from paceline.experiments.configs import config_for
    from paceline.experiments.runs import unused_folder
    from paceline.training import Callback, RunFolder
    from paceline.training.callbacks.run_files import files_in_the_way
    from paceline.training.learning.team import launched_ranks

    if eval_every is None and (stop_at_return is not None or patience is not None):
        raise SettingError("--stop-at-return and --patience need --eval-every.")
    if (record_format and not record_every) or (restart_workers and not workers):
        raise SettingError("--record-format needs --record-every, and --restart-workers needs --workers.")
    modules = options.import_modules(allow, env)
    base = config_for(config, algorithm, env)
    run = base.run(
        options.read_settings(settings, env_args) | ({"offline": True} if offline else {}),
        preset,
        steps=steps,
        episodes=episodes,
        minutes=minutes,
        seed=seed,
        env_options={
            "workers": workers,
            "worker_timeout": worker_timeout,
            "restart_workers": restart_workers,
            "record_every": record_every,
            "record_format": record_format,
        },
    )
    if run.settings.get("offline") and not (demonstrations and "offline" in ALGORITHMS[run.algorithm].Settings.kinds()):
        raise SettingError("Learning offline needs --demonstrations, and an off-policy algorithm such as td3 or dqn.")
    out = out or unused_folder(run.algorithm, run.env)
    folder = RunFolder(out, checkpoint_every, log_formats=log or (), overwrite=overwrite)
    callbacks: list[Callback] = []
    if eval_every is not None:
        callbacks = [run.make_evaluator(eval_every, eval_episodes, stop_at_return=stop_at_return, patience=patience)]
    rank, ranks = launched_ranks()
    agent = run.make_agent(None if rank else folder.path)
    if ranks > 1 and getattr(agent, "distributed", False) is False:
        raise SettingError("Several ranks can only train PPO or A2C together. For separate runs, use paceline sweep.")
    if demonstrations:
        files_in_the_way(folder.path, overwrite, [each.lower() for each in log or ()])  # before the wait
        agent.pretrain(demonstrations)
        if not (quiet or rank):
            print(messages.cloning(agent), file=sys.stderr)
    if not (rank or run.settings.get("offline")):
        check_before_training(agent, run.plan(), run.steps)
    if not (quiet or rank):
        start = f"Training {type(agent).__name__} on {run.env} from {base.source_of(run)}"
        print(f"{start}, seed {run.seed}, in {out}", file=sys.stderr)
    with messages.resumable(messages.command("resume", out, allow=modules)):
        run.train(agent, folder, callbacks, show_progress=not quiet)
    messages.report_ending(agent, out, modules)


def _train_automatically(
    context: typer.Context,
    env: str | None,
    minutes: str | None,
    seed: int | None,
    out: Path | None,
    settings: dict[str, Any],
    allow: list[str] | None,
    quiet: bool,
) -> None:
    from paceline.experiments import auto
    from paceline.experiments.runs import unused_folder

    for option in context.command.params:
        source: Any = context.get_parameter_source(option.name or "")
        if option.name not in _FOR_AUTO and source.name != "DEFAULT":
            raise SettingError(
                f"auto takes no {option.opts[0]}. Leave it out, or train from the settings.yml that auto writes."
            )
    if env is None or minutes is None:
        raise SettingError("auto needs an env and --minutes, as in: paceline train auto CartPole-v1 --minutes 1")
    modules, out = options.import_modules(allow, env), out or unused_folder("auto", env)
    with messages.resumable(messages.command("resume", out, allow=modules)):
        auto(env, minutes, out=out, seed=seed, settings=settings, allow=modules, progress_bar=not quiet)
    messages.report_auto_ending(out, modules)
