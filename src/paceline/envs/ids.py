"""Ids that a known package registers when it is imported, which happens when one is first asked for."""

import importlib

import gymnasium as gym

from paceline.envs import atari
from paceline.errors import EnvError


def register(env_id: str) -> None:
    if atari.is_atari(env_id):
        atari.register_games()
    elif env_id.startswith("NetHack") and env_id not in gym.registry:
        try:
            importlib.import_module("nle")
        except ImportError as error:
            raise EnvError(f"{env_id} needs the NetHack Learning Environment. Run: pip install nle") from error
        for spec in gym.registry.values():  # the checker warns that it reuses its arrays, and Paceline copies them
            spec.disable_env_checker |= str(spec.entry_point).startswith("nle.")
