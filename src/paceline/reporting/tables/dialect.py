"""The one form in which we write CSV: UTF-8, commas, line feeds, and quotes around text that needs them."""

import csv
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

MISSING = "nan"
"""Written where a row has no value, because viskit would plot an empty cell as 0."""
_FORMULA_OR_COMMENT = re.compile(r"'*([\t\r]|[\s\0-\x1f\u200b\ufeff]*[-=+@#－＝＋＠])")
_NEGATIVE_NUMBER = re.compile(r"-(inf|\d+(\.\d*)?(e[-+]?\d+)?)")
# Besides what RFC 4180 quotes: other programs' delimiters, and what a reader would take for padding or damage.
_NEEDS_QUOTES = re.compile(r'[",\r\n;\t\0\ufeff]|^\s|\s$')
_LONGEST_CELL = 2**31 - 1


def cell_of(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front, which `text_of` takes off."""
    if isinstance(value, int | float | np.number):
        return str(value)
    if math.prod(getattr(value, "shape", [0])) == 1:  # a tensor or an array of one element
        return cell_of(value.item())
    text = MISSING if value is None else str(value)
    text.encode()  # half a character, as in an undecodable file name, would make the whole file unreadable
    if _FORMULA_OR_COMMENT.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    return quoted(text) if _NEEDS_QUOTES.search(text) else text


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def text_of(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_OR_COMMENT.match(cell, 1) else cell


def line_of(cells: Iterable[str]) -> bytes:
    return (",".join(cells) or '""').encode() + b"\n"  # readers skip an empty line


def records(lines: Iterable[str], **options: Any) -> Iterator[tuple[list[str], str]]:
    """Each row's cells, with the text that they came from. `options` are those of `csv.reader`."""
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    csv.field_size_limit(_LONGEST_CELL)
    for cells in csv.reader(take(), **options):
        yield cells, "".join(taken)
        taken.clear()
