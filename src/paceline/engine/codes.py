"""The numbers that stand for kernels and operations in a tape's table."""

from enum import IntEnum, auto

import torch

ROW_WIDTH = 16
"""A row holds the kernel's number, then the addresses of its outputs and inputs, then its sizes."""


class Kernel(IntEnum):
    COPY = auto()
    TRANSPOSE = auto()
    CONVERT = auto()
    MAP = auto()
    MAP_EXACT = auto()
    REDUCE = auto()
    REDUCE_EXACT = auto()
    ARG_EXTREME = auto()
    SORT = auto()
    MATMUL = auto()
    DOTS = auto()
    GATHER = auto()
    SCATTER = auto()
    UNIFORM = auto()
    ADAM = auto()
    RMSPROP = auto()
    REQUIRE = auto()


class Op(IntEnum):
    """An element-wise function of up to three operands. Those up to `WHERE` exist for every dtype."""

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
    FLOOR = auto()
    POW = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    TANH = auto()
    SIGMOID = auto()
    ERF = auto()
    ERFINV = auto()
    SIN = auto()
    COS = auto()
    MUL_ADD = auto()
    LERP = auto()
    GATE = auto()
    TANH_GRAD = auto()


class Epilogue(IntEnum):
    """What a matrix product does to its result before storing it."""

    NONE = auto()
    RELU = auto()
    GATE = auto()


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
