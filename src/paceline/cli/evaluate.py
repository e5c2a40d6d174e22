import json
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli import options
from paceline.cli.options import count, flag, repeatable


def evaluate(
    source: options.Source,
    env: options.OtherEnv = None,
    env_args: options.EnvArguments = None,
    against: Annotated[
        str | None, typer.Option(metavar="B", help="In a game, play a match against a run, a file or random.")
    ] = None,
    variants: Annotated[
        list[str] | None, repeatable("--variant", "NAME", "default, stochastic, or one of the policy's own.")
    ] = None,
    episodes: Annotated[str, count("Episodes to play, for each variant.")] = "100",
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Default: 0, or with --out the first not used there yet.")
    ] = None,
    stochastic: options.Stochastic = False,
    max_episode_steps: Annotated[str, count("End any episode at this length.")] = "1e5",
    render: Annotated[bool, flag("--render", "Show the episodes in a window.")] = False,
    as_json: Annotated[bool, flag("--json", "Print one JSON object.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Add each episode to results.csv there.")] = None,
    overwrite: Annotated[bool, flag("--overwrite", "Replace the earlier results of the same condition.")] = False,
    stats: options.Stats = None,
    no_stats: options.NoStats = False,
    allow: options.Allowed = None,
) -> None:
    """Measure a trained agent's return on fresh episodes."""
    from paceline.experiments import opening, scoring, values

    options.import_modules(allow, env)
    scores = scoring.score(
        *opening.open_policy(source, stats, no_stats),
        variants or ["default"],
        env=env,
        env_kwargs=values.parse_assignments(env_args or []),
        stochastic=stochastic,
        render=render,
        seed=seed,
        out=out,
        overwrite=overwrite,
        against=against,
        episodes=episodes,
        max_episode_steps=max_episode_steps,
    )
    if as_json:
        summaries = {each.condition.variant: each.summary() for each in scores}
        print(json.dumps(next(iter(summaries.values())) | ({"variants": summaries} if variants else {})))
        return
    for condition, _, evaluation, rival in scores:
        variant = "" if condition.variant == "default" else f", {condition.variant}"
        print(f"{condition.env}{variant}{f', against {rival}' if rival else ''}: {evaluation}")
