"""The numbers that stand for kernels and operations in a tape's table."""

from enum import IntEnum, auto

import torch

ROW_WIDTH = 22
"""A row holds the kernel's number, then the addresses of its outputs and inputs, then its sizes."""
TASKS_CELL, AFTER_CELL = 20, 21
"""Where a row holds its number of tasks, and how many rows of the other lane must be done before it."""
TILE_ROWS = 6
ADAM_TASK = 2**14


class Lookup(IntEnum):
    """Where the rows of a guard's stamp find their values."""

    WORD = 0
    DICT = 1
    CLASS = 2


class Desk(IntEnum):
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
    COPY = auto()
    CONVERT = auto()
    MAP = auto()
    MAP_EXACT = auto()
    REDUCE = auto()
    REDUCE_EXACT = auto()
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

    Those up to `WHERE` exist for every dtype, and those up to `SQRT` for float64. Those after `EXP` are rare.
    """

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
    TANH = auto()
    SIGMOID = auto()
    EXP = auto()
    FLOOR = auto()
    POW = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    ERF = auto()
    ERFINV = auto()
    SIN = auto()
    COS = auto()


class Epilogue(IntEnum):
    """What a matrix product does to its result before storing it."""

    NONE = auto()
    RELU = auto()
    GATE = auto()
    TANH_GRAD = auto()


class Dtype(IntEnum):
    BOOL = auto()
    UINT8 = auto()
    INT8 = auto()
    INT16 = auto()
    INT32 = auto()
    INT64 = auto()
    FLOAT32 = auto()
    FLOAT64 = auto()


DTYPE_CODES: dict[torch.dtype, Dtype] = {getattr(torch, code.name.lower()): code for code in Dtype}

SPLITMIX = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
"""The increment and two multipliers of SplitMix64 (Steele, Lea and Flood 2014)."""
