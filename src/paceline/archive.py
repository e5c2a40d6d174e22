"""Versioned, atomic files: a zip of one JSON document and its arrays. Reading one never runs code."""

import contextlib
import json
import math
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from paceline.errors import FileError, MissingFileError
from paceline.version import __version__

File = str | os.PathLike[str] | IO[bytes]

FORMAT_VERSIONS = {"model": 1, "policy": 1, "replay": 1}
MAX_DOCUMENT_BYTES = 64 * 2**20
_MAX_COMPRESSION = 1000  # we store members as they are, but a user may zip them again
_DOCUMENT, _ARRAYS = "paceline.json", "arrays.safetensors"
_DAMAGE = (zipfile.BadZipFile, zlib.error, safetensors.SafetensorError, EOFError, RuntimeError, OverflowError)


def write(file: File, kind: str, content: dict[str, Any]) -> None:
    """`content` is JSON data with arrays or tensors anywhere in it. A path without a suffix gets `.zip`."""
    arrays: dict[str, np.ndarray] = {}
    document = {"kind": kind, "version": FORMAT_VERSIONS[kind], "paceline": __version__}
    text = json.dumps(document | {"content": _extract_arrays(content, "", arrays)}, indent=1, allow_nan=False)
    with contextlib.ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            file = stack.enter_context(atomic_writer(Path(file) if Path(file).suffix else _with_zip(file)))
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_DOCUMENT), text)
            archive.writestr(zipfile.ZipInfo(_ARRAYS), safetensors.numpy.save(arrays))


@contextlib.contextmanager
def reading(file: File, *kinds: str) -> Iterator[dict[str, Any]]:
    """Gives the content of a file of one of `kinds`. Missing or ill-typed parts, in the block too, are damage."""
    if isinstance(file, str | os.PathLike):
        file = _find(file)
    try:
        with zipfile.ZipFile(file) as archive:
            if _DOCUMENT not in archive.namelist():
                raise FileError(f"{file} is a zip, but not one that Paceline wrote.")
            document = json.loads(_read_member(archive, _DOCUMENT, MAX_DOCUMENT_BYTES))
            _check_format(file, document, kinds)
            content = _insert_arrays(document["content"], safetensors.numpy.load(_read_member(archive, _ARRAYS)))
    except FileError:
        raise
    except (*_DAMAGE, KeyError, TypeError, ValueError) as error:
        raise FileError(f"{file} is damaged, or is not a Paceline file ({error}).") from error
    try:
        yield content
    except (KeyError, IndexError) as error:
        raise FileError(f"{file} is damaged: it lacks {error}.") from error


@contextlib.contextmanager
def atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """`path` gets all that the block writes, or stays as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # the rename lasts once its folder is synced, where that is possible
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _with_zip(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(path)}.zip")


def _find(path: str | os.PathLike[str]) -> Path:
    for candidate in (Path(path), _with_zip(path)):
        if candidate.is_file():
            return candidate
    raise MissingFileError(f"There is no file {path}{'' if Path(path).suffix else f' or {_with_zip(path)}'}.")


def _read_member(archive: zipfile.ZipFile, name: str, limit: float = math.inf) -> bytes:
    member = archive.getinfo(name)
    if member.file_size > min(limit, 2**20 + _MAX_COMPRESSION * member.compress_size):
        raise ValueError(f"{name} claims {member.file_size:,} bytes")
    return archive.read(member)


def _check_format(file: File, document: dict[str, Any], kinds: tuple[str, ...]) -> None:
    if (kind := document["kind"]) not in kinds:
        raise FileError(f"{file} is a {kind} file, not a {' or '.join(kinds)} file.")
    if document["version"] > FORMAT_VERSIONS[kind]:
        raise FileError(f"{file} was written by the newer Paceline {document['paceline']}. Upgrade to open it.")


def _extract_arrays(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, dict):
        items = {key: _extract_arrays(item, f"{name}/{key}", arrays) for key, item in value.items()}
        return {"$dict": items} if any(key.startswith("$") for key in value) else items
    if isinstance(value, list | tuple):
        return [_extract_arrays(item, f"{name}/{i}", arrays) for i, item in enumerate(value)]
    if isinstance(value, np.generic):
        value = value.item()
    if hasattr(value, "__array__"):
        while name in arrays:
            name += "'"
        arrays[name] = np.asarray(value.detach().numpy() if hasattr(value, "detach") else value, order="C")
        return {"$array": name}
    return {"$float": repr(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _insert_arrays(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_insert_arrays(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return arrays[value["$array"]]
    if "$float" in value:
        return float(value["$float"])
    return {key: _insert_arrays(item, arrays) for key, item in dict(value.get("$dict", value)).items()}
