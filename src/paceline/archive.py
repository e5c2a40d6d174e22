"""Internal. Versioned, atomic files: a zip of one JSON document and its arrays. Reading one never runs code."""

import contextlib
import errno
import io
import json
import math
import os
import secrets
import struct
import sys
import tokenize
import traceback
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import safetensors
import safetensors.numpy

from paceline import extensions
from paceline.errors import DamagedFileError, FileError, MissingFileError, PacelineError, TooLargeError
from paceline.version import __version__

File = str | os.PathLike[str] | IO[bytes]

FORMAT_VERSIONS = {"model": 2, "policy": 2, "replay": 1, "checkpoint": 2, "normalization": 1}
MAX_DOCUMENT_BYTES = 64 * 2**20
ZIP_START = b"PK\x03\x04"
_MAX_COMPRESSION = 200  # we store members as they are, but a user may zip them again
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # `zipfile` unpacks the others without any limit
_DOCUMENT = "paceline.json"
_SHARD_BYTES = 32 * 2**20  # arrays are written and read a piece at a time, so a large replay is never copied whole
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
    EOFError,
    struct.error,
    SyntaxError,
    tokenize.TokenError,
)
_MISFITS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError, AssertionError)
_NOT_THE_USERS = {"paceline", "torch", "numpy", "gymnasium", "numba", "safetensors", *sys.stdlib_module_names}
_DISK_FAULTS = {"ENOSPC", "EDQUOT", "EFBIG", "EIO", "EROFS", "ESTALE", "EMFILE", "ENFILE", "ENOLCK"}


def write(file: File, kind: str, content: dict[str, Any]) -> None:
    """`content` is JSON data with arrays or tensors anywhere in it. A path without a suffix gets `.zip`."""
    arrays: dict[str, np.ndarray] = {}
    document = {"kind": kind, "version": FORMAT_VERSIONS[kind], "paceline": __version__}
    text = _as_text(document | {"content": _extract_arrays(content, "", arrays)}, f"A {kind} file", MAX_DOCUMENT_BYTES)
    with contextlib.ExitStack() as stack:
        if isinstance(file, str | os.PathLike):
            file = stack.enter_context(atomic_writer(destination(file)))
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_DOCUMENT), text)
            for number, shard in enumerate(_shards(arrays)):
                archive.writestr(zipfile.ZipInfo(f"arrays-{number}.safetensors"), safetensors.numpy.save(shard))


