import random
import sys

import pytest

from tests.faults import Trial


@pytest.mark.skipif(sys.platform != "linux", reason="names open files through /proc")
@pytest.mark.parametrize(("subject", "sample"), [("run", 6), ("sweep", 3)])
def test_after_a_sample_of_faults_the_end_is_the_unbroken_one(tmp_path, subject, sample):
    trial, rng = Trial(subject, tmp_path), random.Random(0)
    assert min(trial.counts.values()) > 50
    for kind, count in trial.counts.items():
        for n in rng.sample(range(1, count + 1), sample):
            trial.check(kind, n)
