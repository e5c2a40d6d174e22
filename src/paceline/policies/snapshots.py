"""The state of a user's objects as plain data, and back, without pickle.

A plain value is saved whole. Any other object must exist again on loading, and gets its state back in place.
"""

import collections
import random
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from paceline.engine.devices import CPU
from paceline.errors import FileError
from paceline.policies import recipes
from paceline.schedules import Schedule

Snapshot = dict[str, Any]
"""Its "kind", and what that kind needs."""

_MAX_DEPTH = 8
_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, collections.deque)}
_DICTS: dict[str, Any] = {each.__name__: each for each in (dict, collections.OrderedDict, collections.Counter)}
_BIT_GENERATORS = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
_NO_STATE = {*recipes.OF_ANY_MODULE, "_arguments", "_as_built"}


class Taker:
    """Takes snapshots, and notes in `unsaved` what it must leave out. It passes over what is saved `elsewhere`."""

    def __init__(self, elsewhere: Iterable[Any] = ()) -> None:
        self._seen = {id(each) for each in elsewhere}
        self.unsaved: list[str] = []

    def take(self, value: Any, name: str, is_remade: bool, depth: int = 0) -> Snapshot | None:
        """`is_remade` says that loading will find an object like `value` in its place."""
        if id(value) in self._seen:
            return None
        if (plain := _as_value(value)) is not None:
            return plain
        if not is_remade and (whole := self._as_module(value)):
            return whole
        if not is_remade or depth > _MAX_DEPTH:
            self.unsaved.append(f"{name} (a {type(value).__name__})")
        if isinstance(value, type | ModuleType | torch.device | torch.dtype | np.dtype) or hasattr(value, "__name__"):
            return None  # such as a function, which has no state
        self._seen.add(id(value))
        if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            is_open = isinstance(value, nn.Module) and is_remade and recipes.is_users(type(value))
            own = self._parts(vars(value), name, depth) if is_open else {}
            if (state := _as_value(dict(value.state_dict()))) is not None:
                return {"kind": "state", "state": state, "attributes": own}
        if not is_remade or depth > _MAX_DEPTH:
            return None
        if isinstance(value, dict) and (state := _as_value(dict(value))) is not None:
            return {"kind": "entries", "state": state}
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return {"kind": "items", "items": self._parts({str(key): item for key, item in items}, name, depth)}
        if isinstance(value, torch.Generator | random.Random):
            position = value.get_state() if isinstance(value, torch.Generator) else value.getstate()
            return {"kind": "random", "state": _as_value(position)}
        if type(value).__module__.startswith("paceline.engine."):
            return None  # such as a captured function
        if _shows_its_state(type(value)):
            return {"kind": "object", "attributes": self._parts(vars(value), name, depth)}
        self.unsaved.append(f"{name} (a {type(value).__name__})")
        return None

    def _as_module(self, value: Any) -> Snapshot | None:
        """None unless it is a module that a file can hold whole, and shares no part with what is saved elsewhere."""
        if not isinstance(value, nn.Module) or any(id(part) in self._seen for part in value.modules()):
            return None
        if any(recipes.search_unsaved(data := recipes.encode(value), "module")):
            return None
        self._seen.add(id(value))
        state = _as_value(dict(value.state_dict())) if isinstance(value, recipes.Recipe) else None
        return {"kind": "value", "type": "module", "value": data, "state": state}

    def _parts(self, parts: dict[str, Any], name: str, depth: int) -> dict[str, Snapshot]:
        own = {key: part for key, part in parts.items() if key not in _NO_STATE}
        taken = {key: self.take(part, f"{name}.{key}", True, depth + 1) for key, part in own.items()}
        return {key: snapshot for key, snapshot in taken.items() if snapshot}


def _shows_its_state(cls: type) -> bool:
    """Whether its attributes are its state. Those of another library's object may be files, threads or globals."""
    is_known = cls is SimpleNamespace or issubclass(cls, recipes.Recipe) or cls.__name__ == "RunningMeanStd"
    return bool(cls.__dictoffset__) and (is_known or recipes.is_users(cls))


def _as_value(value: Any, depth: int = 0) -> Snapshot | None:
    """None unless the whole of `value` can be made again."""
    kind = type(value).__name__
    if type(value) in _SCALARS or isinstance(value, np.bool_ | np.integer | np.floating | Space | Schedule):
        return {"kind": "value", "type": "encoded", "value": recipes.encode(value)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"kind": "value", "type": "array", "value": value}
    if isinstance(value, Tensor) and value.dtype != torch.bfloat16 and not value.is_complex():
        return {"kind": "value", "type": "parameter" if isinstance(value, nn.Parameter) else "tensor", "value": value}
    if isinstance(value, Path):
        return {"kind": "value", "type": "path", "value": str(value)}
    if isinstance(value, np.random.Generator | np.random.RandomState):
        state = value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(legacy=False)
        return {"kind": "value", "type": kind, "value": state}
    if depth > 4 * _MAX_DEPTH or type(value) not in (*_COLLECTIONS.values(), *_DICTS.values()):
        return None
    items = [*value.items()] if kind in _DICTS else [*value]
    extent = {"maxlen": value.maxlen} if kind == "deque" else {}
    if all(type(item) in _SCALARS for item in items):
        return {"kind": "value", "type": kind, "value": items, **extent}
    taken = [_as_value(item, depth + 1) for item in items]
    return None if None in taken else {"kind": "value", "type": kind, "value": taken, **extent}


