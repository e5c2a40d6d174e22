"""Reading pandas' frames and series.

A frame is `_names`, an array for each in `_columns`, and `_labels`. A series is `_values`, `_labels` and `_name`. The
labels are a range, an array of distinct integers, a tuple of strings, or else `Foreign`.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas import DataFrame, Series

from paceline.translator.library.builtins import map_tuple
from paceline.translator.program import implements
from paceline.translator.rules.objects import make
from paceline.translator.rules.primitives import for_each_kind, unsupported
from paceline.translator.survey import ADMITS, BUILDERS, FIELDS, SMALL

_ONLY_PASSED_ON = "dates and other objects in a table can only be passed on. Make them numbers when the env is made"


class Foreign(NamedTuple):
    """Stands for `values[places]`, where compiled code can't read the values."""

    values: Any
    places: range


class Cell:
    """One of the values of a `Foreign`."""

    def __eq__(self, other: object) -> Any:
        return unsupported(_ONLY_PASSED_ON)

    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __getattr__ = __eq__

    def __bool__(self) -> Any:
        return unsupported(_ONLY_PASSED_ON)

    __hash__ = __bool__


def _held(values: Any) -> Any:
    """A column or an index, as compiled code holds it."""
    if isinstance(values, pd.RangeIndex):
        return range(values.start, values.stop, values.step)
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        return values.to_numpy()
    if values.dtype == object and len(values) <= SMALL:  # such as a row
        return tuple(values)
    is_text = pd.api.types.infer_dtype(values, skipna=False) == "string" and not values.hasnans
    return tuple(values) if is_text else Foreign(values.array, range(len(values)))


def _given_back(held: Any) -> Any:
    if isinstance(held, Foreign):
        return held.values[np.asarray(held.places, np.intp)]
    return held if not isinstance(held, tuple) else [*held] if {*map(type, held)} == {str} else np.array(held, object)


def _labels(table: Any) -> Any:
    index = table.index
    is_plain = index.is_unique and index.dtype.kind != "f"
    return _held(index) if is_plain else Foreign(index.array, range(len(index)))


FIELDS[DataFrame] = {
    "_names": lambda frame: tuple(frame.columns),
    "_columns": lambda frame: tuple(_held(column) for _, column in frame.items()),
    "_labels": _labels,
}
FIELDS[Series] = {"_values": _held, "_labels": _labels, "_name": operator.attrgetter("name")}
ADMITS[DataFrame] = lambda frame: frame.columns.is_unique and frame.index.nlevels == frame.columns.nlevels == 1
ADMITS[Series] = lambda series: series.index.nlevels == 1
BUILDERS[Cell] = lambda cell: cell["values"][cell["place"]]
BUILDERS[Series] = lambda x: Series(_given_back(x["_values"]), _given_back(x["_labels"]), name=x["_name"])
BUILDERS[DataFrame] = lambda x: DataFrame(
    dict(zip(x["_names"], map(_given_back, x["_columns"]), strict=True)), _given_back(x["_labels"])
)


def _length(held: Any) -> int:
    return len(held.places if isinstance(held, Foreign) else held)


def _picked(held: Any, where: Any) -> Any:
    """By a position or a slice."""
    return for_each_kind(_picked_of_kind, held, where)


def _picked_of_kind(held: Any, where: Any) -> Any:
    if not isinstance(held, Foreign):
        return held[where]
    places = held.places[where]
    return Foreign(held.values, places) if isinstance(where, slice) else make(Cell, values=held.values, place=places)


def _position(labels: Any, label: Any) -> int:
    if isinstance(labels, Foreign):
        unsupported("only distinct integers or strings can be looked up in an index. Use iloc")
    if isinstance(labels, range):
        if not isinstance(label, int | np.integer) or label not in labels:
            raise KeyError
        return (operator.index(label) - labels.start) // labels.step
    for i, each in enumerate(labels):
        if each == label:
            return i
    raise KeyError


def _located(labels: Any, where: Any) -> Any:
    """The position or the slice for a label or a slice of labels, which includes its end."""
    if not isinstance(where, slice):
        if not isinstance(where, int | str | np.integer):
            unsupported("rows can be picked by a label or a slice")
        return _position(labels, where)
    if where.step is not None:
        unsupported("a slice of labels can't have a step")
    if isinstance(labels, range) and labels.step == 1:
        stop = None if where.stop is None else max(where.stop - labels.start + 1, 0)
        return slice(None if where.start is None else max(where.start - labels.start, 0), stop)
    stop = None if where.stop is None else _position(labels, where.stop) + 1
    return slice(None if where.start is None else _position(labels, where.start), stop)


def _series(values: Any, labels: Any, name: Any) -> Any:
    return make(Series, _values=values, _labels=labels, _name=name)


def _column(frame: Any, i: Any) -> Any:
    return _series(frame._columns[i], frame._labels, frame._names[i])


def _with_columns(frame: Any, where: Any) -> Any:
    if isinstance(where, slice):
        return make(DataFrame, _names=frame._names[where], _columns=frame._columns[where], _labels=frame._labels)
    names, columns = map_tuple(lambda i: frame._names[i], where), map_tuple(lambda i: frame._columns[i], where)
    return make(DataFrame, _names=names, _columns=columns, _labels=frame._labels)


def _are_numbers(columns: Any) -> bool:
    """Whether they have a common dtype. For pandas, flags and other numbers don't."""
    flags = numbers = 0
    for column in columns:
        if not isinstance(column, np.ndarray):
            return False
        flags, numbers = flags + (column.dtype == bool), numbers + (column.dtype != bool)
    return flags == 0 or numbers == 0


