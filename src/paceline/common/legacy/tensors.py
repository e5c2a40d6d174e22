"""Reads what `torch.save` wrote, in its zip format or the one before PyTorch 1.6, with arrays for tensors."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from paceline import archive
from paceline.common.legacy import pickles
from paceline.common.legacy.pickles import Inert
from paceline.errors import FileError, TooLargeError

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_MAX_VIEWS_OF_A_BYTE = 16  # a shared extractor is saved under several names
_STORAGES = {"Float": "f4", "Double": "f8", "Half": "f2", "Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1"}
_STORAGES |= {"Byte": "u1", "Bool": "b1"}

Storages = Callable[[str], bytes]


def loads(data: bytes) -> Any:
    """Whatever device a tensor was on makes no difference."""
    description, storage = _from_zip(data) if data.startswith(archive.ZIP_START) else _from_pickles(data)
    room = _MAX_VIEWS_OF_A_BYTE * len(data)

    def fill(value: Any) -> Any:
        nonlocal room
        match value:
            case dict():
                return {key: fill(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(fill, value))
            case Inert(name="_rebuild_parameter", args=(tensor, *_)):
                return fill(tensor)
            case Inert(name="_rebuild_tensor_v2", args=(Inert(args=(reference,)), offset, shape, strides, *_)):
                key, dtype = _key_and_dtype(reference)
                steps = [dtype.itemsize * int(stride) for stride in strides]
                array = np.ndarray(shape, dtype, storage(key), dtype.itemsize * int(offset), steps)  # checks the bounds
                if (room := room - dtype.itemsize * math.prod(side or 1 for side in array.shape)) < 0:
                    raise TooLargeError("The file holds tensors that are far larger than their data.")
                return array
        return value

    return fill(description)


def _key_and_dtype(reference: tuple[Any, ...]) -> tuple[str, np.dtype]:
    _, kind, key, *_ = reference
    if (code := _STORAGES.get(kind.name.removesuffix("Storage"))) is None:
        raise FileError(f"The file holds tensors in a {kind}, which Paceline can't read. Save them as float32.")
    return key, np.dtype(f"<{code}")


def _from_zip(data: bytes) -> tuple[Any, Storages]:
    members = {name.partition("/")[2]: content for name, content in archive.unzip(io.BytesIO(data)).items()}
    if members.get("byteorder", b"little") != b"little":
        raise FileError("The file holds big-endian tensors, which Paceline can't read.")
    return pickles.loads(members["data.pkl"]), lambda key: members[f"data/{key}"]


def _from_pickles(data: bytes) -> tuple[Any, Storages]:
    """Five pickles, then each storage's length in elements and its bytes."""
    stream = io.BytesIO(data)
    if pickles.load(stream) != _MAGIC_NUMBER:
        raise ValueError("not a file of tensors")
    _protocol, _system, description, keys = (pickles.load(stream) for _ in range(4))
    dtypes = dict(_key_and_dtype(each.args[0]) for each in _references(description))
    storages = {}
    for key in keys:
        count = int.from_bytes(stream.read(8), "little")
        storages[key] = stream.read(count * dtypes[key].itemsize)
    return description, storages.__getitem__


def _references(value: Any) -> list[Any]:
    if isinstance(value, Inert):
        return [value] if value.name == "persistent_id" else _references([value.args, value.state, value.items])
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [reference for part in parts for reference in _references(part)]
