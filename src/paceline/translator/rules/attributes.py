"""Attributes, found as Python finds them: in descriptors, in the object, and then along its classes."""

import collections
import dataclasses
import enum
import functools
import types
from collections.abc import Callable
from typing import Any

from paceline.translator.calls import call, rule
from paceline.translator.code import Code
from paceline.translator.kinds import ABSENT, MISSING, Container, Fixed, Opaque, Record, Scalar, join, name_of
from paceline.translator.program import LIBRARY, RULES
from paceline.translator.rules.primitives import known, note_write
from paceline.translator.source import can_change, is_foreign
from paceline.translator.survey import COLLECTIONS, FIELDS
from paceline.translator.values import FALSE, TRUE, UNBOUND, Value, of, record

_TUPLE_FIELD = type(vars(functools._CacheInfo)["hits"])  # noqa: SLF001 (the class of a named tuple's fields has no name)
Otherwise = Callable[[], Value]


class OwnAttributes:
    """Stands for an object's `__dict__`, of which compiled code can only ask whether it has a name."""

    def __contains__(self, name: str) -> bool:
        raise NotImplementedError


def has_attributes(value: Value) -> bool:
    return isinstance(value.kind, Container) and value.cls not in COLLECTIONS


def find(code: Code, cls: type, name: str, after: type | None = None) -> tuple[Any, Any]:
    """A class attribute as it is stored, and the class that has it."""
    bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
    is_inherited = any(name in vars(base) for base in bases[:-1])  # then an override may be added later
    for base in bases:
        found = vars(base).get(name, MISSING)
        if can_change(base) and (hasattr(type(found), "__get__") or (found is MISSING and is_inherited)):
            code.program.bindings.setdefault(
                (id(base), name), (functools.partial(vars(base).get, name, MISSING), found)
            )
        if found is not MISSING:
            if isinstance(found, types.FunctionType) and found not in RULES and _is_generated(base, found):
                RULES["generated"](base, name, found)
            return found, base
    return MISSING, None


def _is_generated(cls: type, function: Any) -> bool:
    if dataclasses.is_dataclass(cls):
        return function.__code__.co_filename == "<string>"
    return hasattr(cls, "_fields") and function.__code__.co_filename == collections.__file__


def method(code: Code, value: Value, name: str) -> Value | None:
    """A special method, which only a class can give."""
    found, base = find(code, value.cls, name)
    if found is MISSING or found is None:
        return None
    if isinstance(value.kind, Opaque):
        code.refuse(value.kind.complaint)
    return _bound(code, value, value.cls, found, base, name)


def _bound(code: Code, receiver: Value | None, cls: type, found: Any, base: Any, name: str) -> Value:
    if isinstance(found, staticmethod):
        return code.lift(found.__func__)
    if isinstance(found, classmethod):
        return record(types.MethodType, [code.lift(found.__func__), code.lift(cls)])
    if not hasattr(type(found), "__get__"):
        return (
            code.lift(found)
            if not can_change(base)
            else code.binding(base, name, functools.partial(vars(base).get, name, MISSING))
        )
    if receiver is None or isinstance(found, types.ClassMethodDescriptorType):
        return code.lift(getattr(cls, name))
    if hasattr(type(found), "__set__") and (found in RULES or found in LIBRARY):
        return call(code, of(Fixed(found)), receiver)
    if isinstance(found, property):
        return call(code, found.fget, receiver)
    if isinstance(found, _TUPLE_FIELD):
        return receiver.parts[cls._fields.index(name)]  # type: ignore[attr-defined]
    if isinstance(found, functools.cached_property):
        set_own(code, receiver, name, result := call(code, found.func, receiver))
        return result
    if type(found).__name__ == "instancemethod":  # as pybind11 makes them
        found = found.__func__
    if not callable(found):
        code.refuse(f"the attribute {name} of {name_of(cls)} isn't supported")
    return record(types.MethodType, [of(Fixed(found)), receiver])


def own(code: Code, owner: Value, name: str, otherwise: Otherwise) -> Value:
    """From the object itself."""
    kind = owner.kind
    code.program.survey.open_attribute(kind, name)
    type_ = code.cell(kind, name)
    present = tuple(each for each in type_ if each.variant != ABSENT.variant)
    if not present:
        return otherwise()
    offset = 8 + 16 * code.program.slot(kind, name)
    if present == type_ and not code.cell(kind, "#born"):
        return code.read_slot(type_, owner.word, offset)
    is_there = code.compare("ne", code.load(owner.word, offset), code.program.tag(ABSENT))
    return code.choose(is_there, lambda: code.read_slot(present, owner.word, offset), otherwise)


def set_own(code: Code, owner: Value, name: str, value: Value) -> None:
    code.program.survey.open_attribute(owner.kind, name)
    note_write(code, owner)
    code.write_slot(value, owner.word, 8 + 16 * code.program.slot(owner.kind, name))
    owner.kind.widen(name, join((), value.type))


