"""The `data` member of a model zip: JSON, with a pickle in place of each value that JSON can't hold."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Any

from paceline import archive
from paceline.common.legacy import pickles
from paceline.errors import TooLargeError


class Document(Mapping[str, Any]):
    """A pickle is only read when its value is asked for, so one that isn't needed can do no harm."""

    def __init__(self, text: bytes) -> None:
        if len(text) > 16 * archive.MAX_DOCUMENT_BYTES:  # it holds the last observations of all envs
            raise TooLargeError(f"The file has a description of {len(text):,} bytes.")
        self._entries = dict(json.loads(text))

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        if isinstance(entry, dict) and ":serialized:" in entry:
            return pickles.loads(base64.b64decode(entry[":serialized:"]))
        return entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
