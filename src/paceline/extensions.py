"""Internal. What the core leaves to the packages above it. `paceline/__init__.py` says which package gives what.

Each is imported on first use, so a program pays only for what it uses.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import IO, Any, Generic, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, str] = {}
"""For each function below, the "module:name" of the one that stands in its place."""
MEMBERS: dict[str, tuple[str, list[str]]] = {}
"""For each extensible class, the "module:name" of a class that has more members for it, and their names."""
WRAPPERS: dict[str, str] = {}
"""For each `wrapped` function, by its qualified name, the "module:name" of the one that is called around it."""
WATCHERS: dict[str, tuple[str, frozenset[str]]] = {}
"""For each extensible class, the "module:name" of a function that does its assignments to some names, and those."""


class Buffer:
    """The base of the buffers that the core only names in its settings and files. A package above it uses them."""


_resolve = functools.cache(pkgutil.resolve_name)


def wrapped(function: _Function) -> _Function:
    """Calls go to the function that `WRAPPERS` lists, which gets this one as its first argument."""
    if (source := WRAPPERS.get(function.__qualname__)) is None:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _resolve(source)(function, *args, **kwargs)

    return call  # type: ignore[return-value]


class _Replaceable(Generic[_Arguments, _Result]):
    def __init__(self, default: Callable[_Arguments, _Result]) -> None:
        self._default = default

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        source = FUNCTIONS.get(self._default.__name__)
        return (_resolve(source) if source else self._default)(*args, **kwargs)


@_Replaceable
def read_foreign_file(stream: IO[bytes], name: str) -> tuple[str, dict[str, Any]]:
    """The kind and the content that a file of ours would have in place of another library's."""
    raise ValueError("another library's file")


@_Replaceable
def define_foreign_classes() -> None:
    """Defines the classes outside the core that a file may name."""


@_Replaceable
def adapt_env(env: Any) -> Any:
    """Another library's batch of envs as an `Envs`, or None if `env` isn't one."""


@_Replaceable
def normalization_of(env: Any) -> Any:
    """The `Normalization` of another library's wrapper, also one that no longer wraps any env, or None."""


@_Replaceable
def adapt_callbacks(callbacks: list[Any], arguments: dict[str, Any]) -> Any:
    """One `Callback` that runs callbacks of another kind. `arguments` are those of `learn`."""
    raise TypeError(f"{callbacks[0]!r} is no Callback.")


@_Replaceable
def adapt_arguments(arguments: dict[str, Any], is_loading: bool) -> dict[str, Any]:
    """The arguments of an agent's constructor or of `load`, in the core's terms."""
    return arguments


@_Replaceable
def adapt_custom_objects(custom_objects: dict[str, Any], content: dict[str, Any]) -> dict[str, Any]:
    """Those of `load`'s that apply to a file with this content."""
    return custom_objects


@_Replaceable
def adapt_algorithm(cls: type) -> None:
    """Checks and completes a new subclass of `Agent`."""


@_Replaceable
def export_policy(policy: Any, file: Any, deterministic: bool, stats: Any) -> dict[str, Any]:
    raise NotImplementedError


@_Replaceable
def batch_games(envs: list[Any]) -> Any:
    raise NotImplementedError


@_Replaceable
def fit_to_game(envs: Any, settings: Any, policy: Any) -> tuple[Any, Any]:
    """A new agent's envs and settings, as they are to be for each other."""
    return envs, settings


@_Replaceable
def take_seats(envs: Any, learner: Any, saved: dict[str, Any]) -> None:
    """Gives the envs that a learner is about to train on the company that its settings ask for."""


@_Replaceable
def pretrain(agent: Any, data: Any, options: dict[str, Any]) -> None:
    raise NotImplementedError


def extensible(cls: _Class) -> _Class:
    """Gives a class the members that `MEMBERS` lists for it, and the watcher that `WATCHERS` does."""
    source, names = MEMBERS.get(cls.__name__, ("", []))
    for name in names:
        setattr(cls, name, _Placeholder(cls, name, source))
    if cls.__name__ in WATCHERS:
        _watch(cls, *WATCHERS[cls.__name__])
    return cls


def _watch(cls: Any, source: str, names: frozenset[str]) -> None:
    def assign(self: Any, name: str, value: Any) -> None:
        if name in names:
            _resolve(source)(super(cls, self).__setattr__, self, name, value)
        else:
            super(cls, self).__setattr__(name, value)

    cls.__setattr__ = assign


class _Placeholder:
    """Puts the real member in its own place when it is first read or assigned."""

    def __init__(self, cls: type, name: str, source: str) -> None:
        self._cls, self._name, self._source = cls, name, source

    def _replace(self) -> Any:
        setattr(self._cls, self._name, member := inspect.getattr_static(_resolve(self._source), self._name))
        return member

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        member, own = self._replace(), getattr(instance, "__dict__", {})
        is_hidden = self._name in own and not hasattr(member, "__set__")
        return own[self._name] if is_hidden else member.__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        member = self._replace()
        if hasattr(member, "__set__"):
            member.__set__(instance, value)
        else:
            vars(instance)[self._name] = value


def is_a(value: Any, *names: str) -> bool:
    """`isinstance` by the names of classes, so that another library's count without being imported."""
    return any(cls.__name__ in names for cls in type(value).__mro__)
