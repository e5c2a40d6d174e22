import math

import pytest

from paceline.errors import FileError, MissingFileError
from paceline.reporting import tables

PLAIN = "r,l\n1.5,10\n-2.25,1200\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def columns(path):
    return {key: column.tolist() for key, column in tables.read_columns(path, ["r", "l"]).items()}


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        '#{"t_start": 1, "env_id": "A"}\n' + PLAIN,
        PLAIN.replace("\n", "\r\n").rstrip(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", "\t"),
        PLAIN.replace("-", "−"),
        PLAIN.replace("\n", ",\n"),
        "r,l\n1.5,10,\n-2.25,1200,\n",
        ' R , L \n\n"1.5", 10\n,\n-2.25,"1200"\n',
        "Results of Monday\n\n" + PLAIN,
        "r,l\n1.5,10\nr,l\n-2.25,1200\n",
        PLAIN + "3.5,1\0\0\0",
        "r,l\n1.5,10\n7,1\0\0\0-2.25,1200\n",
        PLAIN + "3.",
        "r;l\n1.5;10\n-2.250;1200\n",
    ],
)
def test_the_same_numbers_however_they_were_saved_or_torn(saved, content):
    assert columns(saved(content)) == {"r": [1.5, -2.25], "l": [10, 1200]}


@pytest.mark.parametrize("content", ["", "\0\0\0", '#{"t_st', "#{}\nr,", "r,l\n"])
def test_a_file_that_has_only_just_begun_is_empty(saved, content):
    assert columns(saved(content)) == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("r,l\n1,2\nabout 3,4\n", "'about 3' among the numbers of r"),
        ("r,l\nhigh,2\n", "'high' among the numbers of r"),
        ('r,l\n1,"1,200"\n', "'1,200' among the numbers of l"),
        ("r;l\n1;1,200\n", "'1,200', which may be thousands or a decimal"),
        ("r;l\n1,5;1.200\n", "'1.200', which may be thousands or a decimal"),
        ("r;l\n998;998\n1.000;1.000\n", "'1.000', which may be thousands or a decimal"),
        ("r\tl\n998\t1.000\n", "'1.000', which may be thousands or a decimal"),
        ("r,l\n1,5,10\n2,5,20\n", "2 columns, but 2 rows don't"),
        ("reward,length\n1,2\n", "no header that names r, l"),
        ("r,l,r\n1,2,3\n", "two columns named r"),
    ],
)
def test_an_unclear_file_names_the_cause(saved, content, message):
    with pytest.raises(FileError, match=message):
        columns(saved(content))


@pytest.mark.parametrize(
    ("row", "message"), [("3.5,1", "may be cut short"), ("7\n", "'7'"), ("7,1,200\n", "'7,1,200'")]
)
def test_a_row_that_is_left_out_is_mentioned(saved, row, message):
    with pytest.warns(UserWarning, match=message):
        assert columns(saved(PLAIN + row)) == {"r": [1.5, -2.25], "l": [10, 1200]}


def test_text_in_another_encoding_is_refused(saved):
    with pytest.raises(FileError, match="not in UTF-8"):
        tables.read_rows(saved("r,l,level\n1,2,café\n".encode("cp1252")), ["r", "l"])


def test_only_quotes_keep_the_spaces_around_text(saved):
    assert tables.read_rows(saved('a,b\n x ," y ""z"" "\n')) == [{"a": "x", "b": ' y "z" '}]


def test_names_that_differ_only_in_case_stay_apart(saved):
    assert tables.read_rows(saved("r,L,R\n1,2,3\n"), ["r", "l"]) == [{"r": "1", "l": "2", "R": "3"}]


def test_missing_values_truth_values_and_text(saved):
    numbers = tables.read_numbers(saved("a,b,name\n,True,x\nn/a,False,y\n2,nan,z\n"))
    assert numbers.keys() == {"a", "b"}
    assert numbers["a"] == pytest.approx([math.nan, math.nan, 2], nan_ok=True)
    assert numbers["b"] == pytest.approx([1, 0, math.nan], nan_ok=True)


def test_rows_read_back_as_a_table_wrote_them(tmp_path):
    table = tables.Table(tmp_path / "table.csv", comment="#note")
    table.append({"Name": "=1+1", "args": '{"a": 1, "b": 2}'})
    table.close()
    assert tables.read_rows(tmp_path / "table.csv") == [{"name": "=1+1", "args": '{"a": 1, "b": 2}'}]
    assert (tmp_path / "table.csv").read_text().startswith("#note\n")


def test_a_missing_file(tmp_path):
    with pytest.raises(MissingFileError):
        tables.read_rows(tmp_path / "none.csv")
