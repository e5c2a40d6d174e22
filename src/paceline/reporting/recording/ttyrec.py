"""The ttyrec format: frames of terminal output, each after a header of seconds, microseconds and length."""

import bz2
import io
import itertools
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from paceline.errors import FileError, MissingFileError
from paceline.reporting.recording.terminal import Painter

_HEADER = struct.Struct("<iii")
_NLE_HEADER = struct.Struct("<iiiB")  # ttyrec3 adds a channel: output, key or score
_OUTPUT, _LAST_CHANNEL = 0, 2
_MAX_FRAME_BYTES = 2**24
_FRAMES_TO_RECOGNIZE = 8
_BZ2_START = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")  # then a block, or the end of an empty stream


class TtyrecWriter:
    """Frames are `1 / fps` apart, because an agent plays faster than anyone can watch."""

    def __init__(self, file: IO[bytes], fps: float, compress: bool) -> None:
        self._file, self._compress = file, compress
        self._interval = 1e6 / fps
        self._frames = 0
        self._painter = Painter()
        self._compressor: bz2.BZ2Compressor | None = None

    @property
    def seconds(self) -> float:
        """When the next frame will show."""
        return self._frames * self._interval / 1e6

    def write(self, frame: Any) -> None:
        output = self._painter.paint(frame)
        seconds, microseconds = divmod(round(self._frames * self._interval), 1_000_000)
        data = _HEADER.pack(seconds, microseconds, len(output)) + output
        self._frames += 1
        if self._compress:
            self._compressor = self._compressor or bz2.BZ2Compressor()
            data = self._compressor.compress(data)
        self._file.write(data)

    def end_episode(self) -> None:
        """Each episode is a bz2 stream of its own, so a kill spares those before it."""
        compressor, self._compressor, self._painter = self._compressor, None, Painter()
        if compressor:
            self._file.write(compressor.flush())
        self._file.flush()

    def close(self) -> None:
        with self._file:
            self.end_episode()


class Output(NamedTuple):
    seconds: float
    data: bytes


class _CutError(Exception):
    pass


class _DamageError(Exception):
    pass


def read_ttyrec(path: str | os.PathLike[str]) -> Iterator[Output]:
    """The terminal output in a ttyrec or in NLE's ttyrec3, plain or bz2, whatever the file is called.

    A file that is cut or damaged gives its frames up to that point, and then a `FileError`.
    """
    path = Path(path)
    header = _recognize(path)
    count = 0
    try:
        with _open(path) as stream:
            for channel, output in _frames(stream, header):
                count += 1
                if channel == _OUTPUT:
                    yield output
    except _CutError:
        raise FileError(
            f"{path} is cut short after {count:,} frames. It is still being written, or its writer was killed."
        ) from None
    except _DamageError as error:
        raise FileError(f"{path} is damaged after {count:,} frames: {error}.") from None


def _open(path: Path) -> io.BufferedIOBase:
    if not path.is_file():
        raise MissingFileError(f"There is no file {path}.")
    with path.open("rb") as file:
        compressed = _BZ2_START.match(file.read(10))
    return bz2.BZ2File(path) if compressed else path.open("rb")


def _recognize(path: Path) -> struct.Struct:
    """The format has no signature, so the right header is the one under which more frames make sense."""
    headers = [_NLE_HEADER, _HEADER] if re.search(r"\.ttyrec[23]", path.name) else [_HEADER, _NLE_HEADER]
    trials = {header: _try_header(path, header) for header in headers}
    best = max(headers, key=lambda header: trials[header][0])
    frames, problem = trials[best]
    if not frames:
        raise FileError(f"{path} is not a ttyrec, or is damaged at its start: {problem}.")
    return best


def _try_header(path: Path, header: struct.Struct) -> tuple[int, str]:
    """How many of the first frames make sense, and what stood in the way of more."""
    lengths: list[int] = []
    with _open(path) as stream:
        try:
            for _, output in itertools.islice(_frames(stream, header), _FRAMES_TO_RECOGNIZE):
                lengths.append(len(output.data))
        except _CutError:
            return len(lengths) * any(lengths), "it ends before its first frame does"
        except _DamageError as error:
            # One plausible header can be chance.
            return len(lengths) * (len(lengths) > 1 and any(lengths)), str(error)
    return _FRAMES_TO_RECOGNIZE * any(lengths), "it holds no output"


def _frames(stream: io.BufferedIOBase, header: struct.Struct) -> Iterator[tuple[int, Output]]:
    while raw := _read(stream, header.size):
        if len(raw) < header.size:
            raise _CutError
        seconds, microseconds, length, *extra = header.unpack(raw)
        channel = extra[0] if extra else _OUTPUT
        if seconds < 0 or not 0 <= microseconds < 1_000_000 or channel > _LAST_CHANNEL:
            raise _DamageError("a frame's header is impossible")
        if not 0 <= length <= _MAX_FRAME_BYTES:
            raise _DamageError(f"a frame claims {length:,} bytes")
        if len(data := _read(stream, length)) < length:
            raise _CutError
        yield channel, Output(seconds + microseconds / 1e6, data)


def _read(stream: io.BufferedIOBase, size: int) -> bytes:
    try:
        return stream.read(size)
    except EOFError:
        raise _CutError from None
    except OSError as error:
        if error.errno:  # the disk's fault, not the decompressor's
            raise
        raise _DamageError("its compressed data is invalid") from None
