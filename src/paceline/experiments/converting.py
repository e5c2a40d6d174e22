"""A file of Stable-Baselines, written again as one of Paceline."""

import dataclasses
from pathlib import Path
from typing import Any

from paceline import archive
from paceline.common.legacy import normalization
from paceline.errors import FileError, SettingError
from paceline.experiments import opening
from paceline.policies import Policy
from paceline.policies.export.wrapper_statistics import move_into
from paceline.policies.policy import describe_policy
from paceline.training import Agent, model_file


def convert(
    old: Path, new: Path, *, env: str | None, stats: Path | None, no_stats: bool, settings: dict[str, Any]
) -> str:
    """Writes a file of ours with what `old` holds, and gives a description of that."""
    with archive.reading(old, *opening.WITH_A_POLICY, "replay", "normalization") as content:
        if "origin" not in content:
            raise FileError(f"{old} is already a Paceline file.")
        kind = "model" if "algorithm" in content else "policy" if "policy" in content else None
        if kind is None:
            if env or stats or settings:
                raise SettingError(f"--env, --stats and --set are for models, and {old} is none.")
            kind = "replay" if "store" in content else "normalization"
            content = content if kind == "replay" else normalization.read(old)
            archive.write(new, kind, {name: part for name, part in content.items() if name != "origin"})
            return f"a {kind} file"
        agent = model_file.build(Agent, Agent, old, content, settings) if kind == "model" else None
        policy = agent.policy if agent else Policy.load(old, **settings)
        statistics, source = opening.statistics_for(old, content, stats, no_stats)
        if statistics:
            options = move_into(policy, statistics)
            if agent:
                agent.settings = dataclasses.replace(agent.settings, normalize=options)
    env = opening.env_id_for(old, env)
    wrappers = [each.describe() for each in opening.plan_for(old, env, {}).wrappers] if env else []
    written = model_file.describe(agent) if agent else {"policy": describe_policy(policy)}
    archive.write(new, kind, written | {"env": env and {"id": env, "kwargs": {}, "wrappers": wrappers}})
    description = f"a {type(agent).__name__} agent" if agent else f"the policy of {content['origin']}, for inference"
    return description + (f" for {env}" if env else "") + (f", which normalises as in {source}" if source else "")
