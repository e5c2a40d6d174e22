"""Puts runs that differ only in their seed together, and names each group by what sets it apart."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from paceline.reporting.report.runs import Run
from paceline.reporting.report.text import setting, shorten

_NOT_SETTINGS = ("seed", "run", "layers", "format_version", "verbose", "tensorboard_log", "compile_env", "diagnostics")
_MAX_SETTINGS_IN_LABEL = 3
_ALGORITHM_NAMES = {
    "crossq": "CrossQ",
    "droq": "DroQ",
    "maskableppo": "MaskablePPO",
    "qrdqn": "QR-DQN",
    "recurrentppo": "RecurrentPPO",
}


@dataclass(eq=False)
class Group:
    env: str
    settings: dict[str, str]
    """As text, with nested ones under dotted names."""
    runs: list[Run] = field(default_factory=list)
    label: str = ""

    @property
    def problems(self) -> list[str]:
        seeds = Counter(setting(run.params["seed"]) for run in self.runs if run.params.get("seed") is not None)
        return [
            f"{count} runs of {self.label} on {self.env} share the seed {seed}, so its bands are too narrow."
            for seed, count in seeds.items()
            if count > 1
        ]


def group_runs(runs: list[Run]) -> list[Group]:
    groups: dict[str, Group] = {}
    for run in runs:
        settings = flatten({key: value for key, value in run.params.items() if key not in _NOT_SETTINGS})
        # Without its settings, nothing says that a run is like any other.
        identity = json.dumps([run.env, settings], sort_keys=True) if settings else run.name
        env = run.env or next((condition.env for condition in run.results), f"Unknown env of {run.name}")
        groups.setdefault(identity, Group(env, settings)).runs.append(run)
    rivals: dict[tuple[str, str], list[Group]] = {}
    for group in groups.values():
        if "algorithm" in group.settings:
            rivals.setdefault((group.env, group.settings["algorithm"]), []).append(group)
        else:
            group.label = group.runs[0].name
    for (_, algorithm), alike in rivals.items():
        _label(_ALGORITHM_NAMES.get(algorithm, algorithm.upper()), alike)
    return list(groups.values())


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15  # 1.0 and 1 are one setting
            flat[prefix + key] = setting(int(value) if whole else value)
    return flat


def differing(groups: list[Group]) -> list[str]:
    """The settings on which `groups` disagree."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]


def _label(algorithm: str, groups: list[Group]) -> None:
    keys = differing(groups)
    if len(keys) > _MAX_SETTINGS_IN_LABEL:
        keys = _enough_to_tell_apart(groups, keys)
    for group in groups:
        parts = [f"{_short_key(key, keys)}={shorten(group.settings.get(key, 'unset'), 40)}" for key in keys]
        group.label = " ".join([algorithm, ", ".join(parts)]).strip()
    labels = Counter(group.label for group in groups)
    for group in groups:
        if labels[group.label] > 1:  # long values may differ only where they were cut
            group.label += f" ({group.runs[0].name})"


def _enough_to_tell_apart(groups: list[Group], keys: list[str]) -> list[str]:
    """The first few keys, and any later one that parts groups which those leave together."""

    def kinds(chosen: list[str]) -> int:
        return len({tuple(group.settings.get(key) for key in chosen) for group in groups})

    chosen = keys[:_MAX_SETTINGS_IN_LABEL]
    for key in keys[_MAX_SETTINGS_IN_LABEL:]:
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def _short_key(key: str, keys: list[str]) -> str:
    last = key.rpartition(".")[2]
    return last if sum(each.rpartition(".")[2] == last for each in keys) == 1 else key
