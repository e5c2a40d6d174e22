"""Our own logs give back what was written, and lose no row to a failure."""

import contextlib
import csv
import io
import json
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import FileError, SettingError
from paceline.reporting import ConsoleOutput, CsvOutput, JsonLinesOutput, TensorBoardOutput
from paceline.reporting.formats import HumanOutputFormat
from paceline.reporting.tables import Table, read_rows, read_table, write_table

AWKWARD = st.text("aA1,;|\t\"' =-#\r\n\0\ufeff\u2028é", max_size=5)


def log(path, *rows, kind=CsvOutput, **options):
    with contextlib.closing(kind(path, **options)) as output:
        for row in rows:
            output.write(row, 0)


@settings(max_examples=150, deadline=None)
@given(st.lists(st.dictionaries(AWKWARD, AWKWARD, min_size=1, max_size=3), min_size=1, max_size=3))
def test_any_text_comes_back_and_is_no_formula(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("log") / "log.csv"
    for count, row in enumerate(rows):
        log(path, row, keep_rows=count)
    missing = {key: "nan" for row in rows for key in row}
    assert read_table(path) == [missing | row for row in rows]
    with path.open(newline="", encoding="utf-8") as file:
        cells = [cell.lstrip() for row in csv.reader(file) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "#"))]


def test_text_of_any_length_comes_back_to_those_who_read_for_users_too(tmp_path):
    row = {"step": "1", "a|b;c": ' one, "two"\n# three ' * 20_000}
    log(tmp_path / "log.csv", row)
    log(tmp_path / "log.csv", row)
    assert read_rows(tmp_path / "log.csv", ["step"]) == [row, row]


def test_a_kill_at_any_byte_costs_only_the_row_that_it_tore(tmp_path):
    rows = [{"a": "1", "b": 'é\n"x"\n'}, {"a": "2", "b": "y\nz"}]
    log(whole := tmp_path / "whole.csv", *rows)
    data = whole.read_bytes()
    for size in range(len(data)):
        (torn := tmp_path / "torn.csv").write_bytes(data[:size])
        with contextlib.closing(Table(torn)) as table:
            for row in rows[len(table) :]:
                table.append(row)
        assert torn.read_bytes() == data


def test_continuing_a_long_log_takes_little_memory(tmp_path):
    (path := tmp_path / "log.csv").write_text("a,b\n" + f"{'1' * 100},2\n" * 20_000)
    tracemalloc.start()
    log(path, {"c": 3})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 200_000, path.read_text().count("\n")) == (True, 20_002)


@pytest.mark.parametrize("kind", [CsvOutput, JsonLinesOutput])
def test_a_row_that_a_full_disk_refused_is_written_with_the_next(tmp_path, kind):
    resource = pytest.importorskip("resource")
    rows, usual = [{"a": 1000 + i} for i in range(3)], resource.getrlimit(resource.RLIMIT_FSIZE)
    log(tmp_path / "unbroken", *rows, kind=kind)
    with contextlib.closing(kind(path := tmp_path / "log")) as output:
        output.write(rows[0], 0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 2, usual[1]))
        try:
            with pytest.raises(OSError, match="log"):
                output.write(rows[1], 0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        output.write(rows[2], 0)
    assert path.read_bytes() == (tmp_path / "unbroken").read_bytes()


@pytest.mark.parametrize("content", [b"a;b\r\n1,5;2\r\n", "a\tb\r\n1\t2\r\n".encode("utf-16"), b"a,b\r1,2\r"])
def test_a_log_that_was_saved_in_another_form_is_refused_and_kept(tmp_path, content):
    (path := tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(FileError, match="left as it is"):
        CsvOutput(path)
    assert path.read_bytes() == content


def test_rows_stay_with_a_renamed_folder_whatever_takes_its_name(tmp_path):
    with contextlib.closing(CsvOutput(tmp_path / "old" / "log.csv")) as output:
        output.write({"a": 1}, 0)
        (tmp_path / "old").rename(tmp_path / "new")
        log(tmp_path / "old" / "log.csv", {"a": 7})
        output.write({"a": 2}, 0)
    assert [(tmp_path / each / "log.csv").read_text() for each in ("old", "new")] == ["a\n7\n", "a\n1\n2\n"]


class Unprintable:
    def __str__(self):
        raise RuntimeError("no text")


@pytest.mark.parametrize("value", [Unprintable(), 10**5000, os.fsdecode(b"caf\xe9")], ids=["object", "int", "name"])
def test_a_value_that_cannot_be_written_is_refused_by_key_and_costs_no_other(tmp_path, value):
    with pytest.raises(SettingError, match="'odd'"):
        log(tmp_path / "log.csv", {"a": 1, "odd": value, 7: 2})
    assert read_table(tmp_path / "log.csv") == [{"a": "1", "7": "2"}]


def test_every_output_takes_odd_values(tmp_path, capsys):
    row = {"nans": np.full(2, np.nan), "keys": {(0, 1): np.nan, np.int64(2): 3}, 7: 1.0}
    log(tmp_path / "log.jsonl", row, kind=JsonLinesOutput)
    log(tmp_path / "board", row, kind=TensorBoardOutput)
    ConsoleOutput().write(row | {"name": os.fsdecode(b"caf\xe9")}, 0)
    HumanOutputFormat(narrow := io.TextIOWrapper(io.BytesIO(), "ascii")).write(row | {"é": 1}, {})
    logged = json.loads((tmp_path / "log.jsonl").read_text())
    assert logged == {"nans": [None, None], "keys": {"(0, 1)": None, "2": 3}, "7": 1.0}
    assert ("caf\\udce9" in capsys.readouterr().out, b"\\xe9" in narrow.buffer.getvalue()) == (True, True)


def test_a_table_that_is_written_again_stays_the_same(tmp_path):
    write_table(path := tmp_path / "table.csv", [{"return": -1.5e-7, "note": "-x", "other": "'=y"}])
    before = path.read_bytes()
    write_table(path, read_table(path))
    assert path.read_bytes() == before == b"return,note,other\n-1.5e-07,'-x,''=y\n"
