"""The states of Python's and NumPy's random generators, as data that a file can hold."""

import ctypes
import functools
import random
import sys
from typing import Any

import gymnasium as gym
import numpy as np

_KINDS = (np.random.Generator, np.random.RandomState, random.Random)
GLOBALS: dict[str, Any] = {"numpy.random": np.random, "random": random}
GLOBAL_PLACES: dict[str, tuple[Any, str]] = {"numpy.random": (np.random.mtrand, "_rand"), "random": (random, "_inst")}
_TWISTER_BYTES = 625 * 4  # its words and its position


def spaces_of(env: gym.Env) -> dict[str, Any]:
    """The innermost ones. Behind an adapter, such as PettingZoo's, the innermost object may be no Gymnasium env."""
    inner = env.unwrapped if isinstance(env.unwrapped, gym.Env) else env
    return {"observation_space.": inner.observation_space, "action_space.": inner.action_space}


def generators_of(env: gym.Env) -> dict[str, Any]:
    """The random generators that the env or its spaces keep as attributes."""
    return {key: vars(owner)[name] for key, (owner, name) in places_in(env).items()}


def places_in(env: gym.Env) -> dict[str, tuple[Any, str]]:
    found = {}
    for prefix, owner in ({"": env.unwrapped} | spaces_of(env)).items():
        attributes = getattr(owner, "__dict__", {})
        for position in _generators_among(*map(type, attributes.values())):
            name = [*attributes][position]
            found[prefix + name] = owner, name
    return found


@functools.lru_cache(maxsize=256)
def _generators_among(*classes: type) -> list[int]:
    """A SystemRandom has no state."""
    return [i for i, cls in enumerate(classes) if issubclass(cls, _KINDS) and not issubclass(cls, random.SystemRandom)]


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
    if generator is np.random:
        return _numpys_global_state()
    if generator is random:
        return _pythons_global_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate()


class _Twister:
    """A Mersenne Twister's state, asked for only when its memory has changed.

    Asking takes as long as several steps of a quick env, and most envs never draw from a global generator.
    """

    def __init__(self, address: int, size: int) -> None:
        self._memory, self._known = (ctypes.c_char * size).from_address(address), b""
        self.state: Any = None

    def has_moved(self) -> bool:
        known, self._known = self._known, self._memory.raw
        return known != self._known


@functools.lru_cache(maxsize=1)
def _twister_of(bits: Any) -> _Twister:
    """The cache keeps `bits`, and so its memory, alive."""
    return _Twister(bits.ctypes.state_address, _TWISTER_BYTES)


def _numpys_global_state() -> Any:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    twister = _twister_of(bits)
    if twister.has_moved() or twister.state["has_gauss"]:  # a spare normal number is used up without a trace there
        twister.state = np.random.get_state(legacy=False)
    return twister.state


_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_HEADER = object.__basicsize__
# CPython keeps the words within the object, after its header.
_IS_INLINE = sys.implementation.name == "cpython" and random.Random.__basicsize__ - _HEADER >= _TWISTER_BYTES
_pythons_twister = _Twister(id(_PYTHONS) + _HEADER, _TWISTER_BYTES) if _IS_INLINE else None


def _pythons_global_state() -> Any:
    twister = _pythons_twister
    if twister is None:
        return random.getstate()
    if twister.has_moved() or twister.state[2] != _PYTHONS.gauss_next:
        twister.state = random.getstate()
    return twister.state
