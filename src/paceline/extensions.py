"""Internal. What the core leaves to the packages above it. `paceline/__init__.py` says which package gives what.

Each is imported on first use, so a program pays only for what it uses.
"""

import pkgutil
from collections.abc import Callable
from typing import IO, Any, Generic, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)

FUNCTIONS: dict[str, str] = {}
"""For each function below, the "module:name" of the one that stands in its place."""
MEMBERS: dict[str, tuple[str, list[str]]] = {}
"""For each extensible class, the "module:name" of a class that has more members for it, and their names."""


class _Replaceable(Generic[_Arguments, _Result]):
    def __init__(self, default: Callable[_Arguments, _Result]) -> None:
        self._default = default

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        source = FUNCTIONS.get(self._default.__name__)
        return (pkgutil.resolve_name(source) if source else self._default)(*args, **kwargs)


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
def adapt_algorithm(cls: type) -> None:
    """Checks and completes a new subclass of `Agent`."""


@_Replaceable
def export_onnx(policy: Any, file: Any, deterministic: bool, stats: Any) -> dict[str, Any]:
    raise NotImplementedError


def extensible(cls: _Class) -> _Class:
    """Gives a class the members that `MEMBERS` lists for it."""
    source, names = MEMBERS.get(cls.__name__, ("", []))
    for name in names:
        setattr(cls, name, _Placeholder(cls, name, source))
    return cls


class _Placeholder:
    """Puts the real member in its own place when it is first read or assigned."""

    def __init__(self, cls: type, name: str, source: str) -> None:
        self._cls, self._name, self._source = cls, name, source

    def _replace(self) -> Any:
        setattr(self._cls, self._name, member := getattr(pkgutil.resolve_name(self._source), self._name))
        return member

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self._replace().__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        member = self._replace()
        if isinstance(member, property):
            member.__set__(instance, value)
        else:
            vars(instance)[self._name] = value


def is_a(value: Any, *names: str) -> bool:
    """`isinstance` by the names of classes, so that another library's count without being imported."""
    return any(cls.__name__ in names for cls in type(value).__mro__)
