"""Ids that Gymnasium comes to know when one is first asked for: other packages', PettingZoo's, and functions'."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gymnasium as gym

from paceline.envs import atari
from paceline.envs.old_gym import as_gymnasium
from paceline.errors import EnvError, MissingExtraError

_OF_PETTINGZOO = dict.fromkeys(("atari", "butterfly", "classic", "sisl"), "pettingzoo") | {"mpe": "mpe2"}

ALLOWED: set[str] = set()
"""The modules whose functions a file may name as its env."""


def register(env_id: str) -> str:
    """Gives the id to ask Gymnasium for."""
    if atari.is_atari(env_id):
        atari.register_games()
    elif env_id.startswith("NetHack") and env_id not in gym.registry:
        try:
            importlib.import_module("nle")
        except ImportError as error:
            raise EnvError(f"{env_id} needs the NetHack Learning Environment. Run: pip install nle") from error
        for spec in gym.registry.values():  # the checker warns that it reuses its arrays, and Paceline copies them
            spec.disable_env_checker |= str(spec.entry_point).startswith("nle.")
    module, _, name = env_id.rpartition(":")
    with contextlib.suppress(ImportError, TypeError, ValueError):  # making the env reports it
        importlib.import_module(module)
    if name in gym.registry or any(name == spec.id.rpartition("-v")[0] for spec in gym.registry.values()):
        return env_id
    if not module and name.rpartition(".")[0] in ALLOWED:
        module, _, name = name.rpartition(".")
    return _register_game(name) or _register_function(module, name) or env_id


def _register_game(name: str) -> str | None:
    if package := _OF_PETTINGZOO.get(name.rpartition("/")[0]):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise MissingExtraError(name, "pettingzoo") from error
    spec = next((each for each in _games() if each.id == re.sub(r"_v(?=\d+$)", "-v", name)), None)
    return spec and _register(spec.id, spec.make)


def _games() -> list[Any]:
    registries = (getattr(sys.modules.get("pettingzoo"), name, {}) for name in ("parallel_registry", "aec_registry"))
    return [spec for each in registries for spec in each.values()]


def _register_function(module: str, name: str) -> str | None:
    """Not one that the module has only imported, since `os.system` might be among those."""
    make: Any = getattr(sys.modules.get(module), name, None)
    if isinstance(make, ModuleType):
        make = getattr(make, "parallel_env", None) or getattr(make, "env", None)
    home = str(getattr(getattr(make, "func", make), "__module__", None))
    if not callable(make) or home.partition(".")[0] not in (module.partition(".")[0], "pettingzoo"):
        return None
    forms = make, f"{home}:{getattr(make, '__name__', '')}"
    known = next((each.id for each in _games() if each.entry_point in forms and not each.kwargs), None)
    return _register(known or f"{module}.{name}", make)


def _register(env_id: str, make: Callable[..., Any]) -> str:
    if env_id not in gym.registry:
        gym.register(env_id, functools.partial(_make, make), order_enforce=False, disable_env_checker=True)
    return env_id


def _make(make: Callable[..., Any], /, **kwargs: Any) -> gym.Env:
    if not isinstance(env := as_gymnasium(make(**kwargs)), gym.Env):
        raise ImportError(f"it gave {env!r:.100}, which is neither Gymnasium's env nor PettingZoo's")
    return env
