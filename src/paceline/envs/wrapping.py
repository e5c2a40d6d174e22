"""Wrappers by name, as plain data that a preset, a settings file or a model can hold. No name causes an import."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from paceline.envs import wrappers
from paceline.errors import EnvError, PacelineError, SettingError, suggest
from paceline.extensions import is_a

MAX_WRAPPERS, MAX_FRAMES = 50, 1000
_NO_FILES = "writes files or opens windows. Use --record-every or paceline play"
_REFUSED = {
    "NormalizeObservation": "keeps statistics that a saved model would lose. Set normalize=true",
    "NormalizeReward": "would change the reported returns. Set normalize=true",
    "ClipReward": "would change the reported returns. Set reward_clip",
    "Autoreset": "isn't needed, since Paceline resets envs itself. Leave it out",
    "RecordVideo": _NO_FILES,
    "HumanRendering": _NO_FILES,
}
_KNOWN: dict[str, Callable[..., gym.Env]] = {
    **{name: cls for name, cls in vars(gym.wrappers).items() if isinstance(cls, type) and name not in _REFUSED},
    "MaskVelocity": wrappers.MaskVelocity,
    "FrameSkip": wrappers.FrameSkip,
    "TimeFeatureWrapper": wrappers.TimeFeatureWrapper,
    "SeedNetHack": wrappers.SeedNetHack,
    "FrameStack": wrappers.stack_frames,
}
_SIZES = ("shape", "screen_size")
# Of these only the wrappers above are taken, since others write where their arguments say.
_LIBRARIES = ("gymnasium", "gym", "paceline", "stable_baselines3", "sb3_contrib")


@dataclass(frozen=True)
class Wrapping:
    """A wrapper and its arguments."""

    name: str
    make: Callable[..., gym.Env] = field(repr=False)
    kwargs: dict[str, Any]

    def describe(self) -> dict[str, Any]:
        return {self.name: self.kwargs}


def read(env_wrapper: Any, frame_stack: int | None = None) -> list[Wrapping]:
    """From a name, a `{name: arguments}` or a list of those, innermost first. A class may stand for its name."""
    entries = [] if env_wrapper is None else env_wrapper if isinstance(env_wrapper, list | tuple) else [env_wrapper]
    if len(entries) > MAX_WRAPPERS:
        raise SettingError(f"env_wrapper lists more than {MAX_WRAPPERS} wrappers.")
    stack = [{"FrameStack": {"depth": frame_stack}}] if frame_stack and frame_stack > 1 else []
    return [_read_one(entry) for entry in (*entries, *stack)]


def _read_one(entry: Any) -> Wrapping:
    if isinstance(entry, Wrapping):
        return entry
    name, kwargs = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, None)
    if not isinstance(name, str | type) or not isinstance(kwargs, dict | None):
        raise SettingError(
            f"env_wrapper takes names, each alone or as {{name: {{argument: value}}}}, not {entry!r:.200}. "
            "In YAML, indent the arguments further than the name."
        )
    wrapping = Wrapping(*_find(name if isinstance(name, str) else _full_name(name)), dict(kwargs or {}))
    parameters = [*inspect.signature(wrapping.make).parameters.values()][1:]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        known = [each.name for each in parameters]
        for key in wrapping.kwargs.keys() - known:
            raise SettingError(f"The wrapper {wrapping.name} has no argument {key!r}. {suggest(str(key), known)}")
    if wrapping.name in _KNOWN:  # Gymnasium insists on tuples, which a settings file doesn't have
        sizes = {key: tuple(x) for key, x in wrapping.kwargs.items() if key in _SIZES and isinstance(x, list)}
        wrapping.kwargs.update(sizes)
    if wrapping.name == "AtariPreprocessing" and wrapping.kwargs.get("terminal_on_life_loss"):
        raise SettingError("terminal_on_life_loss would report one life's score as a game's. Leave it out.")
    return wrapping


def _find(name: str) -> tuple[str, Callable[..., gym.Env]]:
    module, _, short = name.replace(":", ".").rpartition(".")
    if not module or _is_a_librarys(module):
        if short in _REFUSED:
            raise SettingError(f"The wrapper {short} {_REFUSED[short]} instead.")
        for known, make in _KNOWN.items():
            if known.lower() == short.lower():
                return known, make
    users = {_full_name(cls): cls for cls in _subclasses(gym.Wrapper) if not _is_a_librarys(cls.__module__)}
    # A package may offer a class that one of its modules defines.
    found = [full for full in users if full.endswith(f".{short}") and full.startswith(f"{module}." if module else "")]
    if name in users or len(found) == 1:
        full = name if name in users else found[0]
        return full, users[full]
    if found:
        raise SettingError(f"The wrapper {name} may be {' or '.join(found)}. Give its full name.")
    if module and not _is_a_librarys(module):
        raise SettingError(
            f"The wrapper {name} isn't defined. A name never causes an import, so import its module first "
            f"(on the command line: --allow {module})."
        )
    raise SettingError(f"There is no wrapper {name!r}. {suggest(short, _KNOWN)} Your own needs --allow MODULE.")


def _is_a_librarys(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _subclasses(cls: type) -> Iterator[type]:
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield child
        yield from _subclasses(child)


def wrap(env: gym.Env, wrappings: Iterable[Wrapping]) -> gym.Env:
    """Each wrapper keeps a note of how it was made, for `unwrap`."""
    for wrapping in wrappings:
        try:
            wrapped = wrapping.make(env, **wrapping.kwargs)
        except (TypeError, ValueError, LookupError, AssertionError, gym.error.Error) as error:
            env.close()
            if isinstance(error, PacelineError):
                raise
            reason = " ".join(str(error).split()) or repr(error)
            raise EnvError(f"The wrapper {wrapping.name} can't be made with {wrapping.kwargs}: {reason}") from error
        vars(wrapped)["_made_from"], env = (env, wrapping), wrapped
    return env


def wrappers_of(env: Any) -> Iterator[gym.Wrapper]:
    """Outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def unwrap(env: Any) -> tuple[Any, list[Wrapping]]:
    """The env below the wrappers that `wrap` gave it, and those, innermost first."""
    wrappings: list[Wrapping] = []
    while isinstance(env, gym.Wrapper):
        if "_made_from" in vars(env):
            env, wrapping = vars(env)["_made_from"]
            wrappings.insert(0, wrapping)
        elif (
            is_a(env, "Monitor") or env.spec is env.env.spec
        ):  # a wrapper that is no part of the task, such as a recorder
            env = env.env
        else:
            break
    return env, wrappings
