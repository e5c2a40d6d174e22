"""A listing as Python statements on NumPy arrays."""

import base64
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.engine.codes import Kernel, Op
from paceline.engine.program import Buffer, Instruction, View
from paceline.engine.standalone.listing import LARGEST_WHOLE, Listing, truncates

_FORMULAS = {
    Op.COPY: "{0}",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "{0} / {1}",
    Op.MIN: "np.minimum({0}, {1})",
    Op.MAX: "np.maximum({0}, {1})",
    Op.EQ: "{0} == {1}",
    Op.NE: "{0} != {1}",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.WHERE: "np.where({0}, {1}, {2})",
    Op.CLAMP: "np.minimum(np.maximum({0}, {1}), {2})",
    Op.MUL_ADD: "{0} * {1} + {2}",
    Op.LERP: "{0} + {2} * ({1} - {0})",
    Op.SIGMOID: "1 / (1 + np.exp(-{0}))",
    Op.POW: "np.power({0}, {1})",
    Op.ERF: "np.frompyfunc(math.erf, 1, 1)({0})",
}
"""The others have their names in NumPy."""
_FOLDS: dict[Op | None, str] = {Op.ADD: "sum", Op.MIN: "min", Op.MAX: "max"}

PRELUDE = """\
import base64
import math

import numpy as np


def _decode(text, dtype):
    return np.frombuffer(base64.b64decode(text), dtype)


def _view(array, offset, shape, strides):
    size = array.itemsize
    return np.ndarray(shape, array.dtype, array, offset * size, [stride * size for stride in strides])


def _picks(index, length):
    outer, _, inner = index.shape
    return np.arange(outer)[:, None, None], index.clip(0, length - 1), np.arange(inner)
"""


def constants(listing: Listing) -> str:
    lines = []
    for name, array in listing.constants.items():
        dtype = array.dtype.newbyteorder("<")
        text = base64.encodebytes(array.astype(dtype).tobytes()).decode()
        quoted = f'"{text.strip()}"' if text.count("\n") == 1 else f'"""\n{text}"""'
        lines.append(f'{name} = _decode({quoted}, "{dtype.str}")')
    return "\n".join(lines)


def body(listing: Listing) -> str:
    """Of a function that has the arguments as flat arrays, in a module with the `PRELUDE` and the `constants`."""
    kinds = {name: (size, str(dtype).removeprefix("torch.")) for name, (dtype, size) in listing.scratch.items()}
    lines = [f'{name} = np.empty({size}, "{dtype}")' for name, (size, dtype) in kinds.items()]
    return textwrap.indent("\n".join(lines + [_statement(step, listing.names) for step in listing.steps]), "    ")


def run(steps: list[Instruction], arrays: Mapping[Buffer, np.ndarray]) -> None:
    names = {buffer: f"x{i}" for i, buffer in enumerate(arrays)}
    scope: dict[str, Any] = {names[buffer]: array for buffer, array in arrays.items()}
    with np.errstate(all="ignore"):
        exec("\n".join([PRELUDE, *(_statement(step, names) for step in steps)]), scope)


def _expression(view: View, names: Mapping[Buffer, str]) -> str:
    name, start = names[view.buffer], view.offset
    if view.ndim == 1 and view.strides[0] > 0:
        step = view.strides[0]
        return f"{name}[{start or ''}:{start + view.size * step}{f':{step}' if step > 1 else ''}]"
    if not any(view.strides) and view.ndim <= 1:
        return f"{name}[{start}:{start + 1}]"
    return f"_view({name}, {start}, {view.shape}, {view.strides})"


def _statement(step: Instruction, names: Mapping[Buffer, str]) -> str:
    (out, x, *others), op = step.views, step.op
    to, *given = (_expression(view, names) for view in step.views)
    match step.kernel:
        case Kernel.MAP if truncates(step):
            value = f"np.where(np.abs({given[0]}) < {LARGEST_WHOLE}, {given[0]}, 0).astype(np.int64)"
        case Kernel.MAP:
            assert op is not None
            value = _FORMULAS.get(op, f"np.{op.name.lower()}({{0}})").format(*given)
        case Kernel.REDUCE:
            value = f"{given[0]}.{_FOLDS[op]}(axis={(*range(out.ndim, x.ndim),)})"
        case Kernel.MATMUL:
            count, depth, _ = others[0].shape
            rows = math.prod(out.shape[1:-1])
            return f"{to}[...] += ({given[0]}.reshape({count}, {rows}, {depth}) @ {given[1]}).reshape({out.shape})"
        case Kernel.CUMSUM:
            value = f"{given[0]}.cumsum(axis=1)"
        case Kernel.ARG_EXTREME:
            value = f"{given[0]}.arg{_FOLDS[op]}(axis=1)"
        case Kernel.GATHER:
            value = f"{given[0]}[_picks({given[1]}, {x.shape[1]})]"
        case _:
            picks = f"_picks({given[1]}, {out.shape[1]})"
            return f"np.add.at({to}, {picks}, {given[0]})" if op else f"{to}[{picks}] = {given[0]}"
    return f"{to}{'[...]' if to.endswith(')') else ''} = {value}"
