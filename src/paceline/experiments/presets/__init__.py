"""Tuned settings, in a TOML file for each algorithm.

A table's name lists the envs that it is for, without versions; `atari` stands for every game. Later tables add to
earlier ones. Besides the agent's settings, a table may hold `steps`, `policy` and those of `EnvPlan`.
"""

import tomllib
from importlib import resources
from typing import Any

from paceline.envs import atari
from paceline.experiments import values


def find(algorithm: str, env_id: str) -> dict[str, Any]:
    """The preset, or an empty dict if there is none."""
    file = resources.files(__name__) / f"{algorithm}.toml"
    name = "atari" if atari.is_atari(env_id) else env_id.rpartition(":")[2].rsplit("-v", 1)[0]
    preset: dict[str, Any] = {}
    for envs, table in tomllib.loads(file.read_text(encoding="utf-8")).items():
        if name in envs.split():
            preset = values.merge(preset, values.parse_within("", table))
    return preset
