"""A run's settings from a file: Paceline's own, or RL Zoo's."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.common.legacy import zoo
from paceline.envs.recipe import require_no_import
from paceline.errors import SettingError
from paceline.experiments import documents, runs, values
from paceline.training import Agent
from paceline.training.clock import Budget
from paceline.training.kinds import FLAG
from paceline.training.settings import convert

_RUN_KEYS = ("algorithm", "env", "preset")
# What these hold goes to other people's code, where text may well be meant as text.
_VERBATIM = ("env_kwargs", "env_wrapper", "vec_env_wrapper")
_TEXT = ("algorithm", "env", "tensorboard_log", "noise_type")
_MESSAGE_END = 600


@dataclass(frozen=True)
class Config:
    algorithm: str
    env: str
    settings: dict[str, Any]
    use_preset: bool
    file: str = ""

    def run(self, changes: dict[str, Any], use_preset: bool | None = None, **options: Any) -> runs.Run:
        """`changes` are laid over the settings, and `options` are those of `Run`."""
        use_preset = self.use_preset if use_preset is None else use_preset
        settings = values.merge(self.settings, changes)
        return runs.Run(self.algorithm, self.env, settings=settings, use_preset=use_preset, **options)

    def source_of(self, run: runs.Run) -> str:
        """In words, what the run's settings start from."""
        return " and ".join(filter(None, ["its preset" if run.preset else "", self.file])) or "default settings"


def config_for(file: str | os.PathLike[str] | None, algorithm: str | None, env: str | None) -> Config:
    """The file's settings, or without one the preset."""
    if file is not None:
        return read_config(file, algorithm, env)
    if not (algorithm and env):
        raise SettingError("Name an algorithm and an env, such as ppo and CartPole-v1, or a settings file that does.")
    return Config(runs.algorithm_named(algorithm), env, {}, use_preset=True)


def read_config(file: str | os.PathLike[str], algorithm: str | None = None, env: str | None = None) -> Config:
    """`algorithm` and `env` override any that the file names."""
    content = documents.read(Path(file))
    try:
        if not isinstance(content, dict):
            raise SettingError("It must hold keys with their values, such as gamma and 0.98.")
        if zoo.is_by_env(content, env):
            if env is None:
                raise SettingError("It has settings for several envs. Name the algorithm and the env.")
            content = zoo.entry_for(content, env)
        settings = zoo.translate(_parsed(content))
        its_algorithm, its_env, use_preset = (settings.pop(key, None) for key in _RUN_KEYS)
        if not (algorithm or its_algorithm) or not (env or its_env):
            raise SettingError("It doesn't name both an algorithm and an env. Add them to it, or to the command.")
        algorithm = runs.algorithm_named(algorithm or str(its_algorithm))
        runs.require_known(algorithm, settings, [*_RUN_KEYS, *zoo.KEYS])
        env = env or require_no_import(str(its_env).strip(), "name it in the command")
        return Config(algorithm, env, settings, convert("preset", use_preset or False, FLAG), os.fspath(file))
    except SettingError as error:
        message = str(error)  # it may quote a long value, and ends with the cure
        shortened = (
            message if len(message) <= 2 * _MESSAGE_END else f"{message[:_MESSAGE_END]}...{message[-_MESSAGE_END:]}"
        )
        raise type(error)(f"{file}: {shortened}") from None


def _parsed(content: dict[Any, Any]) -> dict[str, Any]:
    """Keys as `--set` takes them, in any letter case, and expressions such as "dict(...)" as their values."""
    settings: dict[str, Any] = {}
    for key, value in content.items():
        first, *inner = values.split_key(str(key))
        path = [first.lower(), *inner]
        is_expression = isinstance(value, str) and not inner and value.lstrip().startswith(("dict(", "{", "["))
        if path[0] not in _TEXT and (path[0] not in _VERBATIM or is_expression):
            value = values.parse_within(path[-1], value)
        _insert(settings, path, value)
    return settings


def _insert(settings: dict[str, Any], path: list[str], value: Any) -> None:
    key, *inner = path
    if inner and isinstance(settings.setdefault(key, {}), dict):
        _insert(settings[key], inner, value)
    elif key not in settings:
        settings[key] = value
    elif not inner and isinstance(value, dict) and isinstance(settings[key], dict):
        for name, item in value.items():
            _insert(settings[key], [name], item)
    else:
        raise SettingError(f"{key!r} is given twice.")


def from_config(
    file: str | os.PathLike[str], algorithm: str | None = None, env: str | None = None, **changes: Any
) -> Agent:
    """An untrained agent on its envs, as `paceline train --config` makes it. `agent.budget` is the file's.

    Args:
        algorithm, env: A name and an id, needed unless the file has them.
        changes: Laid over the file's settings.
    """
    run = read_config(file, algorithm, env).run(changes)
    agent = run.make_agent()
    agent.budget = Budget(run.steps or math.inf, seconds=run.seconds or math.inf)
    return agent
