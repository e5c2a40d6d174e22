"""What a tape and its compiled code agree on: kernels, operations, and the layout of shared memory."""

from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch

ROW_WIDTH = 4
CODE_CELL, ARGUMENTS_CELL, TASKS_CELL, AFTER_CELL = range(ROW_WIDTH)
"""A row: the addresses of a kernel and of its arguments, its tasks, and how many rows of the other lane go first."""
LOOK_AHEAD = 24
"""How many rows or columns ahead a large product prefetches."""
LONGEST_SORT = 512
"""The kernel's time is quadratic."""
ADAM_TASK = 2**14


class Lookup(IntEnum):
    """Where the rows of a guard's stamp find their values."""

    WORD = 0
    DICT = 1
    CLASS = 2


class Cell(IntEnum):
    """The words of a row in a routine of the driver."""

    KERNEL = 0
    PYTHON = 1
    CAN_STOP = 2
    ARGUMENTS = 3
    COUNT = 72


class Shared(IntEnum):
    """The memory through which threads share a run, as byte offsets. What different threads write lies apart."""

    FREE = 0
    """1 while no run uses it."""
    FIRST_DONE = 128
    SECOND_DONE = 256
    KEY = 384
    """1 while the second lane has rows left, and no one walks it."""
    SECOND_NEEDS = 392
    IS_HELPED = 400
    TABLE = 408
    ROWS = 416
    FIRST_BOARD = 512
    SECOND_BOARD = 640
    SIZE = 768


class Board(IntEnum):
    """Where a lane posts a row that falls into tasks, as byte offsets."""

    ROW = 0
    UNCLAIMED = 8
    HELPED = 16
    FINISHED = 24


class Kernel(IntEnum):
    """The views of a `MAP` or a `REDUCE` have one shape, and a last stride of 0 or 1. Both end up in a `LOOP`."""

    MAP = auto()
    REDUCE = auto()
    LOOP = auto()
    TRANSPOSE = auto()
    CUMSUM = auto()
    ARG_EXTREME = auto()
    SORT = auto()
    MATMUL = auto()
    DOTS = auto()
    MAX_POOL = auto()
    GATHER = auto()
    SCATTER = auto()
    UNIFORM = auto()
    ADAM = auto()
    RMSPROP = auto()
    REQUIRE = auto()


class Op(IntEnum):
    """An element-wise function of up to three operands.

    Those up to `WHERE` exist for every dtype, and those up to `SQRT` for float64. Those from `TANH` on are slow.
    """

    COPY = auto()
    """Into the dtype of the result."""
    ADD = auto()
    SUB = auto()
    MUL = auto()
    MIN = auto()
    MAX = auto()
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    WHERE = auto()
    DIV = auto()
    SQRT = auto()
    ABS = auto()
    CLAMP = auto()
    MUL_ADD = auto()
    LERP = auto()
    HUBER = auto()
    GATE = auto()
    TANH_GRAD = auto()
    SIGMOID_GRAD = auto()
    FLOOR = auto()
    TANH = auto()
    SIGMOID = auto()
    EXP = auto()
    POW = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    ERF = auto()
    ERFINV = auto()
    SIN = auto()
    COS = auto()


class Loop(NamedTuple):
    """What the kernel of a `LOOP` is written for. Its values are numbered: the inputs, and then the terms."""

    terms: tuple[tuple[Op | None, torch.dtype, Any], ...]
    """A function with the numbers of its operands, or None with a constant as text, which tells 0.0 from -0.0."""
    results: tuple[tuple[int, Op | None], ...]
    """For each output, its value, and the function that reduces it, if any."""
    ndim: int
    moves: tuple[int, ...]
    """For each view, a bit for each dimension along which its stride isn't 0."""
    reduced: tuple[int, ...]
    long: tuple[int, ...]
    """The reduced dimensions that are summed in blocks."""
    shared: int | None
    """The dimension that is cut into tasks."""
    columns: int
    """The last length, or 0 if the kernel serves any."""
    vectors: int
    """How many registers' worth of columns it takes at a time."""


DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)

SPLITMIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""The increment and two multipliers of SplitMix64 (Steele, Lea and Flood 2014)."""
