"""Envs that were written for Gymnasium's predecessor, or for PettingZoo."""

import inspect
from typing import Any

from paceline.envs.game import Game, is_game
from paceline.errors import MissingExtraError


def is_for_old_gym(env: Any) -> bool:
    return any(cls.__module__ == "gym.core" for cls in type(env).__mro__)


def as_gymnasium(env: Any) -> Any:
    """Anything else stays as it is."""
    if is_game(env):
        return Game(env)
    if not is_for_old_gym(env):
        return env
    try:
        import shimmy
    except ImportError as error:
        raise MissingExtraError("An env for the old gym", "gym") from error
    # Gym 0.26 moved the seed into `reset`, and at the same time split `done` in two.
    takes_seed = "seed" in inspect.signature(env.unwrapped.reset).parameters
    return (shimmy.GymV26CompatibilityV0 if takes_seed else shimmy.GymV21CompatibilityV0)(env=env)
