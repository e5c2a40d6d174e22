"""The states of Python's and NumPy's random generators, as data that a file can hold."""

import ctypes
import random
from typing import Any

import gymnasium as gym
import numpy as np

_KINDS = (np.random.Generator, np.random.RandomState, random.Random)
GLOBALS: dict[str, Any] = {"numpy.random": np.random, "random": random}
_TWISTER_BYTES = 625 * 4  # its words and its position
_last_global: list[tuple[bytes, Any]] = [(b"", None)]


def generators_of(env: gym.Env) -> dict[str, Any]:
    """Those that the env or its spaces keep as attributes."""
    inner = env.unwrapped
    owners = {"": inner, "observation_space.": inner.observation_space, "action_space.": inner.action_space}
    return {
        prefix + name: value
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)  # which has no state
    }


def get_states(generators: dict[str, Any]) -> dict[str, Any]:
    return {name: _get_state(generator) for name, generator in generators.items()}


def set_states(generators: dict[str, Any], states: dict[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "set_state"):
            generator.set_state(state)
        else:
            generator.setstate((state[0], tuple(state[1]), state[2]))


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random:
        return _numpys_global_state()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate()


def _numpys_global_state() -> Any:
    """Asking for it takes as long as several steps of a quick env, and most envs never change it."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    memory, (known, state) = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES), _last_global[0]
    if memory != known or state["has_gauss"]:  # a spare normal number is used up without a trace in that memory
        _last_global[0] = memory, (state := np.random.get_state(legacy=False))
    return state
