import pytest

from paceline import Episode, Evaluation
from paceline.errors import FileError
from paceline.experiments.results import Condition, Results
from paceline.reporting.tables import read_table


@pytest.mark.parametrize("text", ["Method,Score\nours,1.5\n", "# March\nseed\n1\n", "notes", "a,b\n1,2,3\n"])
def test_a_table_of_the_users_is_refused_and_kept(tmp_path, text):
    (tmp_path / "results.csv").write_text(text)
    with pytest.raises(FileError, match=r"(?i)move it away"), Results(tmp_path):
        pass
    assert (tmp_path / "results.csv").read_text() == text


def test_overwriting_one_condition_keeps_the_others_and_a_users_column(tmp_path):
    evaluation = Evaluation([Episode(-1.5, 2, 0, True, False, None)])
    upper, lower = (Condition("model", "Env-v0", {"level": level}, "default", True) for level in "Aa")
    with Results(tmp_path) as results:
        results.add(upper, 0, evaluation, overwrite=False)
        header, row = results.path.read_text().splitlines()
        results.path.write_text(f"{header},My Note\n{row.replace('True', 'TRUE')},good")
        results.add(lower, 1, evaluation, overwrite=True)
        assert (results.seeds(upper), results.seeds(lower)) == ({0}, {1})
    assert [(row["return"], row["My Note"]) for row in read_table(results.path)] == [("-1.5", "good"), ("-1.5", "nan")]
