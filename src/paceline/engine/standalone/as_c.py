"""A listing as C99 statements, which allocate nothing and call only what `math.h` declares."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from paceline.engine.codes import Kernel, Op
from paceline.engine.program import Instruction, View, dense_strides
from paceline.engine.standalone.listing import LARGEST_WHOLE, Listing, truncates

_TYPES = {
    "bool": "unsigned char",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "long",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}
_FORMULAS = {
    Op.ADD: "a + b",
    Op.SUB: "a - b",
    Op.MUL: "a * b",
    Op.DIV: "a / b",
    Op.MIN: "b < a{nan} ? b : a",
    Op.MAX: "b > a{nan} ? b : a",
    Op.EQ: "a == b",
    Op.NE: "a != b",
    Op.LT: "a < b",
    Op.LE: "a <= b",
    Op.WHERE: "a != 0 ? b : c",
    Op.CLAMP: "a > c || (a < b && b > c) ? c : a < b ? b : a",
    Op.MUL_ADD: "a * b + c",
    Op.LERP: "a + c * (b - a)",
    Op.SIGMOID: "1 / (1 + expf(-a))",
    Op.POW: "powf(a, b)",
    Op.ABS: "fabsf(a)",
}
"""The others have their names in `math.h`."""
_NUMBERS_A_LINE = 7

Lines = list[str]


def constants(listing: Listing) -> str:
    """A single number is written where it is used."""
    lines = []
    for name, array in listing.constants.items():
        if array.size > 1:
            numbers = [_literal(x, array.dtype.name) for x in array.tolist()]
            rows = (", ".join(numbers[i : i + _NUMBERS_A_LINE]) for i in range(0, len(numbers), _NUMBERS_A_LINE))
            lines += [f"static const {_TYPES[array.dtype.name]} {name}[{array.size}] = {{"]
            lines += [*(f"    {row}," for row in rows), "};"]
    return "\n".join(lines)


def body(listing: Listing, storage: str) -> str:
    """Of a function that has the arguments as pointers. `storage` goes before the type of each working array."""
    lines = [f"{storage} {_type(dtype)} {name}[{size}];" for name, (dtype, size) in listing.scratch.items()]
    writer = _Writer(listing)
    return "\n".join(_indented(lines + [line for step in listing.steps for line in writer.lines(step)]))


def _type(dtype: torch.dtype) -> str:
    return _TYPES[str(dtype).removeprefix("torch.")]


def _literal(x: float, dtype: str) -> str:
    if not dtype.startswith("float"):
        return str(int(x)) if x > -(2**63) else f"({x + 1} - 1)"  # C has no negative literals
    if not math.isfinite(x):
        return "NAN" if math.isnan(x) else "INFINITY" if x > 0 else "-INFINITY"
    return f"{x:.8e}f" if dtype == "float32" else repr(x)


def _indented(lines: Lines) -> Lines:
    return [f"    {line}" for line in lines]


def _counters(shape: Sequence[int], letter: str) -> list[str]:
    return [f"{letter}{dim}" if length > 1 else "0" for dim, length in enumerate(shape)]


def _loops(shape: Sequence[int], letter: str, inner: Lines) -> Lines:
    """One block, in which `_counters` go through the shape."""
    heads = [
        f"for (int {i} = 0; {i} < {n}; {i}++) " for i, n in zip(_counters(shape, letter), shape, strict=True) if n > 1
    ]
    return ["".join(heads) + "{", *_indented(inner), "}"]


def _formula(op: Op | None, dtype: torch.dtype) -> str:
    assert op is not None
    usual = f"{op.name.lower()}{'f' if dtype == torch.float32 else ''}(a)"
    return _FORMULAS.get(op, usual).format(nan=" || b != b" if dtype.is_floating_point else "")


class _Writer:
    def __init__(self, listing: Listing) -> None:
        self._names, self._constants = listing.names, listing.constants

    def _at(self, view: View, counters: Sequence[str]) -> str:
        name = self._names[view.buffer]
        if (array := self._constants.get(name, np.empty(0))).size == 1:
            return _literal(array.item(), array.dtype.name)
        pairs = zip(counters, view.strides, strict=True)
        terms = [i if stride == 1 else f"{stride} * {i}" for i, stride in pairs if stride and i != "0"]
        return f"{name}[{' + '.join([str(view.offset)] * bool(view.offset) + terms) or 0}]"

    def lines(self, step: Instruction) -> Lines:
        match step.kernel:
            case Kernel.MAP:
                return self._map(step)
            case Kernel.REDUCE:
                return self._reduce(step.op, *step.views)
            case Kernel.MATMUL:
                return self._product(*step.views)
            case Kernel.CUMSUM | Kernel.ARG_EXTREME:
                return self._scan(step.op, *step.views)
        return self._indexed(step)

    def _map(self, step: Instruction) -> Lines:
        (out, x, *_), i = step.views, _counters(step.outputs[0].shape, "i")
        operands = ", ".join(f"{name} = {self._at(view, i)}" for name, view in zip("abc", step.inputs, strict=False))
        if truncates(step):
            value = f"({_type(out.dtype)})(a > -{LARGEST_WHOLE} && a < {LARGEST_WHOLE} ? (long long)a : 0)"
        elif step.op == Op.COPY:
            value = "a" if x.dtype == out.dtype else "a != 0" if out.dtype == torch.bool else f"({_type(out.dtype)})a"
        else:
            value = _formula(step.op, x.dtype)
        return _loops(out.shape, "i", [f"const {_type(x.dtype)} {operands};", f"{self._at(out, i)} = {value};"])

    def _reduce(self, op: Op | None, out: View, x: View) -> Lines:
        folded, kind = x.shape[out.ndim :], _type(x.dtype)
        i, k = _counters(out.shape, "i"), _counters(folded, "k")
        first = "0" if op == Op.ADD else self._at(x, i + ["0"] * len(k))
        fold = _loops(folded, "k", [f"const {kind} b = {self._at(x, i + k)};", f"a = {_formula(op, x.dtype)};"])
        return _loops(out.shape, "i", [f"{kind} a = {first};", *fold, f"{self._at(out, i)} = a;"])

    def _product(self, out: View, a: View, b: View) -> Lines:
        rows, columns, width = out.shape[:-1], a.shape[out.ndim - 1 :], out.shape[-1:]
        i, k, j = _counters(rows, "i"), _counters(columns, "k"), _counters(width, "j")
        depth = [stride * b.strides[1] for stride in dense_strides(columns)]
        b = b.strided([rows[0], *columns, *width], [b.strides[0], *depth, b.strides[2]])
        term = f"{self._at(out, i + j)} += {self._at(a, i + k)} * {self._at(b, i[:1] + k + j)};"
        return _loops(rows, "i", _loops(columns, "k", _loops(width, "j", [term])))

    def _scan(self, op: Op | None, out: View, x: View) -> Lines:
        """A running sum, or the position of the extreme `op`. As in PyTorch, the first wins, and NaN before all."""
        around, length, kind = x.shape[::2], x.shape[1:2], _type(x.dtype)
        (i, j), (k,) = _counters(around, "i"), _counters(length, "k")
        if op is None:
            inner = [f"a += {self._at(x, [i, k, j])};", f"{self._at(out, [i, k, j])} = a;"]
            return _loops(around, "i", [f"{kind} a = 0;", *_loops(length, "k", inner)])
        wins, position = f"a == a && !(b {'<=' if op == Op.MAX else '>='} a)", self._at(out, [i, j])
        inner = [f"const {kind} b = {self._at(x, [i, k, j])};", f"if ({wins}) {{ a = b; {position} = {k}; }}"]
        start = [f"{kind} a = {self._at(x, [i, '0', j])};", f"{position} = 0;"]
        return _loops(around, "i", start + _loops(length, "k", inner))

    def _indexed(self, step: Instruction) -> Lines:
        out, x, index = step.views
        picked, whole = (out, x) if step.kernel == Kernel.GATHER else (x, out)
        i, j, last = _counters(index.shape, "i"), _counters(picked.shape[3:], "j"), whole.shape[1] - 1
        one, among = self._at(picked, i + j), self._at(whole, [i[0], "k", i[2], *j])
        move = f"{one} = {among};" if step.kernel == Kernel.GATHER else f"{among} {'+=' if step.op else '='} {one};"
        clip = [f"long long k = {self._at(index, i)};", f"k = k < 0 ? 0 : k > {last} ? {last} : k;"]
        return _loops(index.shape, "i", clip + _loops(picked.shape[3:], "j", [move]))
