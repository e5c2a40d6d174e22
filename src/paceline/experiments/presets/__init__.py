"""Tuned settings, in a TOML file for each algorithm.

A table's name lists the envs that it is for, without versions. Later tables add to earlier ones.
Besides settings, a table may hold `steps`, `n_envs` and `policy`.
"""

import tomllib
from importlib import resources
from typing import Any

from paceline.experiments import values


def find(algorithm: str, env_id: str) -> dict[str, Any]:
    """The preset, or an empty dict if there is none."""
    file = resources.files(__name__) / f"{algorithm}.toml"
    name = env_id.rpartition(":")[2].rsplit("-v", 1)[0]
    preset: dict[str, Any] = {}
    for envs, table in tomllib.loads(file.read_text(encoding="utf-8")).items():
        if name in envs.split():
            preset = values.merge(preset, _parsed("", table))
    return preset


def _parsed(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _parsed(key, item) for key, item in value.items()}
    return values.parse(name, value) if isinstance(value, str) else value
