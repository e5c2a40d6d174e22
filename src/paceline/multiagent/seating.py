"""What an agent's settings and a game make of each other."""

import dataclasses
from typing import Any

from gymnasium import spaces

from paceline import archive
from paceline.envs import Envs
from paceline.envs.game import STATE
from paceline.errors import SettingError
from paceline.multiagent.batch import GameEnvs
from paceline.multiagent.league import League
from paceline.training.learning.learner import Learner


def fit_to_game(envs: Envs | None, settings: Any, policy: Any) -> tuple[Envs | None, Any]:
    """A game's masks apply unless the settings say otherwise, and its state is shown if the critic asks for it."""
    if not isinstance(envs, GameEnvs):
        return envs, settings
    if envs.has_masks and getattr(settings, "use_masking", None) is None:
        if "use_masking" not in settings.kinds():
            raise SettingError(f"{envs.name} has action masks, which this algorithm can't apply. Use PPO or DQN.")
        settings = dataclasses.replace(settings, use_masking=True)
    keys = getattr(policy, "critic_only_keys", ()) or (settings.policy_kwargs or {}).get("critic_only_keys", ())
    wants_state = STATE in ([keys] if isinstance(keys, str) else keys)
    return envs.fitted_to(spaces.Dict({STATE: spaces.Discrete(1)})) if wants_state else envs, settings


def take_seats(envs: Envs, learner: Learner, saved: dict[str, Any]) -> None:
    """`saved` is the state of the company that the agent had so far."""
    games = envs.innermost()
    if not isinstance(games, GameEnvs):
        if learner.settings.self_play is not False:
            raise SettingError(f"self_play needs a PettingZoo game, and {envs.name} is for one agent.")
        return
    games.company.rivals = league = None if learner.settings.self_play is False else League(games.company, learner)
    if league and saved:
        with archive.blaming("The saved agent"):
            league.load_state_dict(saved)
