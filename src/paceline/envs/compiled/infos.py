"""The infos of a batch as arrays, which compiled code fills, so that Python needn't go through the envs."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.translator import write_output

_MAX_COLUMNS_A_KEY = 16
_AS_THEY_ARE = (enum.Enum, str, type(None))
Info = dict[Any, Any]


@dataclass
class Column:
    """For the values of one key that are like `sample`: of its type and shape, or if it is no number, equal to it."""

    sample: Any
    values: np.ndarray
    """If it is no number, each is the sample already."""
    is_present: np.ndarray

    def row(self, i: int) -> "Column":
        sample = self.sample.copy() if isinstance(self.sample, np.ndarray) else self.sample  # threads can't share it
        return Column(sample, self.values[i : i + 1], self.is_present[i : i + 1])

    def fits(self, value: Any) -> bool:
        sample = self.sample
        if type(value) is not type(sample):
            return False
        if isinstance(sample, np.ndarray):
            return value.dtype == sample.dtype and value.shape == sample.shape
        return value == sample if isinstance(sample, _AS_THEY_ARE) else True

    def take(self, value: Any) -> bool:
        if not self.fits(value):
            return False
        if not isinstance(value, _AS_THEY_ARE):
            write_output(self.values[0, ...], value)
        self.is_present[0] = True
        return True


@dataclass
class Columns:
    """One env's rows."""

    by_key: dict[Any, tuple[Column, ...]]
    has_more: np.ndarray


def take_info(columns: Columns | None, info: Info) -> None:
    if columns is not None:
        for key, value in info.items():
            if key not in columns.by_key or not _take(columns.by_key[key], value):
                columns.has_more[0] = True


def _take(columns: tuple[Column, ...], value: Any) -> bool:
    for column in columns:  # noqa: SIM110 (a generator can't go through columns of different types)
        if column.take(value):
            return True
    return False


class InfoTable:
    """It has columns for what the `samples` hold. Python reads anything else from the env that gave it."""

    def __init__(self, samples: Iterable[Info], n_envs: int) -> None:
        self._n_envs = n_envs
        self._by_key: dict[Any, list[Column]] = {}
        for info in samples:
            for key, value in info.items():
                self._add(key, value)
        columns = [column for each in self._by_key.values() for column in each]
        self._flags = np.zeros((1 + len(columns), n_envs), bool)
        self._has_more = self._flags[0]
        for column, flags in zip(columns, self._flags[1:], strict=True):
            column.is_present = flags

    def _add(self, key: Any, value: Any) -> None:
        is_number = type(value) in (int, float, bool) or isinstance(value, np.number | np.bool_)
        is_array = type(value) is np.ndarray and value.dtype.kind in "biuf"
        if type(key) is not str or not (is_number or is_array or isinstance(value, _AS_THEY_ARE)):
            return
        columns = self._by_key.setdefault(key, [])
        if len(columns) < _MAX_COLUMNS_A_KEY and not any(column.fits(value) for column in columns):
            values = np.array([value] * self._n_envs, value.dtype if is_array else type(value) if is_number else object)
            columns.append(Column(value, values, np.zeros(0)))

    def rows(self, i: int) -> Columns:
        by_key = {key: tuple(column.row(i) for column in columns) for key, columns in self._by_key.items()}
        return Columns(by_key, self._has_more[i : i + 1])

    def clear(self) -> None:
        self._flags.fill(False)

    def drain(self, read: Callable[[int], Info], add: Callable[[Info, Info, int], Info], given: Any) -> Info:
        """As Gymnasium batches them. `read` gives an env's info, `add` is `_add_info`, and `given` the envs to take."""
        infos: Info = {}
        if 1 not in self._flags.tobytes():
            return infos
        for key, columns in self._by_key.items():
            if used := [column for column in columns if 1 in column.is_present.tobytes()]:
                infos[key], infos[f"_{key}"] = self._joined(used)
        has_more = 1 in self._has_more.tobytes()
        others = {i: read(i) for i in np.flatnonzero(self._has_more).tolist()} if has_more else {}
        self.clear()
        if not others:
            return infos
        taken = {key: infos[f"_{key}"] for key in self._by_key if key in infos}
        if any(not taken[key][i] for i, info in others.items() for key in info.keys() & taken.keys()):
            infos, taken, others = {}, {}, {i: read(i) for i in np.flatnonzero(given).tolist()}
        for i, info in others.items():
            infos = add(infos, {key: value for key, value in info.items() if key not in taken}, i)
        return infos

    def _joined(self, columns: list[Column]) -> tuple[np.ndarray, np.ndarray]:
        """The first env that has the key decides the dtype."""
        if len(columns) > 1:
            columns.sort(key=lambda column: column.is_present.tobytes().index(1))
        first, is_present = columns[0].values, columns[0].is_present.copy()
        is_object = first.dtype == object or type(columns[0].sample) is np.bool_
        if not is_object and 0 not in is_present.tobytes():
            return first.copy(), is_present
        values = np.empty(first.shape, object) if is_object else np.zeros(first.shape, first.dtype)
        for column in columns:
            np.copyto(values.T, column.values.T, "unsafe", column.is_present)
        for column in columns[1:]:
            is_present |= column.is_present
        return values, is_present