def is_value(snapshot: Snapshot) -> bool:
    return bool(snapshot["kind"] == "value")


def _made(snapshot: Any, device: torch.device) -> Any:
    if not isinstance(snapshot, dict):
        return snapshot
    kind, value = snapshot["type"], snapshot["value"]
    match kind:
        case "encoded":
            return recipes.decode(value)
        case "module":
            module = recipes.decode(value)
            if snapshot["state"]:
                module.load_state_dict(_made(snapshot["state"], CPU))
            return module.to(device)
        case "array":
            return np.array(value)
        case "tensor" | "parameter":
            tensor = torch.tensor(np.asarray(value), device=device)
            return nn.Parameter(tensor, tensor.is_floating_point()) if kind == "parameter" else tensor
        case "path":
            return Path(value)
        case "Generator" | "RandomState":
            bits = _BIT_GENERATORS[value["bit_generator"]]()
            bits.state = value
            return np.random.Generator(bits) if kind == "Generator" else np.random.RandomState(bits)
    items = [_made(item, device) for item in value]
    if kind in _DICTS:
        return _DICTS[kind](dict(items))
    return collections.deque(items, snapshot["maxlen"]) if kind == "deque" else _COLLECTIONS[kind](items)


def restore(current: Any, snapshot: Snapshot, device: torch.device = CPU) -> Any:
    """Gives what is to take the place of `current`, which is `current` itself wherever something may refer to it."""
    if snapshot["kind"] == "value":
        return _merged(current, _made(snapshot, device))
    state = _made(snapshot.get("state"), CPU)
    match snapshot["kind"]:
        case "state":
            current.load_state_dict(state)
        case "entries":
            current.clear()
            current.update(state)
        case "random":
            (current.set_state if isinstance(current, torch.Generator) else current.setstate)(state)
        case "items":
            for key in current if isinstance(current, dict) else range(len(current)):
                saved = snapshot["items"].get(str(key))
                if saved and (item := restore(current[key], saved, device)) is not current[key]:
                    current = _with_item(current, key, item)
    for name, saved in snapshot.get("attributes", {}).items():
        if recipes.can_assign(current, name) and (name in vars(current) or is_value(saved)):
            vars(current)[name] = restore(vars(current).get(name), saved, device)
    return current


def _with_item(container: Any, key: Any, item: Any) -> Any:
    if isinstance(container, tuple):
        return getattr(container, "_make", tuple)([*container[:key], item, *container[key + 1 :]])
    container[key] = item
    return container


def _merged(current: Any, value: Any) -> Any:
    """`value`, but with the tensors and generators of `current` taking its values, since others may hold them."""
    if isinstance(current, Tensor) and isinstance(value, Tensor):
        if (current.shape, current.dtype) != (value.shape, value.dtype):
            return value.to(current.device)
        current.detach().copy_(value)
        return current
    if type(current) is type(value) is np.random.Generator:
        current.bit_generator.state = value.bit_generator.state
        return current
    if type(current) is type(value) is np.random.RandomState:
        current.set_state(value.get_state(legacy=False))
        return current
    if type(current) is type(value) is dict:
        return {key: _merged(current.get(key), item) for key, item in value.items()}
    if type(current) is type(value) and type(value) in (list, tuple) and len(current) == len(value):
        return type(value)(map(_merged, current, value))
    return value


def describe_object(made: Any, name: str) -> Snapshot:
    """For an object that nothing makes again on loading. It can be rebuilt if all its attributes are plain values."""
    taker = Taker()
    attributes = {key: taker.take(value, f"{name}.{key}", False) for key, value in vars(made).items()}
    recipes.warn_of_unsaved(taker.unsaved, f"After loading, assign {name} again.")
    return {"name": recipes.class_name(type(made)), "attributes": None if taker.unsaved else attributes}


def rebuild_object(saved: Snapshot, base: type) -> Any:
    if saved["attributes"] is None:
        raise FileError(f"The file lacks a part of its {saved['name']}.")
    blank = object.__new__(recipes.find_class(saved["name"], base))
    return restore(blank, {"kind": "object", "attributes": saved["attributes"]})


def fingerprint(value: Any) -> Any:
    """Equal for two moments only if nothing within `value` has changed between them, as far as it can be saved."""

    def frozen(part: Any) -> Any:
        if isinstance(part, dict | list):
            return [frozen(item) for item in (part.values() if isinstance(part, dict) else part)]
        part = part.numpy(force=True) if isinstance(part, Tensor) else part
        return part.tobytes() if isinstance(part, np.ndarray) else repr(part)

    return frozen(Taker().take(value, "", True) or id(value))
