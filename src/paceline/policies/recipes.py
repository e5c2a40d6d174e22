"""Constructor arguments as plain data and back, without pickle and without importing anything."""

import contextlib
import contextvars
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import nn

from paceline import extensions, spaces
from paceline.errors import FileError, UnknownSettingError, suggest
from paceline.experience import Replay
from paceline.schedules import Schedule

OF_ANY_MODULE = frozenset(vars(nn.Module()))


class RecordsArguments(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        check_keywords(cls, kwargs)
        instance = super().__call__(*args, **kwargs)
        instance._note_arguments(args, kwargs)  # noqa: SLF001
        return instance

    @property
    def __signature__(cls) -> inspect.Signature:
        """Or help() and editors would show that of `__call__`."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=[*signature.parameters.values()][1:])


class Recipe(metaclass=RecordsArguments):
    """An object that a file may ask for, because calling its class with saved arguments makes it again."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def _note_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arguments = args, kwargs
        self._finish()

    def _finish(self) -> None:
        """Runs after the outermost `__init__`."""


def arguments_of(made: Recipe) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that would make it again. Code that changes its form updates the dict in place."""
    return made._arguments  # noqa: SLF001


class LostSchedule(Schedule):
    """In place of a function that an old file holds only as code. An agent that has one can act, but not learn."""

    def __init__(self, source: str) -> None:
        super().__init__([(0.0, 0.0)])
        self.source = source

    def complaint(self, setting: str) -> str:
        return (
            f"{setting} was {self.source}, which the file holds only as code. To go on training, give it again: "
            f'load(..., custom_objects={{"{setting}": ...}}), or on the command line --set {setting}=VALUE.'
        )

    def __repr__(self) -> str:
        return f"<lost: {self.source}>"


def keywords_of(cls: type) -> set[str]:
    """The arguments of `cls`, and of the base classes that it hands `**kwargs` to."""
    names: set[str] = set()
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = [*inspect.signature(vars(base)["__init__"]).parameters.values()][1:]
            names |= {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                break
    return names


def check_keywords(cls: type, given: Iterable[str]) -> None:
    """A class of the user's that takes `**kwargs` may use any name."""
    takes_any = inspect.getfullargspec(cls.__init__).varkw and not cls.__module__.startswith("paceline.")  # type: ignore[misc]
    known = keywords_of(cls)
    for name in () if takes_any else set(given) - known:
        raise UnknownSettingError(f"{cls.__name__} has no argument {name!r}. {suggest(name, known)}")


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str, *bases: type) -> Any:
    """The class called `name` among those already defined that descend from one of `bases`.

    A class in another module will do if it is the only one of that name: a script's `__main__`
    becomes an ordinary module when it is imported.
    """
    module, _, qualified = name.partition(":")
    if not any(class_name(cls) == name for base in bases for cls in descendants(base)):
        extensions.define_foreign_classes()
    # A pickle that holds a copy of a class has only the last part of its name.
    namesakes = {
        cls: None for base in bases for cls in descendants(base) if qualified in (cls.__qualname__, cls.__name__)
    }
    exact = [cls for cls in namesakes if cls.__module__ == module]
    if module.startswith("paceline."):  # ours may have moved to another module since the file was written
        for package in (module.split(".")[:2], ["paceline"]):
            exact = exact or [cls for cls in namesakes if cls.__module__.split(".")[: len(package)] == package]
    if exact or len({cls.__module__ for cls in namesakes}) == 1:
        return (exact or list(namesakes))[-1]
    raise FileError(
        f"The file uses the class {qualified} from {module}. Opening a file never imports anything, so import "
        f"the module that defines it first (on the command line: --allow MODULE)."
    )


def descendants(cls: type) -> Iterator[Any]:
    yield cls
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        yield from descendants(child)


def encode(value: Any) -> Any:
    """`value` as JSON data and arrays. What has no such form is only described."""
    if value is None or isinstance(value, bool | int | float | str | np.ndarray | np.generic):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"@": "tuple", "items": [encode(item) for item in value]}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value) and "@" not in value:
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, dict):
        return {"@": "dict", "items": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, torch.Tensor):
        return {"@": "tensor", "values": value}
    if isinstance(value, Space):
        return {"@": "space", **spaces.describe(value)}
    if isinstance(value, LostSchedule):
        return {"@": "lost schedule", "source": value.source}
    if isinstance(value, Schedule):
        return {"@": "schedule", "points": value.points}
    if isinstance(value, type):
        return {"@": "class", "name": class_name(value)}
    if type(value) is functools.partial and isinstance(value.func, type):
        return {"@": "partial", **encode({"class": value.func, "args": [*value.args], "kwargs": value.keywords})}
    if isinstance(value, Recipe):
        args, kwargs = arguments_of(value)
        return {"@": "object", "name": class_name(type(value)), "args": encode([*args]), "kwargs": encode(kwargs)}
    if isinstance(value, nn.Module) and (data := _encode_module(value)) is not None:
        return data
    return {"@": "unsaved", "repr": repr(value)[:200]}


def is_users(cls: type) -> bool:
    """Whether it is defined outside Python's own library, the installed packages and Paceline."""
    package = cls.__module__.partition(".")[0]
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return not (is_installed or package in sys.stdlib_module_names or package == "paceline")


def _is_plain_module(cls: type) -> bool:
    """Whether its attributes, parameters and children are all that there is to one."""
    is_special = issubclass(cls, Recipe | nn.RNNBase) or hasattr(cls, "cls_to_become")
    return not is_special and (cls.__module__.startswith(("torch.nn.modules.", "paceline.")) or is_users(cls))


