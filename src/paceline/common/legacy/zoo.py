"""RL Baselines3 Zoo's settings, in Paceline's terms. Settings that are in those terms already pass unchanged."""

import re
import warnings
from typing import Any

from paceline.envs import atari
from paceline.errors import SettingError, suggest
from paceline.policies import NormalActionNoise, OrnsteinUhlenbeckActionNoise

KEYS = ("n_timesteps", "noise_type", "noise_std", "vec_env_wrapper")
"""The keys that `translate` replaces."""
_FALL_BACKS = ("atari", "default")
_VERSION = re.compile(r"-v\d+$", re.IGNORECASE)
_NOISES = {"normal": NormalActionNoise, "ornstein-uhlenbeck": OrnsteinUhlenbeckActionNoise}
_WRAPPERS = {
    "rl_zoo3.wrappers.FrameSkip": "FrameSkip",
    "rl_zoo3.wrappers.MaskVelocityWrapper": "MaskVelocity",
    "rl_zoo3.wrappers.YAMLCompatResizeObservation": "ResizeObservation",
}
_UNSUPPORTED = {
    "callback": "Pass callbacks to learn in Python, or use options such as --eval-every",
    "monitor_kwargs": "Wrap the env in paceline.reporting.Monitor in Python",
}


def is_by_env(content: dict[Any, Any], env_id: str | None) -> bool:
    """Whether it has an entry for each env, and not the settings themselves."""
    return any(key == env_id or str(key).lower() in _FALL_BACKS or _VERSION.search(str(key)) for key in content)


def entry_for(entries: dict[Any, Any], env_id: str) -> dict[Any, Any]:
    """The env's own entry, else `atari` for a game, else `default`."""
    for key, entry in entries.items():
        if not isinstance(entry, dict | None):
            raise SettingError(f"{key} is outside any env's entry. Put it in one.")
    names: dict[str, str] = {}
    for key in entries:
        if (other := names.setdefault(str(key).lower(), key)) != key:
            raise SettingError(f"{other} and {key} are entries for the same env. Keep one.")
    name = env_id.rpartition(":")[2].lower()
    wanted = (name, *(_FALL_BACKS if atari.is_atari(env_id) else _FALL_BACKS[1:]))
    chosen = next((names[each] for each in wanted if each in names), None)
    if chosen is None:
        raise SettingError(f"There is no entry for {env_id}, and no default. {suggest(env_id, map(str, entries))}")
    versions = [key for lower, key in names.items() if _VERSION.sub("", lower) == _VERSION.sub("", name)]
    if versions and name not in names:
        warnings.warn(f"The settings for {env_id} are those under {chosen}, not under {versions[0]}.", stacklevel=2)
    return entries[chosen] or {}


def translate(zoo_settings: dict[str, Any]) -> dict[str, Any]:
    settings = dict(zoo_settings)
    for key in settings.keys() & _UNSUPPORTED.keys():
        raise SettingError(f"The Zoo's {key} has no place in a settings file. {_UNSUPPORTED[key]}.")
    if "n_timesteps" in settings:
        _add(settings, "steps", settings.pop("n_timesteps"), "n_timesteps")
    if settings.keys() & {"noise_type", "noise_std"}:
        noise = _noise(settings.pop("noise_type", None), settings.pop("noise_std", None))
        _add(settings, "action_noise", noise, "noise_type")
    if settings.get("train_freq") == -1 and "n_episodes_rollout" in settings:  # before SB3 1.0
        settings["train_freq"] = settings.pop("n_episodes_rollout"), "episode"
    for name, arguments in map(_split, _listed(settings.pop("vec_env_wrapper", None))):
        if not str(name).endswith("VecFrameStack") or list(arguments) != ["n_stack"]:
            raise SettingError(f"vec_env_wrapper takes only VecFrameStack with n_stack, not {name}. Use env_wrapper.")
        _add(settings, "frame_stack", arguments["n_stack"], "vec_env_wrapper")
    if "env_wrapper" in settings:
        settings["env_wrapper"] = [_wrapper(entry, settings) for entry in _listed(settings["env_wrapper"])]
    return settings


def _add(settings: dict[str, Any], key: str, value: Any, source: str) -> None:
    if key in settings:
        raise SettingError(f"{source} and {key} set the same thing. Keep one.")
    settings[key] = value


def _noise(kind: Any, sigma: Any) -> Any:
    if kind is None or sigma is None:
        if kind is sigma:
            return None
        raise SettingError("noise_type and noise_std need each other.")
    name = str(kind).strip().lower().replace("_", "-")
    if name not in _NOISES:
        raise SettingError(f"There is no noise_type {kind!r}. {suggest(name, _NOISES)}")
    if not all(isinstance(each, int | float) for each in _listed(sigma)):
        raise SettingError(f"noise_std must be a number, or one for each action. It can't be {sigma!r}.")
    return _NOISES[name](0.0, sigma)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _split(entry: Any) -> tuple[Any, dict[str, Any]]:
    """A wrapper's name and arguments. An entry of another form comes back whole."""
    if isinstance(entry, dict) and len(entry) == 1 and isinstance(arguments := next(iter(entry.values())), dict | None):
        return next(iter(entry)), dict(arguments or {})
    return entry, {}


def _wrapper(entry: Any, settings: dict[str, Any]) -> Any:
    name, arguments = _split(entry)
    if not isinstance(name, str):
        return entry
    if not name.endswith("atari_wrappers.AtariWrapper"):
        return {_WRAPPERS.get(name, name): arguments}
    if arguments.pop("clip_reward", True):
        settings.setdefault("reward_clip", 1)
    if stickiness := arguments.pop("action_repeat_probability", 0):
        settings["env_kwargs"] = {"repeat_action_probability": stickiness, **(settings.get("env_kwargs") or {})}
    if arguments.pop("terminal_on_life_loss", True):
        warnings.warn("AtariWrapper becomes AtariPreprocessing, so losing a life doesn't end an episode.", stacklevel=2)
    return {"AtariPreprocessing": arguments}
