"""Making, copying and classifying objects: plain ones, dataclasses, named tuples and enums."""

import dataclasses
import enum
import functools
import inspect
import operator
import types
import typing
from typing import Any

import numpy as np

from paceline.translator.calls import apply, call, rule
from paceline.translator.code import Code
from paceline.translator.kinds import MISSING, UNKNOWN, YES, Container, Fixed, HugeInteger, Opaque, Scalar, name_of
from paceline.translator.program import LIBRARY, RULES
from paceline.translator.rules.attributes import find, has_attributes, own, set_own
from paceline.translator.rules.primitives import known, new_container
from paceline.translator.survey import FIELDS, IDENTITY, attribute_names, has_plain_objects
from paceline.translator.values import FALSE, NONE, UNBOUND, Value, record


def new_object(code: Code, cls: type) -> Value:
    return new_container(code, cls, code.program.slot_count(Container(cls), code.function))


@rule(split=False)
def make(code: Code, cls: Value, /, **attributes: Value) -> Value:
    """An object with these attributes, without its constructor."""
    made = new_object(code, cls.known)
    for name, value in attributes.items():
        set_own(code, made, name, value)
    return made


@rule(types.SimpleNamespace, split=False)
def _namespace(code: Code, /, **attributes: Value) -> Value:
    return make(code, code.lift(types.SimpleNamespace), **attributes)


@rule((type, "call"), split=False)
def _construct(code: Code, callee: Value, /, *arguments: Value, **keywords: Value) -> Value:
    cls = callee.known
    if issubclass(cls, enum.Enum):
        return call(code, LIBRARY[enum.Enum, "call"], members_of(cls), *arguments)
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and "__new__" in vars(_named_base(cls)):
        given = _bound_arguments(code, cls, arguments, keywords)
        return record(cls, [code.lift(given[name]) for name in cls._fields])
    if (
        not has_plain_objects(cls)
        or cls in FIELDS
        or cls.__new__ is not object.__new__
        or type(cls).__call__ is not type.__call__
    ):
        code.refuse(f"objects of {name_of(cls)} can't be made in compiled code")
    made = new_object(code, cls)
    apply(code, code.lift(find(code, cls, "__init__")[0]), [made, *arguments], keywords)
    return made


def _named_base(cls: type) -> type:
    """The class that `namedtuple` made, unless a subclass has its own constructor."""
    base = next(base for base in cls.__mro__ if "__new__" in vars(base))
    return base if "_fields" in vars(base) else type("Other", (), {})


@functools.cache
def members_of(cls: Any) -> list[Any]:
    return list(cls)


def _bound_arguments(code: Code, function: Any, arguments: Any, keywords: dict[str, Value]) -> dict[str, Any]:
    try:
        bound = inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        code.throw(TypeError)
    bound.apply_defaults()
    return bound.arguments


@rule(object.__init__)
def _init(code: Code, made: Value) -> None:
    pass


def _dataclass_method(cls: Any, name: str, function: Any) -> None:
    """Registers a rule for a method that `dataclass` wrote, and that therefore has no source."""
    fields = dataclasses.fields(cls)

    def key(code: Code, owner: Value) -> Value:
        return record(tuple, [call(code, getattr, owner, field.name) for field in fields if field.compare])

    def initialize(code: Code, /, *arguments: Value, **keywords: Value) -> None:
        given, made = _bound_arguments(code, function, arguments, keywords), arguments[0]
        for field in fields:
            value = given.get(field.name, MISSING)
            if type(value) is not Value and field.default_factory is not dataclasses.MISSING:
                value = call(code, field.default_factory)
            elif value is MISSING and field.default is not dataclasses.MISSING and "__slots__" in vars(cls):
                value = field.default
            if value is not MISSING:
                call(code, object.__setattr__ if cls.__dataclass_params__.frozen else setattr, made, field.name, value)
        if hasattr(cls, "__post_init__"):
            extras = [value for each, value in [*given.items()][1:] if each not in {field.name for field in fields}]
            call(code, call(code, getattr, made, "__post_init__"), *extras)

    def compare(code: Code, a: Value, b: Value) -> Value:
        if a.cls is not b.cls:
            return code.lift(NotImplemented)
        return call(code, getattr(operator, name), key(code, a), key(code, b))

    if name == "__init__":
        rule(function, split=False)(initialize)
    elif name in ("__eq__", "__lt__", "__le__", "__gt__", "__ge__"):
        rule(function)(compare)
    elif name == "__hash__" and all(field.hash is None for field in fields):
        rule(function)(lambda code, owner: call(code, hash, key(code, owner)))


def _named_tuple_method(cls: Any, name: str, function: Any) -> None:
    def replace(code: Code, whole: Value, /, **changes: Value) -> Value:
        code.require(int(changes.keys() <= set(cls._fields)), ValueError)
        return record(whole.cls, [changes.get(*pair) for pair in zip(cls._fields, whole.parts, strict=True)])

    if name == "_replace":
        rule(function)(replace)
    elif name == "_asdict":
        rule(function)(lambda code, whole: call(code, dict, **dict(zip(cls._fields, whole.parts, strict=True))))


