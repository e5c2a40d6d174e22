from typing import Annotated

import typer

from paceline.cli import options


def check(
    env: Annotated[
        str, typer.Argument(metavar="ENV", help="A Gymnasium id, such as CartPole-v1 or my_module:MyEnv-v0.")
    ],
    env_args: options.EnvArguments = None,
    allow: options.Allowed = None,
) -> None:
    """Look for mistakes in an env, time its step, try to compile it, and play it at random."""
    from paceline.experiments import checking

    options.import_modules(allow, env)
    print(report := checking.examine_env(env, **options.read_settings(None, env_args).get("env_kwargs", {})))
    if report.mistakes:
        raise typer.Exit(1)
