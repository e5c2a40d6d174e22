"""Finds the usual mistakes in an env, and says how to mend each."""

import contextlib
import warnings
from typing import Any

import gymnasium as gym

from paceline.envs import generators
from paceline.envs.checking import episodes, rendering, repeating
from paceline.envs.checking.declarations import check_declarations
from paceline.envs.checking.findings import EnvCheckError, EnvWarning, Findings
from paceline.envs.checking.player import CannotGoOn, Player
from paceline.envs.making import make_one

__all__ = ["EnvCheckError", "EnvWarning", "check_env"]


def check_env(
    env: Any, warn: bool = True, skip_render_check: bool = True, *, max_steps: int = 20_000, max_seconds: float = 10.0
) -> None:
    """Plays random legal actions. Raises one `EnvCheckError` that lists every mistake, and warns of what is doubtful.

    Args:
        env: One env, its id, or a function that makes it.
        warn: Whether to give advice, each piece as an `EnvWarning`.
        skip_render_check: Whether to leave `render` uncalled, since it may open a window.
        max_steps, max_seconds: Limits on the play, which ends sooner once it has seen a few episodes.
    """
    findings = Findings()
    with contextlib.ExitStack() as stack:
        stack.callback(generators.set_states, generators.GLOBALS, generators.get_states(generators.GLOBALS))
        if isinstance(env, str) or (callable(env) and not isinstance(env, gym.Env)):
            env = make_one(env, {"disable_env_checker": True} if isinstance(env, str) else None)
            stack.callback(getattr(env, "close", lambda: None))
        if check_declarations(env, findings, strict=warn):
            player = Player(env, findings)
            with contextlib.suppress(CannotGoOn):
                fresh = repeating.Trial(player)
                episodes.check_episodes(player, max_steps, max_seconds)
                repeating.check_repeats(player, fresh)
                if not skip_render_check:
                    rendering.check_render(player)
    for advice in findings.advice.values() if warn else ():
        warnings.warn(advice, EnvWarning, stacklevel=2)
    findings.raise_mistakes(getattr(getattr(env, "spec", None), "id", type(getattr(env, "unwrapped", env)).__name__))