RULES["generated"] = lambda cls, *more: (_named_tuple_method if issubclass(cls, tuple) else _dataclass_method)(
    cls, *more
)


@rule(dataclasses.replace, split=False)
def _replace(code: Code, original: Value, /, **changes: Value) -> Value:
    def on_one(one: Value) -> Value:
        if not dataclasses.is_dataclass(one.cls):
            code.throw(TypeError)
        kept = [field.name for field in dataclasses.fields(one.cls) if field.init and field.name not in changes]
        return call(code, one.cls, **{name: call(code, getattr, one, name) for name in kept}, **changes)

    return code.split([original], on_one)


@rule()
def blank_like(code: Code, original: Value) -> Value:
    if not has_attributes(original) or isinstance(original.kind, Opaque):
        code.refuse(f"objects of {name_of(original.cls)} can't be copied in compiled code")
    for hook in ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"):
        if isinstance(getattr(original.cls, hook, None), types.FunctionType) or original.cls in FIELDS:
            code.refuse(f"{original.cls.__name__} has its own way to be copied")
    return new_object(code, original.cls)


@rule()
def copy_attributes(code: Code, original: Value, made: Value, copier: Value) -> None:
    kind = original.kind
    kind.widen("#whole", YES)
    for name in [name for member in kind.members.values() for name in attribute_names(member)]:
        code.program.survey.open_attribute(kind, name)
    for name in kind.cells.read_all(code.function):
        if name[0] != "#" and name != IDENTITY:

            def copy_one(value: Value, name: str = name) -> None:
                if value.known is not MISSING:
                    set_own(code, made, name, call(code, copier, value))

            code.split([own(code, original, name, lambda: UNBOUND)], copy_one)


@rule()
def is_immutable(code: Code, value: Value) -> Value:
    atoms = (enum.Enum, types.FunctionType, range)
    return code.lift(isinstance(value.kind, Scalar | Fixed) or issubclass(value.cls, atoms))


@rule(type)
def _type(code: Code, value: Value) -> Value:
    return code.refuse(value.kind.complaint) if value.cls is HugeInteger else code.lift(value.cls)


def is_instance(cls: type, classes: Any) -> bool | None:
    """None if it takes more than the class to tell."""
    try:
        return issubclass(cls, classes)
    except TypeError:
        return None


@rule(isinstance, split=False)
def _isinstance(code: Code, value: Value, classes: Value) -> Value:
    def test(one: Value, wanted: Value) -> Value:
        answer = is_instance(one.cls, known(code, wanted, "the class"))
        return code.refuse("this class can't be tested for") if answer is None else code.lift(answer)

    return code.split([value, classes], test)


@rule(callable)
def _callable(code: Code, value: Value) -> Value:
    return code.lift(any("__call__" in vars(base) for base in value.cls.__mro__))


@rule(np.isscalar)
def _isscalar(code: Code, value: Value) -> Value:
    return code.lift(isinstance(value.kind, Scalar) or issubclass(value.cls, int))


@rule(typing.cast, split=False)
def _cast(code: Code, _: Value, value: Value) -> Value:
    return value


def plain(code: Code, value: Value) -> Value:
    """The number or string that a member of an IntEnum or the like is."""
    is_mixed = isinstance(value.kind, Container) and issubclass(value.cls, int | float | str)
    return own(code, value, "_value_", lambda: NONE) if is_mixed else value


@rule(operator.is_, split=False)
def is_(code: Code, a: Value, b: Value) -> Value:
    if isinstance(a.kind, Fixed):
        a, b = b, a
    if isinstance(b.kind, Fixed):
        if all(kind.variant != b.kind.variant for kind in a.type):
            return FALSE
        return code.boolean(code.compare("eq", code.tag(a), code.tag(b)))

    def compare(x: Value, y: Value) -> Value:
        if x.kind.variant != y.kind.variant:
            return FALSE
        if x.parts is not None or (isinstance(x.kind, Scalar) and x.cls not in (bool, np.bool_)) or x.virtual:
            code.refuse(f"whether two {x.cls.__name__}s are one object is Python's secret. Use ==")
        return code.boolean(code.compare("eq", code.word(x), code.word(y)))

    return code.split([a, b], compare)


@rule()
def is_same_object(code: Code, a: Value, b: Value) -> Value:
    """Containers take an object to equal itself without asking it."""
    return is_(code, a, b) if isinstance(a.kind, Container) or a.cls is np.ndarray else FALSE


@rule(object.__hash__, type.__hash__, type(None).__hash__)
def _identity_hash(code: Code, value: Value) -> Value:
    if value.known is not UNKNOWN:
        return call(code, operator.getitem, _boxed_hash(value.known), 0)
    if not has_attributes(value):
        code.refuse(f"objects of {name_of(value.cls)} can't be keys")
    return own(
        code, value, IDENTITY, lambda: code.refuse("an object made in compiled code can't be a key. Define __hash__")
    )


@functools.cache
def _boxed_hash(thing: Any) -> list[int]:
    """It differs between processes, so it must not be part of the code, which is cached."""
    return [hash(thing)]
