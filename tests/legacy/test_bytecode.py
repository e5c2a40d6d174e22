"""Schedules that were pickled by another Python than the one that runs the tests."""

import pytest

from paceline.common.legacy.functions import as_schedule
from paceline.common.legacy.pickles import Inert
from paceline.policies.recipes import LostSchedule


def read(bytecode):
    """As a function whose literal is 0.5, and that encloses 0.25."""
    code = Inert("types", "CodeType", (bytes.fromhex(bytecode), (None, 0.5), ("c",), ()))
    return as_schedule(Inert("cloudpickle", "_make_skel_func", (code,), {"closure_values": [0.25]}))


@pytest.mark.parametrize(
    ("bytecode", "value"),
    [("9700 7901", 0.5), ("9500 6701", 0.5), ("3e01 9500 5401 2400", 0.25)],
    ids=["3.12", "3.13", "3.13 enclosed"],
)
def test_a_constant(bytecode, value):
    assert read(bytecode) == value


def test_products_of_python_3_13_but_not_a_sum():
    assert read("9500 5301 5500 2d05 0000 2400")(0.5) == 0.25
    assert read("3e01 9500 5500 5401 2d05 0000 2400")(0.5) == 0.125
    assert isinstance(read("9500 5500 5301 2d00 0000 2400"), LostSchedule)
