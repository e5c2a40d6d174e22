"""Checks that a seed and the actions decide an episode, and finds out why if they don't."""

import numbers
import random
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs import generators
from paceline.envs.checking.player import Player, Step

_SEED, _STEPS = 0, 50
_SEEDING = "Call super().reset(seed=seed) first in reset, and draw every random number from self.np_random."
_PLAIN = (numbers.Number, np.generic, np.ndarray, str, list, tuple, set, dict, deque)


class Trial:
    """The start of an episode from a fixed seed, and the first observation of the next."""

    def __init__(self, player: Player, global_seed: int = 0) -> None:
        random.seed(global_seed)
        np.random.seed(global_seed)
        untouched = _global_states()
        self.steps = [player.reset(_SEED)]
        self.generators = _generator_states(player.inner)
        self.attributes = {name: repr(value) for name, value in vars(player.inner).items() if isinstance(value, _PLAIN)}
        while len(self.steps) <= _STEPS and not self.steps[-1].is_last:
            self.steps.append(player.step())
        self.steps.append(player.reset())
        self.uses_globals = _global_states() != untouched

    def parts_from(self, other: "Trial") -> str | None:
        """Where the two first differ."""
        for time, pair in enumerate(zip(self.steps, other.steps, strict=False)):
            if not _are_alike(*pair):
                return "at the next reset" if time == len(self.steps) - 1 else f"at step {time}" if time else "at once"
        return None


def _global_states() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def _generator_states(env: Any) -> dict[str, str]:
    is_whole = isinstance(env, gym.Env) and isinstance(getattr(env, "observation_space", None), gym.Space)
    owned = generators.generators_of(env) if is_whole else {}
    return {name.replace("_np_random", "np_random"): repr(x) for name, x in generators.get_states(owned).items()}


def _are_alike(first: Step, second: Step) -> bool:
    pairs: list[tuple[Any, Any]] = [*zip(first.parts, second.parts, strict=False), (first[1:], second[1:])]
    return all(np.allclose(*pair, atol=1e-5, equal_nan=True) for pair in pairs)


def _differing(first: dict[str, str], second: dict[str, str]) -> str:
    names = [f"self.{name}" for name, value in second.items() if first.get(name) != value]
    return ", ".join(names[:5])


def check_repeats(player: Player, fresh: Trial) -> None:
    """`fresh` is from before the env had been played."""
    if not player.takes_seed or getattr(getattr(player.env, "spec", None), "nondeterministic", False):
        return
    again = Trial(player)
    if where := again.parts_from(fresh):
        problem = f"Two episodes with the same seed and actions differ {where}"
        if unseeded := _differing(fresh.generators, again.generators):
            advice = f"{problem}: reset ignores its seed, which doesn't reach {unseeded}. {_SEEDING}"
        else:
            kept = _differing(fresh.attributes, again.attributes)
            advice = (
                f"{problem}. Either state leaks across resets{kept and f', perhaps in {kept}'}: set it anew in reset. "
                f"Or a generator ignores the seed. {_SEEDING}"
            )
    elif fresh.uses_globals and Trial(player, global_seed=1).parts_from(fresh):
        advice = f"The env ignores its seed and draws from np.random or random, so runs can't be repeated. {_SEEDING}"
    elif _has_fixed_seed(player):
        advice = "reset seeds the env with a constant, so every episode is the same. Pass on the seed that it is given."
    else:
        return
    player.findings.advise("repeats", advice)


def _has_fixed_seed(player: Player) -> bool:
    """Whether each reset makes a new generator, and always the same one."""
    made = []
    for seed in (2, 3):
        player.reset(seed)
        generator = vars(player.inner).get("_np_random")
        made.append((generator, _generator_states(player.inner).get("np_random")))
    (first, first_state), (second, second_state) = made
    return first is not second and first_state is not None and first_state == second_state
