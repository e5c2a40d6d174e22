import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options


def train(
    algorithm: Annotated[
        str, typer.Argument(metavar="ALGO", help="a2c, ppo, trpo, dqn, qrdqn, ddpg, td3, sac, tqc or droq.")
    ],
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, such as CartPole-v1 or module:MyEnv-v0.")],
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="Steps over all envs, such as 1e6. Default: the preset's, or 1e5.")
    ] = None,
    episodes: Annotated[str | None, typer.Option(metavar="N", help="Stop after this many episodes.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Default: a random one, noted in params.json.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: a new one in runs/.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="A setting, such as n_envs=8 or policy_kwargs.net_arch=[64,64]. Repeatable.",
        ),
    ] = None,
    env_args: options.EnvArguments = None,
    preset: Annotated[bool, typer.Option(help="Start from the tuned settings for this env, if there are any.")] = True,
    allow: options.Allowed = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show no progress.")] = False,
) -> None:
    """Train an agent, and write its model and logs to a run folder."""
    from paceline.experiments.runs import Run
    from paceline.experiments.values import parse_assignments

    options.import_modules(allow)
    changes, env_kwargs = parse_assignments(settings or []), parse_assignments(env_args or [])
    run = Run(algorithm, env, steps, episodes, seed, changes, env_kwargs, preset)
    agent = run.make_agent()
    folder = run.new_folder(out)
    if not quiet:
        source = "its preset" if run.preset else "default settings"
        print(f"Training {type(agent).__name__} on {env} from {source}, seed {run.seed}, in {folder}", file=sys.stderr)
    try:
        run.train(agent, folder, show_progress=not quiet)
    except KeyboardInterrupt:
        print(f"Interrupted after {agent.num_timesteps:,} steps. The model so far is in {folder}.", file=sys.stderr)
        raise typer.Exit(130) from None
    finally:
        agent.sampler.envs.close()
    if not agent.n_updates:
        print("warning: the budget ended before the first update, so the agent is untrained.", file=sys.stderr)
    print(f"Saved {folder / 'model.zip'}. Next: paceline evaluate {shlex.quote(str(folder))}")