def require_savable(value: Any, name: str) -> None:
    """For a part of a file, which must leave room for the others."""
    _as_text(_extract_arrays(value, name, {}), name, MAX_DOCUMENT_BYTES // 2)


def _as_text(data: Any, name: str, limit: int) -> str:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    if len(text) > limit:  # it could never be opened
        raise TooLargeError(
            f"{name} holds at most {limit:,} bytes besides its arrays, and this would have {len(text):,}. "
            "Keep long lists, such as in a callback's state_dict, as NumPy arrays."
        )
    return text


def is_disk_fault(error: BaseException | None) -> bool:
    """Whether it comes from a full or failing disk, and so says nothing of a file's content or a run's settings."""
    if isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _DISK_FAULTS:
        return True
    return error is not None and is_disk_fault(error.__context__)


@contextlib.contextmanager
def reading(file: File, *kinds: str) -> Iterator[dict[str, Any]]:
    """Gives the content of a file of one of `kinds`. Missing or ill-typed parts, in the block too, are damage.

    A file of Stable-Baselines gives the same form of content, which has its "origin" as well.
    """
    if isinstance(file, str | os.PathLike):
        file = find(file)
    with blaming(file):
        with file.open("rb") if isinstance(file, Path) else contextlib.nullcontext(file) as stream:
            try:
                kind, content = _read(stream, name_of(file))
            except OSError as error:
                if is_disk_fault(error):
                    raise
                raise ValueError(error) from error  # a wrong offset in the zip's index
        if kind not in kinds:
            if kind == "policy" and "origin" in content and "model" in kinds:
                raise FileError(f"Paceline lacks {content['origin']}. Open {file} with Policy.load, for inference.")
            raise FileError(f"{name_of(file)} is a {kind} file, not a {' or '.join(kinds)} file.")
        yield content


@contextlib.contextmanager
def blaming(file: File) -> Iterator[None]:
    """For code that uses a file's content: if a part is missing or of the wrong form, the file is at fault.

    What a user's code raises, such as the constructor of a network, stays as it is.
    """
    try:
        yield
    except PacelineError:
        raise
    except (*_DAMAGE, *_MISFITS) as error:
        if _came_from_users_code(error):
            raise
        raise DamagedFileError(
            f"{name_of(file)} is damaged, or is not a Paceline file or an old one ({error!r:.200})."
        ) from error


def _came_from_users_code(error: Exception) -> bool:
    # The first two frames are the context manager's and its block's.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][2:]
    return any(str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS for frame in frames)


def name_of(file: File) -> str:
    """For the start of a message."""
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "The file"


def _read(stream: IO[bytes], name: str) -> tuple[str, dict[str, Any]]:
    if not _is_ours(stream):
        return extensions.read_foreign_file(stream, name)
    with _open_zip(stream, name) as archive:
        if archive.getinfo(_DOCUMENT).file_size > MAX_DOCUMENT_BYTES:
            raise TooLargeError(f"{name} has a description of more than {MAX_DOCUMENT_BYTES:,} bytes.")
        document = json.loads(_member(archive, archive.getinfo(_DOCUMENT)))
        if document["version"] > FORMAT_VERSIONS.get(document["kind"], 0):
            raise FileError(f"{name} was written by the newer Paceline {document['paceline']}. Upgrade to open it.")
        pieces: dict[str, list[np.ndarray]] = {}
        for member in archive.infolist():
            if member.filename.endswith(".safetensors"):
                for key, piece in safetensors.numpy.load(_member(archive, member)).items():
                    pieces.setdefault(key, []).append(piece)
    arrays = {key: _joined(parts) for key, parts in pieces.items()}
    return document["kind"], dict(_insert_arrays(document["content"], arrays))


def is_archive(path: Path) -> bool:
    """Whether `write` wrote it, even if it has been cut short since."""
    with path.open("rb") as stream:
        start = stream.read(100)
    return start.startswith(ZIP_START) and _DOCUMENT.encode() in start


def _is_ours(stream: IO[bytes]) -> bool:
    """Leaves the stream at its start. The arrays in a pickle may happen to look like the end of a zip."""
    stream.seek(0)
    try:
        return stream.read(len(ZIP_START)) == ZIP_START and _DOCUMENT in zipfile.ZipFile(stream).namelist()
    finally:
        stream.seek(0)


def _open_zip(stream: IO[bytes], name: str = "The file") -> zipfile.ZipFile:
    archive = zipfile.ZipFile(stream)
    if any(member.compress_type not in _METHODS for member in archive.infolist()):
        raise DamagedFileError(f"{name} is a zip of an unusual compression. Pack it again with the usual one, deflate.")
    size, packed = sum(member.file_size for member in archive.infolist()), stream.seek(0, io.SEEK_END)
    if size > min(2**20 + _MAX_COMPRESSION * packed, psutil.virtual_memory().total):
        raise TooLargeError(f"{name} would unpack to {size:,} bytes, which is implausible or more than the memory.")
    return archive


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as stream:
        return stream.read(member.file_size)  # no more is inflated than the index owns up to


def unzip(stream: IO[bytes]) -> dict[str, bytes]:
    """The members of any zip of a plausible size."""
    with _open_zip(stream) as archive:
        return {member.filename: _member(archive, member) for member in archive.infolist()}


def read_npz(data: bytes) -> dict[str, np.ndarray]:
    """The arrays of numbers in what `numpy.savez` wrote. Unlike `numpy.load`, it allocates no shape on trust."""
    arrays = {}
    for name, content in unzip(io.BytesIO(data)).items():
        np.lib.format.read_magic(stream := io.BytesIO(content))
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind in "biuf":
            flat = np.frombuffer(content, dtype, offset=stream.tell())
            arrays[name.removesuffix(".npy")] = flat.reshape(shape, order="F" if is_fortran else "C")
    return arrays


def _shards(arrays: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """A large array is cut along its first axis, and has a piece under its name in each of several shards."""
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, array in arrays.items():
        count = math.ceil(array.nbytes / _SHARD_BYTES)
        for piece in np.array_split(array, min(count, len(array))) if count > 1 else [array]:
            if shard and (name in shard or size + piece.nbytes > _SHARD_BYTES):
                yield shard
                shard, size = {}, 0
            shard[name], size = piece, size + piece.nbytes
    yield shard


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    """Lets go of each piece as it is copied."""
    if len(pieces) == 1:
        return pieces[0]
    whole = np.empty((sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype)
    end = len(whole)
    while pieces:
        piece = pieces.pop()
        whole[end - len(piece) : end], end = piece, end - len(piece)
    return whole


@contextlib.contextmanager
def atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """`path` gets all that the block writes, or stays as it was."""
    if path.is_dir():
        raise FileError(f"{path} is a folder. Name a file.")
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


def remove_leftovers(folder: Path) -> None:
    """Deletes what `atomic_writer` had begun when its process was killed. Nothing may be writing there."""
    for leftover in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        leftover.unlink()


def _with_zip(path: str | os.PathLike[str]) -> Path:
    return Path(f"{Path(path)}.zip")  # without any slash at its end, or it would be a hidden file in that folder


def destination(path: str | os.PathLike[str]) -> Path:
    return Path(path) if Path(path).suffix else _with_zip(path)


def find(path: str | os.PathLike[str]) -> Path:
    """SB3 adds `.zip` to the name of a model and `.pkl` to that of a replay."""
    for candidate in (Path(path), _with_zip(path), Path(f"{Path(path)}.pkl")):
        if candidate.is_file():
            return candidate
    raise MissingFileError(f"There is no file {path}{'' if Path(path).suffix else f' or {_with_zip(path)}'}.")


def _extract_arrays(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` as JSON data. Each array moves to `arrays`, under the `name` that says where it was."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        items = {key: _extract_arrays(item, f"{name}/{key}", arrays) for key, item in value.items()}
        return {"$dict": items} if any(key.startswith("$") for key in value) else items
    if isinstance(value, list | tuple):
        return [_extract_arrays(item, f"{name}/{i}", arrays) for i, item in enumerate(value)]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, str | int | float | None):
        return value
    if hasattr(value, "__array__"):
        array = np.asarray(value.detach().cpu().numpy() if hasattr(value, "detach") else value, order="C")
        if array.dtype.kind in "biuf":
            while name in arrays:  # a key may itself have a slash
                name += "'"
            arrays[name] = array
            return {"$array": name}
    raise FileError(
        f"{value!r:.100} can't be saved, at {name}. A file holds numbers, text, arrays of numbers, lists, "
        "and dicts whose keys are text."
    )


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
