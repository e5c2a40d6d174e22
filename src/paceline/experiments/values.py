"""Reads a setting as people type it: a Python literal or one of a few known names. Nothing is evaluated."""

import ast
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from paceline import policies
from paceline.errors import SettingError, suggest
from paceline.experiments.documents import MAX_DEPTH, MAX_INT_BITS, MAX_KEY_LENGTH
from paceline.schedules import Schedule

MAX_LENGTH = 10_000
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf"), "nan": float("nan")}
_CALLS: dict[str, Any] = {
    "dict": dict,
    "Schedule": Schedule,
    "Schedule.linear": Schedule.linear,
    "NormalActionNoise": policies.NormalActionNoise,
    "OrnsteinUhlenbeckActionNoise": policies.OrnsteinUhlenbeckActionNoise,
}
_CLASS_SETTINGS: dict[str, tuple[Any, type]] = {
    "activation_fn": (torch.nn, torch.nn.Module),
    "optimizer_class": (torch.optim, torch.optim.Optimizer),
    "features_extractor_class": (policies, policies.BaseFeaturesExtractor),
    "cnn_class": (policies, policies.BaseFeaturesExtractor),
}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`["gamma=0.9", "policy_kwargs.net_arch=[64, 64]"]` as nested dicts."""
    result: dict[str, Any] = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        keys = split_key(path)
        if not equals or not all(keys):
            raise SettingError(f"{assignment[:100]!r} must have the form KEY=VALUE, such as gamma=0.98.")
        result = merge(result, nested({".".join(keys): parse(keys[-1], text)}))
    return result


def split_key(path: str) -> list[str]:
    if len(path) > MAX_KEY_LENGTH or path.count(".") > MAX_DEPTH:
        raise SettingError(f"{path[:60]!r}... is too long for a setting's name, or has more than {MAX_DEPTH} dots.")
    return [key.strip().replace("-", "_") for key in path.split(".")]


def by_full_key(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """With each key in its one spelling. A setting's name takes any letter case, and what lies within it doesn't."""
    found = {}
    for key, value in mapping.items():
        first, *inner = split_key(str(key))
        if not all([first, *inner]) or (full := ".".join([first.lower(), *inner])) in found:
            raise SettingError(f"{key!r} is no setting's name, or is given twice.")
        found[full] = value
    return found


def nested(by_key: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` as `{"a": {"b": 1}}`."""
    settings: dict[str, Any] = {}
    for key, value in by_key.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        settings = merge(settings, value)
    return settings


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`changes` laid over `base`, within nested dicts too."""
    inner = {k: merge(base[k], v) for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | changes | inner


def parse_within(name: str, value: Any) -> Any:
    """`value` from a file, with each text in it parsed."""
    if isinstance(value, dict):
        return {key: parse_within(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [parse_within(name, item) for item in value]
    return parse(name, value) if isinstance(value, str) else value


def parse(name: str, text: str) -> Any:
    """The value that `text` gives the setting `name`. Text that is no expression stays text."""
    if len(text) > MAX_LENGTH:
        raise SettingError(f"The value of {name} is longer than {MAX_LENGTH:,} characters.")
    text = text.strip()
    try:
        tree = ast.parse(text, mode="eval").body
        is_text = isinstance(tree, ast.BinOp) or (isinstance(tree, ast.Name | ast.Attribute) and "#" in text)
        return text if is_text else _value(name, tree)  # such as data/prices, or run#1, which is no comment
    except (SyntaxError, RecursionError, MemoryError):
        if text.startswith(("[", "(", "{", "dict(")):
            raise SettingError(f"The value of {name} can't be read: {text[:100]}. Is a bracket missing?") from None
        return text


def _value(name: str, node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() as value) if value.bit_length() > MAX_INT_BITS:
            raise SettingError(f"The value of {name} has a number of over 300 digits.")
        case ast.Constant(value):
            return _named_class(name, value) if isinstance(value, str) and name in _CLASS_SETTINGS else value
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand) if isinstance(
            x := _value(name, operand), int | float
        ):
            return -x if isinstance(sign, ast.USub) else x
        case ast.List(items):
            return [_value(name, item) for item in items]
        case ast.Tuple(items):
            return tuple(_value(name, item) for item in items)
        case ast.Dict(keys, items) if all(isinstance(key, ast.Constant | ast.Name) for key in keys):
            names = [_value("", key) for key in keys if key]
            return {key: _value(key, item) for key, item in zip(names, items, strict=True)}
        case ast.Name() | ast.Attribute():
            word = ast.unparse(node)
            return _named_class(name, word) if name in _CLASS_SETTINGS else _WORDS.get(word.lower(), word)
        case ast.Call(function, args, keywords) if (called := ast.unparse(function)) in _CALLS:
            named = {keyword.arg or "": _value(keyword.arg or "", keyword.value) for keyword in keywords}
            try:
                return _CALLS[called](*(_value(name, arg) for arg in args), **named)
            except (TypeError, ValueError) as error:
                raise SettingError(f"{ast.unparse(node):.100} in {name} is not right: {error!s:.300}") from None
    raise SettingError(f"{ast.unparse(node)[:100]} in {name} can't be read. Use literals, or {', '.join(_CALLS)}.")


def _named_class(name: str, word: str) -> type:
    module, base = _CLASS_SETTINGS[name]
    known = {key: cls for key, cls in vars(module).items() if isinstance(cls, type) and issubclass(cls, base)}
    if name != "activation_fn":  # the user's own, once imported
        known = {cls.__name__: cls for cls in policies.recipes.descendants(base)} | known
    wanted = word.rpartition(".")[2]
    for key, cls in known.items():
        if key.lower() == wanted.lower():
            return cls
    raise SettingError(f"There is no {name} {word[:100]!r}. {suggest(wanted, known)}")
