"""A run's `params.json`: its settings, networks and library versions, for people and for reports."""

import json
import math
import re
from pathlib import Path
from typing import Any

from torch import nn

from paceline import archive
from paceline.training.callbacks.checkpoints import versions
from paceline.training.parts import AgentLike, parts_of

_FORMAT_VERSION = 1


def write_params(path: Path, agent: AgentLike, run_options: dict[str, Any]) -> None:
    parts = parts_of(agent)
    learner, envs = parts.learner, parts.feed.sampler.envs
    recipe = envs.recipe or {}
    params = {
        "format_version": _FORMAT_VERSION,
        "algorithm": type(agent).__name__.lower(),
        "env": envs.name,
        "env_kwargs": recipe.get("kwargs", {}),
        "env_wrapper": recipe.get("wrappers", []),
        "steps": None,
        "episodes": None,
        **{name: limit for name, limit in vars(parts.clock.budget).items() if limit < math.inf},
        "policy": learner.blueprint.policy_name,
        "n_envs": envs.copies,
        **vars(learner.settings),
        "run": run_options,
        "layers": _layers(learner.policy),
        "versions": versions(),
    }
    with archive.atomic_writer(path) as stream:
        stream.write(json.dumps(params, indent=2, default=_as_text).encode() + b"\n")


def _as_text(value: Any) -> str:
    """Without an address in memory, which would make a report take the seeds of one setting for different settings."""
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _layers(policy: nn.Module) -> list[dict[str, Any]]:
    layers = []
    for name, module in policy.named_modules():
        own = list(module.parameters(recurse=False))
        is_layer = own or (type(module).__module__.startswith("torch.") and not [*module.children()])
        if is_layer and "_target" not in name and not name.startswith("normalizer"):
            shape, count = list(own[0].shape) if own else None, sum(each.numel() for each in own)
            layers.append(
                {"name": name or "policy", "type": type(module).__name__, "shape": shape, "parameters": count}
            )
    return layers