def attribute(code: Code, owner: Value, name: str, otherwise: Otherwise) -> Value:
    kind, cls = owner.kind, owner.cls
    if cls is super:
        after, receiver = owner.virtual
        is_class = isinstance(receiver.known, type)
        cls = receiver.known if is_class else receiver.cls
        found, base = find(code, cls, name, after)
        return otherwise() if found is MISSING else _bound(code, None if is_class else receiver, cls, found, base, name)
    if name == "__class__":
        return code.lift(cls)
    if name == "__dict__" and has_attributes(owner) and cls not in FIELDS:
        return record(OwnAttributes, [owner])
    if isinstance(kind, Fixed):
        return _of_known(code, kind.value, name, otherwise)
    if isinstance(kind, Opaque):
        code.refuse(kind.complaint)
    if issubclass(cls, enum.Enum) and name in ("value", "name"):
        return own(code, owner, f"_{name}_", otherwise)
    if name in FIELDS.get(cls, ()):
        return own(code, owner, name, otherwise)
    found, base = find(code, cls, name)

    def from_class() -> Value:
        if found is not MISSING and not is_slot:
            return _bound(code, owner, cls, found, base, name)
        fallback = method(code, owner, "__getattr__")
        return otherwise() if fallback is None else call(code, fallback, name)

    is_slot = has_attributes(owner) and isinstance(found, types.MemberDescriptorType)
    if has_attributes(owner) and isinstance(find(code, cls, "__getattribute__")[0], types.FunctionType):
        code.refuse(f"{cls.__name__} defines __getattribute__")
    if not has_attributes(owner) or (hasattr(type(found), "__set__") and not is_slot):
        return from_class()
    return own(code, owner, name, from_class)


def _of_known(code: Code, thing: Any, name: str, otherwise: Otherwise) -> Value:
    if (
        isinstance(thing, types.ModuleType)
        and not is_foreign(types.SimpleNamespace(__module__=thing.__name__))
        and name in vars(thing)
    ):
        return code.binding(vars(thing), name, functools.partial(vars(thing).get, name, MISSING))
    if (
        isinstance(thing, type)
        and not is_foreign(thing)
        and not (issubclass(thing, enum.Enum) and name in thing.__members__)
    ):
        found, base = find(code, thing, name)
        if found is not MISSING:
            return _bound(code, None, thing, found, base, name)
    if not hasattr(thing, name):
        return otherwise()
    found = getattr(thing, name)
    is_bound = getattr(found, "__self__", None) is thing and not isinstance(thing, type | types.ModuleType)
    return (
        record(types.MethodType, [of(Fixed(getattr(type(thing), name))), code.lift(thing)])
        if is_bound
        else code.lift(found)
    )


@rule(getattr, split=False)
def _getattr(code: Code, owner: Value, name: Value, default: Value | None = None) -> Value:
    def otherwise() -> Value:
        return default or code.throw(AttributeError)

    return code.split([owner], lambda one: attribute(code, one, known(code, name, "an attribute's name"), otherwise))


@rule(hasattr)
def _hasattr(code: Code, owner: Value, name: Value) -> Value:
    if (
        not has_attributes(owner)
        and not isinstance(owner.kind, Fixed | Opaque)
        and isinstance(owner.kind, Scalar | Record | Container)
    ):
        return code.lift(hasattr(owner.cls, known(code, name, "an attribute's name")))
    found = _getattr(code, owner, name, UNBOUND)
    return code.split([found], lambda one: FALSE if one.kind.variant == ABSENT.variant else TRUE)


@rule(OwnAttributes.__contains__)
def _has_own(code: Code, attributes: Value, name: Value) -> Value:
    found = own(code, attributes.parts[0], known(code, name, "an attribute's name"), lambda: UNBOUND)
    return code.split([found], lambda one: FALSE if one.kind.variant == ABSENT.variant else TRUE)


@rule("own")
def _own(code: Code, owner: Value, name: Value) -> Value:
    return own(code, owner, name.known, lambda: code.throw(AttributeError))


@rule(setattr, split=False)
def _setattr(code: Code, owner: Value, name: Value, value: Value) -> None:
    def on_one(one: Value) -> None:
        if isinstance(one.kind, Fixed) and one.known is not None:
            code.refuse("it assigns to a module or a class. Keep what changes in the object")
        if not has_attributes(one):
            code.refuse(f"the attributes of {name_of(one.cls)} can't be assigned")
        custom = find(code, one.cls, "__setattr__")[0]
        call(code, custom if isinstance(custom, types.FunctionType) else object.__setattr__, one, name, value)

    code.split([owner], on_one)


@rule(object.__setattr__, split=False)
def _plain_setattr(code: Code, owner: Value, name: Value, value: Value) -> None:
    found = find(code, owner.cls, known(code, name, "an attribute's name"))[0]
    if isinstance(found, property) and found.fset is not None:
        call(code, found.fset, owner, value)
    elif isinstance(found, types.MemberDescriptorType) or (
        owner.cls.__dictoffset__ and not hasattr(type(found), "__set__")
    ):
        set_own(code, owner, name.known, value)
    else:
        code.refuse(f"the attribute {name.known} can't be assigned")
