"""SB3's output formats, which are told of each key's exclusions."""

import itertools
import os
from pathlib import Path
from typing import IO, Any, ClassVar

from paceline.reporting.logger import select
from paceline.reporting.outputs import CsvOutput, JsonLinesOutput, TensorBoardOutput, print_words, short_text
from paceline.reporting.values import converting

FilePath = str | os.PathLike[str]


class KVWriter:
    """The base class of a user's format."""

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class SeqWriter:
    """A format that also takes lines of text."""

    def write_sequence(self, sequence: list[str]) -> None:
        raise NotImplementedError


class _OverOutput(KVWriter):
    _output_class: ClassVar[Any]

    def __init__(self, filename: FilePath) -> None:
        """An existing file is continued."""
        self._output = self._output_class(filename)

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if row := select(key_values, key_excluded, *self._output.formats):
            self._output.write(row, step)

    def close(self) -> None:
        self._output.close()


class CSVOutputFormat(_OverOutput):
    _output_class = CsvOutput


class JSONOutputFormat(_OverOutput):
    _output_class = JsonLinesOutput


class TensorBoardOutputFormat(_OverOutput):
    _output_class = TensorBoardOutput

    def __init__(self, folder: FilePath) -> None:
        super().__init__(folder)
        self.writer = self._output.writer


class HumanOutputFormat(KVWriter, SeqWriter):
    """A table for each row, in a stream or at the end of a file. Cells are cut to `max_length`."""

    def __init__(self, filename_or_file: FilePath | IO[str], max_length: int = 36) -> None:
        self.max_length, self.own_file = max_length, isinstance(filename_or_file, str | os.PathLike)
        target: Any = filename_or_file
        self.file = Path(target).open("a", encoding="utf-8") if self.own_file else target  # noqa: SIM115

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        values = select(key_values, key_excluded, "stdout", "log")
        with converting(values, lambda _, value: short_text(value, digits=3)) as texts:
            self._write_table(texts)

    def _write_table(self, texts: dict[str, str]) -> None:
        rows = []
        for group, keys in itertools.groupby(sorted(texts), lambda key: key[: key.find("/") + 1]):
            rows += [(group, "")] if group else []
            for key in keys:
                rows.append((self._cut(f"   {key[len(group) :]}" if group else key), self._cut(texts[key])))
        if rows:
            left, right = (max(map(len, column)) for column in zip(*rows, strict=True))
            rule = "-" * (left + right + 7)
            self.write_sequence(["\n".join([rule, *(f"| {k:{left}} | {v:{right}} |" for k, v in rows), rule])])

    def _cut(self, text: str) -> str:
        return text if len(text) <= self.max_length else f"{text[: self.max_length - 3]}..."

    def write_sequence(self, sequence: list[str]) -> None:
        print_words(sequence, self.file)

    def close(self) -> None:
        if self.own_file:
            self.file.close()
