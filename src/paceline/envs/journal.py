"""Brings an env back to the middle of an episode without pickle: the same reset, then the same actions."""

from typing import Any

import gymnasium as gym
import numpy as np

from paceline.envs import generators
from paceline.envs.wrapping import wrappers_of

MAX_ACTION_BYTES = 8 * 2**20
"""An episode with more actions than this, for one env, is not kept, and is cut on resuming."""


class Journal:
    """How one env's open episode began, and the actions since."""

    def __init__(self, env: gym.Env, owns_global_generators: bool) -> None:
        self._env, self._owns_globals = env, owns_global_generators
        self._seed: int | None = None
        self._states: dict[str, Any] = {}
        self.actions = bytearray()

    def before_reset(self, seed: int | None) -> None:
        inner = self._env.unwrapped
        getattr(inner, "np_random", None)  # made on first use, which must not be within the reset
        self.begin(seed, generators.get_states(self._generators()))

    def begin(self, seed: int | None, states: dict[str, Any]) -> None:
        self._seed, self._states = seed, states
        self.actions.clear()

    def places_of_generators(self) -> dict[str, tuple[Any, str]]:
        """For each, an object and the name of the attribute that it is."""
        own = generators.places_in(self._env)
        return own | (generators.GLOBAL_PLACES if self._owns_globals else {})

    def _generators(self) -> dict[str, Any]:
        return generators.generators_of(self._env) | (generators.GLOBALS if self._owns_globals else {})

    def _wrappers(self) -> list[Any]:
        """Paceline's own wrappers that count episodes."""
        ours = (layer for layer in wrappers_of(self._env) if type(layer).__module__.startswith("paceline."))
        return [layer for layer in ours if hasattr(layer, "state_dict")]

    def state_dict(self) -> dict[str, Any]:
        is_whole = len(self.actions) < MAX_ACTION_BYTES
        return {
            "seed": self._seed,
            "generators": self._states,
            "actions": np.frombuffer(bytes(self.actions), np.uint8) if is_whole else None,
            "wrappers": [wrapper.state_dict() for wrapper in self._wrappers()],
        }

    def rewind(self, state: dict[str, Any]) -> None:
        """Prepares the env, so that its next reset with the saved seed is the one that began the episode."""
        self._env.reset(seed=0)  # some envs make their generators only then
        for space in generators.spaces_of(self._env).values():
            space.np_random  # noqa: B018
        generators.set_states(self._generators(), state["generators"])
        for wrapper, saved in zip(self._wrappers(), state["wrappers"], strict=False):
            wrapper.load_state_dict(saved)
