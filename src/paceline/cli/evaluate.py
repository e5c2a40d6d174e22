import json
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options


def evaluate(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_FILE", help="A run's folder, or a model or policy file.")],
    env: Annotated[str | None, typer.Option(metavar="ID", help="Default: the env that it was trained on.")] = None,
    env_args: options.EnvArguments = None,
    episodes: Annotated[str, typer.Option(metavar="N", help="Episodes to play.")] = "100",
    seed: Annotated[int, typer.Option(metavar="S", min=0, help="Of the env, and of stochastic actions.")] = 0,
    stochastic: Annotated[bool, typer.Option("--stochastic", help="Sample actions, as in training.")] = False,
    max_episode_steps: Annotated[str, typer.Option(metavar="N", help="End any episode at this length.")] = "1e5",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    allow: options.Allowed = None,
) -> None:
    """Measure a trained agent's return on fresh episodes."""
    from paceline import training
    from paceline.experiments import runs
    from paceline.experiments.values import parse_assignments
    from paceline.policies import Policy

    options.import_modules([*(allow or []), *([env.partition(":")[0]] if env and ":" in env else [])])
    file = runs.model_path(source)
    policy = Policy.load(file)
    envs = runs.env_for(file, env, parse_assignments(env_args or []))
    try:
        limits = {"episodes": episodes, "max_episode_steps": max_episode_steps}
        result = training.evaluate(policy, envs, deterministic=not stochastic, seed=seed, **limits)  # type: ignore[arg-type]
    finally:
        envs.close()
    conditions = {"env": envs.name, "seed": seed, "deterministic": not stochastic}
    print(json.dumps(result.summary() | conditions) if as_json else f"{envs.name}: {result}")