def _rows(table: Any, where: Any) -> Any:
    if not isinstance(where, int | np.integer | slice):
        unsupported("rows can be picked by a position or a slice")
    labels = _picked(table._labels, where)
    if isinstance(table, Series):
        values = _picked(table._values, where)
        return _series(values, labels, table._name) if isinstance(where, slice) else values
    parts = map_tuple(lambda column: _picked(column, where), table._columns)
    if isinstance(where, slice):
        return make(DataFrame, _names=table._names, _columns=parts, _labels=labels)
    return _series(_as_array(parts) if _are_numbers(table._columns) else parts, table._names, labels)


def _as_array(parts: Any) -> Any:
    for part in parts:
        if not isinstance(part, np.ndarray | np.generic | int | float):
            unsupported("only a table of numbers can be made an array. Pick its columns first")
    return np.array(parts)


class Indexer:
    """`loc`, `iloc`, `at` or `iat`."""

    table: Any
    by_label: bool

    def __getitem__(self, key: Any) -> Any:
        table = self.table
        rows, columns = key if isinstance(key, tuple) else (key, None)
        rows = _located(table._labels, rows) if self.by_label else rows
        if columns is None:
            return _rows(table, rows)
        if isinstance(columns, list):
            columns = tuple([_position(table._names, each) if self.by_label else each for each in columns])
        elif self.by_label:
            columns = _located(table._names, columns)
        if isinstance(columns, tuple | slice):
            return _rows(_with_columns(table, columns), rows)
        return (
            _rows(_column(table, columns), rows) if isinstance(rows, slice) else _picked(table._columns[columns], rows)
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        unsupported("a table can only be read. Keep what changes in an array")


class Labels:
    """`index` or `columns`."""

    labels: Any

    def __getitem__(self, position: Any) -> Any:
        return _picked(self.labels, operator.index(position))

    def __len__(self) -> int:
        return _length(self.labels)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))


implements(vars(DataFrame)["index"], vars(Series)["index"])(lambda table: make(Labels, labels=table._labels))
implements(vars(DataFrame)["columns"])(lambda frame: make(Labels, labels=frame._names))
implements(DataFrame.loc, DataFrame.at)(lambda table: make(Indexer, table=table, by_label=True))
implements(DataFrame.iloc, DataFrame.iat)(lambda table: make(Indexer, table=table, by_label=False))


@implements(DataFrame.__getitem__, Series.__getitem__)
def get_item(table: Any, key: Any) -> Any:
    if isinstance(key, slice):
        return _rows(table, key)
    if isinstance(table, Series):
        return table.loc[key] if not isinstance(key, list) else _picked_by_labels(table, key)
    if not isinstance(key, list | str | int):
        unsupported("a frame can be indexed by names of columns, or by a slice")
    return table.loc[:, key] if isinstance(key, list) else _column(table, _position(table._names, key))


def _picked_by_labels(series: Any, labels: Any) -> Any:
    places, values = [_position(series._labels, label) for label in labels], series._values
    picked = values[places] if isinstance(values, np.ndarray) else tuple([_picked(values, i) for i in places])
    return _series(picked, tuple(labels), series._name)


@implements(DataFrame.__getattr__)
def get_attribute(table: Any, name: str) -> Any:
    if name not in (table._labels if isinstance(table, Series) else table._names):
        raise AttributeError
    return table[name]


@implements(DataFrame.to_numpy, Series.to_numpy, DataFrame.values, Series.values)
def to_numpy(table: Any, dtype: Any = None) -> Any:
    if isinstance(table, Series):
        values = table._values
        if not isinstance(values, np.ndarray) and dtype is None:
            unsupported("this would be an array of objects. Ask for a dtype, as in to_numpy(float)")
        array = values if isinstance(values, np.ndarray) else _as_array(values)
    else:
        if dtype is None and not _are_numbers(table._columns):
            unsupported("this would be an array of objects. Ask for a dtype, as in to_numpy(float)")
        array = _as_array(table._columns).T
    return np.broadcast_to(array, array.shape) if dtype is None or array.dtype == dtype else array.astype(dtype)


def _without_gaps(series: Any) -> Any:
    values = series.to_numpy()
    return values if len(values) and not (values != values).any() else unsupported("a series is empty, or has NaN")


def _reduction(name: str) -> None:
    implements(getattr(Series, name))(lambda series: getattr(_without_gaps(series), name)())


for _name in ("sum", "mean", "min", "max", "argmin", "argmax", "item"):
    _reduction(_name)
implements(Series.std)(lambda series, ddof=1: _without_gaps(series).std(ddof=ddof))
implements(DataFrame.__len__, Series.__len__)(lambda table: _length(table._labels))
implements(DataFrame.shape)(lambda frame: (len(frame), len(frame._names)))
implements(Series.shape)(lambda series: (len(series),))
implements(Series.name)(lambda series: series._name)
implements(Series.astype)(lambda series, dtype: _series(series.to_numpy(dtype), series._labels, series._name))
implements(Series.tolist, Series.to_list)(lambda series: series.to_numpy().tolist())
implements(Series.__iter__)(lambda series: iter(series.tolist()))
implements(DataFrame.__contains__)(
    lambda table, key: key in (table._labels if isinstance(table, Series) else table._names)
)
implements(Series.get)(lambda table, key, default=None: table[key] if key in table else default)  # noqa: SIM401
