"""The addresses of NumPy's inner loops, from the public `PyUFuncObject` of its C interface."""

import ctypes
import functools

import numpy as np

from paceline.translator.program import SYMBOLS


class _UFunc(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("nin", ctypes.c_int),
        ("nout", ctypes.c_int),
        ("nargs", ctypes.c_int),
        ("identity", ctypes.c_int),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
        ("ntypes", ctypes.c_int),
    )


_NO_DATA = ctypes.c_void_p()


@functools.cache
def loop_of(ufunc: np.ufunc, dtypes: tuple[np.dtype, ...]) -> str | None:
    """Its name among the SYMBOLS. That name with ".data" is where its last argument is."""
    fields = _UFunc.from_address(id(ufunc))
    if (fields.nin, fields.nout, fields.ntypes) != (ufunc.nin, ufunc.nout, ufunc.ntypes):
        return None
    for i, letters in enumerate(each.replace("->", "") for each in ufunc.types):
        if (
            all(np.dtype(letter) == dtype for letter, dtype in zip(letters, dtypes, strict=True))
            and fields.functions[i]
        ):
            name = f"ufunc.{getattr(ufunc, '__module__', '')}.{ufunc.__name__}.{i}"
            data = ctypes.addressof(fields.data.contents) + 8 * i if fields.data else ctypes.addressof(_NO_DATA)
            SYMBOLS.update({name: fields.functions[i], f"{name}.data": data})
            return name
    return None
