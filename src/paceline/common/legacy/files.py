"""Tells old files apart by their content."""

import io
from typing import IO, Any

from paceline import archive
from paceline.common.legacy import normalization, pickles, replay, sb2, sb3
from paceline.common.legacy.pickles import Inert
from paceline.errors import DamagedFileError

_OPERATIONS_PER_BYTE = 1 / 4  # beyond the usual limit: a large hindsight replay has an info for every step
_MAX_OPERATIONS = 50_000_000


def translate(stream: IO[bytes], name: str) -> tuple[str, dict[str, Any]]:
    """The kind and the content that a file of ours would have in its place."""
    is_zip = stream.read(len(archive.ZIP_START)) == archive.ZIP_START
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    if is_zip:
        members = archive.unzip(stream)
        if {"data", "policy.pth"} <= members.keys():
            return sb3.read(members).as_file()
        if {"data", "parameters"} <= members.keys():
            return sb2.read_zip(members).as_file()
        raise DamagedFileError(f"{name} is a zip, but not one that Paceline wrote, nor a model of Stable-Baselines.")
    limit = min(pickles.MAX_OPERATIONS + int(size * _OPERATIONS_PER_BYTE), _MAX_OPERATIONS)
    match pickles.load(stream, limit):
        case (dict(data), dict() | list() as parameters):
            return sb2.read(data, parameters).as_file()
        case Inert(state={"ret_rms": _}) as wrapper:
            return "normalization", normalization.from_wrapper(wrapper.attributes)
        case Inert(name="RunningMeanStd") as moments:
            return "normalization", normalization.from_observation_moments(moments)
        case Inert(state={"buffer_size": _, "pos": _}) as buffer:
            return "replay", replay.read(buffer)
    raise DamagedFileError(f"{name} is a pickle, but of no model, replay buffer or statistics of Stable-Baselines.")
