"""The readers of one store, made when first asked for."""

from typing import Any

import numpy as np

from paceline.experience.placement import HOST, Placement
from paceline.experience.reader import Reader
from paceline.experience.sequences import SequenceReader
from paceline.experience.store import Store

_MAX_READERS = 8


class Readers(dict[Any, Any]):
    """By a batch's size, or by the count, length, burn-in and further steps of its sequences. The oldest goes first."""

    def __init__(
        self,
        store: Store,
        placement: Placement = HOST,
        annotations: dict[str, np.ndarray] | None = None,
        takes_errors: bool = False,
    ) -> None:
        self._store, self._options = store, (placement, annotations, takes_errors)

    def __missing__(self, shape: Any) -> Reader:
        if len(self) >= _MAX_READERS:
            del self[next(iter(self))]
        kind = SequenceReader if isinstance(shape, tuple) else Reader
        return self.setdefault(shape, kind(self._store, shape, *self._options))
