"""The CSV files of a run."""

from paceline.reporting.tables.reading import (
    MissingHeaderError,
    not_a_number,
    number,
    read_columns,
    read_header,
    read_monitor_header,
    read_numbers,
    read_rows,
)
from paceline.reporting.tables.writing import SharedTable, Table, read_table, write_table

__all__ = [
    "MissingHeaderError",
    "SharedTable",
    "Table",
    "not_a_number",
    "number",
    "read_columns",
    "read_header",
    "read_monitor_header",
    "read_numbers",
    "read_rows",
    "read_table",
    "write_table",
]
