"""Each construct and function, compiled and in Python."""

import re
from pathlib import Path

import pytest

from paceline.translator import Machine
from tests.translator.compare import Inputs, compare, function_of, module_of
from tests.translator.generating import generate


def sections(name, heading):
    parts = re.split(heading, Path(__file__).with_name(name).read_text(), flags=re.MULTILINE)
    return [pytest.param(text, id=title) for title, text in zip(parts[1::2], parts[2::2], strict=True)]


@pytest.mark.parametrize("text", sections("expressions.txt", r"^\[([a-z ,]+)\]$"))
def test_expressions(text):
    compare(function_of(text.strip().splitlines()))


@pytest.mark.parametrize("text", sections("programs.txt", r"^## (.*)$"))
def test_programs(text):
    compare(module_of(text)["run"])


@pytest.mark.parametrize("seed", range(6))
def test_generated_programs(seed):
    """`benchmarks/fuzz_translator.py` runs many more."""
    compare(module_of(generate(seed))["run"], rounds=3, escapes=[])


FAULTS = """
def run(s):
    s.xs.append(s.rng.random())
    s.v[0] += 1
    match s.fault:
        case 0: s.xs[99]
        case 1: s.g[0, s.j + 3]
        case 2: s.d[s.word]
        case 3: s.x / (s.j - s.j)
        case 4: math.sqrt(-s.y)
        case 5: int(s.x * math.inf)
        case 6: s.u[0] = 255 + s.j
        case 7: s.v + s.m[:, 0]
        case 8: s.out + 1
        case 9: s.missing
        case 10: a, b = s.xs
        case 11: s.rng.choice(3, p=[0.5, s.y + 1, 0])
        case 12: math.exp(1e3 + s.y)
        case 13: assert s.j < 0, "too large"
"""


def test_an_error_is_pythons_own_and_comes_after_just_what_precedes_it():
    run, mine, its = module_of(FAULTS)["run"], Inputs(0), Inputs(0)
    machine = Machine(run, [mine])
    for mine.fault in range(14):
        its.fault = mine.fault
        with pytest.raises(Exception) as expected:  # noqa: PT011
            run(its)
        machine.check_after(10**9)
        with pytest.raises(expected.type, match=re.escape(str(expected.value))):
            machine.run()
        assert (mine.xs, mine.v[0]) == (its.xs, its.v[0])


def test_an_integer_that_outgrows_a_word_stays_exact():
    subject = Inputs(0)
    machine = Machine(module_of("def run(s):\n    s.j *= 2**20 + 1")["run"], [subject])
    expected = subject.j * (2**20 + 1) ** 5
    for _ in range(5):
        machine.run()
    assert subject.j == expected
