import contextlib
import itertools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.cli import options
from paceline.cli.convert import NoStats, Stats
from paceline.cli.options import count, flag


def evaluate(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_FILE", help="A run's folder, or a model or policy file.")],
    env: Annotated[str | None, typer.Option(metavar="ID", help="Default: the env that it was trained on.")] = None,
    env_args: options.EnvArguments = None,
    variants: Annotated[
        list[str] | None,
        typer.Option("--variant", metavar="NAME", help="default, stochastic, or one of the policy's own. Repeatable."),
    ] = None,
    episodes: Annotated[str, count("Episodes to play, for each variant.")] = "100",
    seed: Annotated[
        int | None, typer.Option(metavar="S", min=0, help="Default: 0, or with --out the first not used there yet.")
    ] = None,
    stochastic: Annotated[bool, flag("--stochastic", "Sample actions, as in training.")] = False,
    max_episode_steps: Annotated[str, count("End any episode at this length.")] = "1e5",
    render: Annotated[bool, flag("--render", "Show the episodes in a window.")] = False,
    as_json: Annotated[bool, flag("--json", "Print one JSON object.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Add each episode to results.csv there.")] = None,
    overwrite: Annotated[bool, flag("--overwrite", "Replace the earlier results of the same condition.")] = False,
    stats: Stats = None,
    no_stats: NoStats = False,
    allow: options.Allowed = None,
) -> None:
    """Measure a trained agent's return on fresh episodes."""
    from paceline import training
    from paceline.experiments import opening, runs
    from paceline.experiments.results import Condition, Results
    from paceline.experiments.values import parse_assignments

    options.import_modules(allow, env)
    env_kwargs, names = parse_assignments(env_args or []), list(dict.fromkeys(variants or ["default"]))
    file, policy = opening.open_policy(source, stats, no_stats)
    env = opening.env_id_for(file, env)
    known = {name: policy if name in ("default", "stochastic") else policy.variant(name) for name in names}

    summaries: dict[str, dict[str, Any]] = {}
    with contextlib.ExitStack() as stack:
        envs = runs.env_for(file, env, env_kwargs | ({"render_mode": "human"} if render else {}))
        stack.callback(envs.close)
        results = stack.enter_context(Results(out)) if out else None
        for name in names:
            deterministic = not stochastic and name != "stochastic"
            condition = Condition(runs.model_label(file, policy), envs.name, env_kwargs, name, deterministic)
            used = results.seeds(condition) if results and not overwrite else set()
            its_seed = next(each for each in itertools.count() if each not in used) if seed is None else seed
            limits: dict[str, Any] = {"episodes": episodes, "max_episode_steps": max_episode_steps}
            result = training.evaluate(known[name], envs, deterministic=deterministic, seed=its_seed, **limits)
            if results:
                results.add(condition, its_seed, result, overwrite)
            summaries[name] = result.summary() | {"env": envs.name, "seed": its_seed, "deterministic": deterministic}
            if not as_json:
                print(f"{envs.name}{'' if name == 'default' else f', {name}'}: {result}")
    if as_json:
        print(json.dumps(summaries[names[0]] | ({"variants": summaries} if variants else {})))