def _encode_module(module: nn.Module) -> dict[str, Any] | None:
    """None unless it is made only of plain values, tensors and such modules, without hooks or tied weights."""
    own = vars(module)
    has_hooks = any(own[name] for name in OF_ANY_MODULE if name.endswith("hooks"))
    has_ties = len([*module.named_parameters(remove_duplicate=False)]) > len([*module.parameters()])
    if has_hooks or has_ties or not _is_plain_module(type(module)):
        return None
    attributes = {name: value for name, value in own.items() if name not in OF_ANY_MODULE}
    if any(isinstance(x, nn.Module | nn.Parameter) for x in _leaves(attributes)):
        return None  # such a reference to a part would come back as a copy
    frozen = [name for name, x in own["_parameters"].items() if x is not None and not x.requires_grad]
    parts = {name: own[f"_{name}"] for name in ("parameters", "buffers", "modules")}
    parts |= {"unstored": sorted(own["_non_persistent_buffers_set"]), "frozen": frozen, "training": module.training}
    data = {"@": "module", "name": class_name(type(module)), **encode(parts | {"attributes": attributes})}
    return None if any(search_unsaved(data, "module")) else data


def _decode_module(data: dict[str, Any]) -> nn.Module:
    """No constructor of the class runs."""
    cls = find_class(data["name"], nn.Module)
    if not _is_plain_module(cls):
        raise FileError(f"The file asks for a {cls.__name__}, which can't be made from data.")
    module = object.__new__(cls)
    nn.Module.__init__(module)
    attributes = decode(data["attributes"]).items()
    vars(module).update({name: x for name, x in attributes if name not in OF_ANY_MODULE and can_assign(module, name)})
    for name, x in decode(data["parameters"]).items():
        module.register_parameter(name, None if x is None else nn.Parameter(x, name not in data["frozen"]))
    for name, x in decode(data["buffers"]).items():
        module.register_buffer(name, x, persistent=name not in data["unstored"])
    for name, x in decode(data["modules"]).items():
        module.add_module(name, x)
    module.training = bool(data["training"])
    return module


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict | list | tuple):
        return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(item)]
    return [tree]


def can_assign(owner: Any, name: str) -> bool:
    """A file must not replace a method, a property, or Python's own workings."""
    return not name.startswith("__") and not hasattr(getattr(type(owner), name, None), "__get__")


def decode(data: Any, name: str = "value") -> Any:
    """The value that `encode` gave `data` for.

    `name` is the argument that `data` belongs to, and limits the classes that it may name.
    """
    if isinstance(data, list):
        return [decode(item, name) for item in data]
    if not isinstance(data, dict):
        return data
    match data.get("@"):
        case None:
            return {key: decode(item, key) for key, item in data.items()}
        case "tuple":
            return tuple(decode(data["items"], name))
        case "dict":
            return dict(decode(data["items"], name))
        case "tensor":
            return torch.from_numpy(np.array(data["values"]))
        case "space":
            return spaces.rebuild(data)
        case "schedule":
            return Schedule(data["points"])
        case "lost schedule":
            return LostSchedule(str(data["source"]))
        case "class":
            return find_class(data["name"], *_bases_for(name))
        case "module":
            return _decode_module(data)
        case "partial":
            return functools.partial(decode(data["class"], name), *decode(data["args"]), **decode(data["kwargs"]))
        case "object":
            cls = find_class(data["name"], Recipe)
            return cls(*decode(data["args"], name), **decode(data["kwargs"], name))
    raise FileError(f"{name} was {data['repr']}, which a file can't hold. Pass it again when loading.")


def unsaved_in(value: Any, name: str) -> list[str]:
    """The paths of the parts of `value` that `encode` can only describe."""
    return [*dict.fromkeys(search_unsaved(encode(value), name))]


def search_unsaved(data: Any, path: str) -> Iterator[str]:
    if isinstance(data, dict) and data.get("@") == "unsaved":
        yield path
    elif isinstance(data, dict):
        for key, item in data.items():
            yield from search_unsaved(item, path if "@" in data else f"{path}.{key}")
    elif isinstance(data, list):
        for item in data:
            yield from search_unsaved(item, path)


_is_quiet = contextvars.ContextVar("is_quiet", default=False)


def warn(message: str) -> None:
    if not _is_quiet.get():
        warnings.warn(message, stacklevel=2)


def warn_of_unsaved(names: list[str], cure: str) -> None:
    if names:
        warn(f"A file can't hold {', '.join(names)}. {cure}")


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """For a copy in memory, which gets by other means what a file lacks."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


@contextlib.contextmanager
def no_larger_than(weights: Any, leeway: int = 2**20) -> Iterator[None]:
    """Stops the building of networks far larger than the arrays in `weights`, before their memory is touched."""
    sizes = [leaf.size for leaf in _leaves(weights) if isinstance(leaf, np.ndarray)]
    thread, elements, tensors = threading.get_ident(), 2 * sum(sizes) + leeway, 2 * len(sizes) + 2**10

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal elements, tensors
        if threading.get_ident() == thread and parameter is not None and not nn.parameter.is_lazy(parameter):
            elements, tensors = elements - parameter.numel(), tensors - 1
            if elements < 0 or tensors < 0:
                raise FileError("The settings ask for far larger networks than the file has weights for.")

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def extractor_bases() -> list[type]:
    """Ours, and SB3's if it has been imported."""
    return [cls for cls in nn.Module.__subclasses__() if cls.__name__ == "BaseFeaturesExtractor"]


def _bases_for(name: str) -> list[type]:
    if name == "features_extractor_class":
        return extractor_bases()
    if name.endswith("_buffer_class"):
        return [Replay, extensions.Buffer]
    return [torch.optim.Optimizer if name == "optimizer_class" else nn.Module]
