import csv

from paceline.reporting.logger import CsvOutput, Logger


def test_a_late_key_gets_a_column_and_text_stays_text(tmp_path):
    logger = Logger([CsvOutput(tmp_path / "progress.csv")])
    for row in [{"a": 1}, {"a": -2, "note": '=SUM(A1), "x"\n'}, {"b": 0.5}]:
        for key, value in row.items():
            logger.record(key, value)
        logger.dump()
    with (tmp_path / "progress.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["a", "note", "b"], ["1", "", ""], ["-2", '\'=SUM(A1), "x"\n', ""], ["", "", "0.5"]]
