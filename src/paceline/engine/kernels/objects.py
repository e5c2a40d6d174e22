"""Python's objects for Numba code that holds the GIL. An object is its address, as `id` gives it."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from paceline.engine.kernels.memory import inline, pointer, scratch

_HEADER = object.__basicsize__
_C_CONTIGUOUS = 1


def _api(name: str, count: int, result: types.Type = types.int64) -> Any:
    return types.ExternalFunction(name, result(*[types.int64] * count))


# These give a new reference, or 0 with an error set.
call_object = _api("PyObject_CallNoArgs", 1)
get_attribute = _api("PyObject_GetAttr", 2)
get_item = _api("PyObject_GetItem", 2)
item_at = _api("PySequence_GetItem", 2)
extend = _api("PySequence_InPlaceConcat", 2)
new_int = _api("PyLong_FromLongLong", 1)
new_float = types.ExternalFunction("PyFloat_FromDouble", types.int64(types.float64))
_vectorcall = _api("PyObject_Vectorcall", 4)
_vectorcall_method = _api("PyObject_VectorcallMethod", 4)

# These borrow theirs.
in_list = _api("PyList_GetItem", 2)
in_tuple = _api("PyTuple_GetItem", 2)
in_dict = _api("PyDict_GetItem", 2)
in_class = _api("_PyType_Lookup", 2)

set_attribute = _api("PyObject_SetAttr", 3, types.int32)
set_item_at = _api("PySequence_SetItem", 3, types.int32)
append = _api("PyList_Append", 2, types.int32)
is_true = _api("PyObject_IsTrue", 1, types.int32)
compare = _api("PyObject_RichCompareBool", 3, types.int32)
length = _api("PyObject_Size", 1)
as_int = _api("PyLong_AsLongLong", 1)
as_float = _api("PyFloat_AsDouble", 1, types.float64)
hold = _api("Py_IncRef", 1, types.void)
drop = _api("Py_DecRef", 1, types.void)
has_error = _api("PyErr_Occurred", 0)
_error_matches = _api("PyErr_ExceptionMatches", 1, types.int32)
_clear_error = _api("PyErr_Clear", 0, types.void)
handle_signals = _api("PyErr_CheckSignals", 0, types.int32)
release_gil = _api("PyEval_SaveThread", 0)
take_gil = _api("PyEval_RestoreThread", 1, types.void)


@intrinsic
def raise_if(_: Any, has_failed: Any) -> Any:
    """Leaves the compiled code with the error that Python has set."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        with builder.if_then(args[0], likely=False):
            context.call_conv.return_exc(builder)

    return types.void(types.boolean), emit


@intrinsic
def _exception_class(_: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, __: Any) -> Any:
        cls = context.get_python_api(builder).get_c_object("PyExc_Exception")
        return builder.ptrtoint(cls, context.get_value_type(types.int64))

    return types.int64(), emit


@inline
def forget_exception() -> None:
    """As `except Exception: pass`."""
    raise_if(_error_matches(_exception_class()) == 0)
    _clear_error()


@inline
def checked(result: int) -> int:
    raise_if(result == 0)
    return result


@inline
def integer(owner: int, name: int) -> int:
    """An attribute's value."""
    value = checked(get_attribute(owner, name))
    result = as_int(value)
    drop(value)
    raise_if(result == -1 and has_error() != 0)
    return result


@inline
def number(owner: int, name: int) -> float:
    value = checked(get_attribute(owner, name))
    result = as_float(value)
    drop(value)
    raise_if(result == -1 and has_error() != 0)
    return result


@inline
def put(owner: int, name: int, new_reference: int) -> None:
    """Sets an attribute."""
    status = set_attribute(owner, name, checked(new_reference))
    drop(new_reference)
    raise_if(status < 0)


@inline
def call_with(function: int, first: int, second: int) -> int:
    arguments = scratch(16)
    pointer(arguments, np.int64)[0], pointer(arguments, np.int64)[1] = first, second
    return _vectorcall(function, arguments, 2, 0)


@inline
def call_method(owner: int, name: int, argument: int) -> int:
    arguments = scratch(16)
    pointer(arguments, np.int64)[0], pointer(arguments, np.int64)[1] = owner, argument
    return _vectorcall_method(name, arguments, 2, 0)


@inline
def type_of(value: int) -> int:
    return pointer(value + _HEADER, np.int64)[-1]


@inline
def array_fields(array: int) -> tuple[Any, ...]:
    """The addresses of an ndarray's data and shape, its rank, and its dtype, or 0 for that unless it is contiguous."""
    fields = pointer(array + _HEADER, np.int64)  # PyArrayObject_fields
    is_contiguous = pointer(array + _HEADER + 48, np.int32)[0] & _C_CONTIGUOUS
    return fields[0], fields[2], np.int64(pointer(array + _HEADER + 8, np.int32)[0]), fields[5] if is_contiguous else 0
