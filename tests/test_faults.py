import random
import sys

import pytest

from paceline.reporting.tables import Table
from tests.faults import Fault, Trial


@pytest.mark.skipif(sys.platform != "linux", reason="names open files through /proc")
@pytest.mark.parametrize(("subject", "sample"), [("run", 6), ("sweep", 3)])
def test_after_a_sample_of_faults_the_end_is_the_unbroken_one(tmp_path, subject, sample):
    trial, rng = Trial(subject, tmp_path), random.Random(0)
    assert min(trial.counts.values()) > 50
    for kind, count in trial.counts.items():
        for n in rng.sample(range(1, count + 1), sample):
            trial.check(kind, n)


def test_a_write_that_fails_half_way_leaves_no_torn_row(tmp_path):
    with Fault("file", float("inf"), tmp_path).injected():
        (table := Table(tmp_path / "log.csv")).append({"text": "first"})
        Fault.active.n = Fault.active.count + 1
        with pytest.raises(OSError, match=r"log\.csv"):
            table.append({"text": "second"})
        table.close()
    assert (tmp_path / "log.csv").read_text() == "text\nfirst\nsecond\n"
