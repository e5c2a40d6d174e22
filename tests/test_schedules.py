import math

import pytest

from paceline import Schedule
from paceline.errors import SettingError


def test_lines_between_points_and_flat_outside():
    schedule = Schedule([(0.2, 1), (0.6, 3), (0.6, 10)])
    assert [schedule(1 - done) for done in (0, 0.4, 0.59, 0.61, 1)] == pytest.approx([1, 2, 2.95, 10, 10])


def test_a_table_follows_its_function_and_a_line_needs_two_points():
    table = Schedule.tabulate(lambda remaining: math.exp(-3 * remaining))
    assert [table(x) for x in (0, 0.12345, 1)] == pytest.approx([1, math.exp(-0.37035), math.exp(-3)], rel=1e-5)
    assert Schedule.tabulate(lambda remaining: 3e-4 * remaining) == Schedule.linear(3e-4)


@pytest.mark.parametrize("points", [[], [(0.5, 1), (0.2, 1)], [(0, 1), (2, 1)], [(0, math.nan)]])
def test_bad_points_are_refused(points):
    with pytest.raises(SettingError):
        Schedule(points)
