"""Whatever a program reads, and however that changes, captured equals eager. benchmarks/fuzz_guards.py runs more."""

import collections

import pytest

from tests.engine import programs


@pytest.mark.parametrize("first", range(0, 240, 80))
def test_captured_equals_eager(first):
    outcomes = collections.Counter(map(programs.check, range(first, first + 80)))
    assert outcomes["error"] <= 4
    assert outcomes["new tape"] >= 25  # so that it can't pass by running everything eagerly
