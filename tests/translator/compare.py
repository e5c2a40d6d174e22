"""Runs source text in Python and compiled, and requires the very same results: types, bits and order."""

import collections
import enum
import itertools
import linecache
import math
import random
import textwrap
import warnings

import numpy as np

from paceline.translator import Machine, NotCompiled, Snapshot

HEADER = """
import bisect, collections, copy, dataclasses, enum, functools, heapq, itertools, math, operator, random, typing
from collections import Counter, OrderedDict, defaultdict, deque
import numpy as np
"""
_numbers = itertools.count()


def module_of(text):
    """Its namespace. The translator finds the source as it does a notebook's."""
    file, text = f"<program {next(_numbers)}>", HEADER + textwrap.dedent(text)
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), namespace := {"__name__": "program"})
    return namespace


class Inputs:
    """Each has the same type for any seed."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.i, self.j, self.k = int(rng.integers(-9, 10)), int(rng.integers(1, 5)), np.int64(rng.integers(-9, 10))
        self.x, self.y, self.h = float(rng.normal() * 3), float(rng.uniform(0.1, 4)), np.float32(rng.normal())
        self.b, self.word = bool(seed % 2), ["up", "down", "left side", "Ab1"][seed % 4]
        self.xs, self.fs = rng.integers(-5, 6, 4 + seed % 3).tolist(), rng.normal(size=5).tolist()
        self.v, self.w, self.long = rng.normal(size=4), rng.normal(size=4).astype(np.float32), rng.normal(size=300)
        self.m, self.g = rng.normal(size=(3, 4)), rng.integers(0, 4, (4, 4))
        self.u, self.flags = rng.integers(0, 256, 6).astype(np.uint8), rng.random(4) < 0.5
        self.d, self.pair = {"a": self.i, "b": self.x}, (self.j, self.i)
        self.maybe = None if seed % 3 == 0 else self.j
        self.rng, self.old, self.py = rng, np.random.RandomState(seed), random.Random(seed)
        self.out = None


def spelt(thing):
    """As nested tuples, which are equal only if the types and the bits are."""
    if isinstance(thing, np.ndarray):
        return "array", thing.dtype.str, thing.shape, repr(thing.tolist())
    if isinstance(thing, np.random.Generator | np.random.RandomState | random.Random):
        state = thing.getstate() if isinstance(thing, random.Random) else None
        return spelt(state or getattr(thing, "get_state", lambda: thing.bit_generator.state)())
    if isinstance(thing, dict):
        return type(thing), *((spelt(key), spelt(value)) for key, value in thing.items())
    if isinstance(thing, list | tuple | set | frozenset | collections.deque):
        return type(thing), *map(spelt, thing)
    if isinstance(thing, str | bytes):
        return thing[:]
    if hasattr(thing, "to_dict"):
        return type(thing), repr(thing.to_dict()), str(getattr(thing, "dtype", "")), getattr(thing, "name", None)
    if hasattr(thing, "__dict__") and not isinstance(thing, type | enum.Enum) and not callable(thing):
        return type(thing), *((name, spelt(value)) for name, value in sorted(vars(thing).items()))
    return type(thing), "nan" if isinstance(thing, float) and math.isnan(thing) else repr(thing)


class RoundingOnly(AssertionError):
    """As where NumPy sums an array that lies in memory in another order."""


def outcome_of(action):
    try:
        with warnings.catch_warnings(action="ignore"):
            action()
    except NotCompiled:
        raise
    except Exception as error:
        return type(error)
    return None


def compare(function, make=Inputs, subjects=6, rounds=2, escapes=None):
    """Nothing may be left to Python, unless there is a list of `escapes` to add that to. Then it may also raise."""
    mine, its = ([make(seed) for seed in range(subjects)] for _ in range(2))
    machine = Machine(function, mine)

    def on_escape(site, _):
        if escapes is None:
            raise NotCompiled(site)
        escapes.append(site)

    def in_python():
        for subject in its:
            function(subject)

    machine.on_escape = on_escape
    for _ in range(rounds):
        machine.check_after(10**9)  # this is to be a second opinion
        raised = outcome_of(in_python)
        assert escapes is not None or raised is None, raised
        assert outcome_of(machine.run) is raised
    machine.lend_all()
    for one, other in zip(mine, its, strict=True):
        if names := [a[0] for a, b in zip(spelt(one)[1:], spelt(other)[1:], strict=True) if a != b]:
            is_far = any(Snapshot([one]).differences(Snapshot([other]), [""]))
            raise (AssertionError if is_far else RoundingOnly)(names)
    return machine


def function_of(lines, definitions=""):
    """Each line is an expression, or statements that end with one. Its value goes to an attribute of its own."""
    parts = []
    for number, line in enumerate(lines):
        *statements, last = line.split("; ")
        names = ", ".join(name for name in vars(Inputs(0)) if name in line)
        reads = f"{names}, = {', '.join(f's.{name}' for name in names.split(', '))}," if names else "pass"
        parts.append("\n    ".join([f"def part{number}(s):", reads, *statements, f"s.out{number} = {last}"]))
    calls = "\n    ".join(["def run(s):", *(f"part{number}(s)" for number in range(len(lines)))])
    return module_of("\n".join([textwrap.dedent(definitions), *parts, calls]))["run"]
