"""Runs a chain of element-wise operations on large tensors a few rows at a time, so that it stays in the cache."""

import dataclasses
import math
from collections import Counter
from typing import Any

import torch

from paceline.engine.lowering import has_rule
from paceline.engine.program import Buffer, View
from paceline.engine.schema import map_call
from paceline.engine.trace import Node

_LARGE = 2**18  # elements
_BLOCK = 2**14
_MOST_BLOCKS = 32  # each is lowered by itself, which takes time
_LOSSES = {"mse_loss": 2, "huber_loss": 2, "smooth_l1_loss": 2}  # where each takes its kind of reduction
_LOSSES |= {f"{name}_backward": position + 1 for name, position in _LOSSES.items()}


def split_into_blocks(nodes: list[Node], kept: set[Buffer]) -> list[Node]:
    if not any(view.buffer.nbytes >= _LARGE for node in nodes for view in node.operands):
        return nodes
    uses = Counter(view.buffer for node in nodes for view in node.operands)
    uses.update(kept)
    done: list[Node] = []
    chain = _Chain()
    for node in nodes:
        if not chain.takes(node) and chain.lets_pass(node):
            done.append(node)
            continue
        if not chain.takes(node):
            done += chain.in_blocks(uses)
            chain = _Chain()
        if chain.takes(node):
            chain.add(node)
        else:
            done.append(node)
    return done + chain.in_blocks(uses)


class _Chain:
    """Operations in which row i of the result needs only row i of each operand. None changes anything in place."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._made: dict[Buffer, View] = {}
        self._rows = 0

    def takes(self, node: Node) -> bool:
        result = _rowwise_result(node)
        if result is None or self._rows not in (0, result.shape[0]):
            return False
        return all(
            _has_rows(x, result) and _same_rows(x, self._made[x.buffer])
            for x in node.operands
            if x.buffer in self._made
        )

    def lets_pass(self, node: Node) -> bool:
        """Whether `node` can run before the whole chain."""
        is_pure = not node.is_python and node.op.namespace == "aten" and not node.written
        return is_pure and not any(x and x.buffer in self._made for x in (*node.operands, *node.results))

    def add(self, node: Node) -> None:
        (result,) = node.results
        assert result is not None
        self._nodes.append(node)
        self._made[result.buffer], self._rows = result, result.shape[0]

    def in_blocks(self, uses: Counter[Buffer]) -> list[Node]:
        if len(self._nodes) < 2:
            return self._nodes
        inner_uses = Counter(x.buffer for node in self._nodes for x in node.operands)
        private = [each for each in self._made if each.storage is None and inner_uses[each] == uses[each]]
        widest = max(x.size for node in self._nodes for x in (*node.operands, *node.results) if x) // self._rows
        step = max(_BLOCK // widest, math.ceil(self._rows / _MOST_BLOCKS))
        starts = range(0, self._rows, step)
        return [node for start in starts for node in self._block(start, min(step, self._rows - start), private)]

    def _block(self, start: int, rows: int, private: list[Buffer]) -> list[Node]:
        """The chain for some rows. What nothing else reads gets small buffers, which the next block can use again."""
        small = {buffer: Buffer(buffer.nbytes // self._rows * rows) for buffer in private}

        def cut(x: View) -> View:
            return x.moved(small[x.buffer]).narrow(0, 0, rows) if x.buffer in small else x.narrow(0, start, rows)

        def cut_node(node: Node, result: Any) -> Node:
            parts = {x: cut(x) if _has_rows(x, result) else x for x in node.operands}
            args, kwargs = map_call(View, parts.__getitem__, node.args, node.kwargs)
            operands = [parts[x] for x in node.operands]
            return dataclasses.replace(node, args=args, kwargs=kwargs, operands=operands, results=[cut(result)])

        return [cut_node(node, node.results[0]) for node in self._nodes]


def _rowwise_result(node: Node) -> View | None:
    """The result of `node`, if it is large and could be worked out row by row."""
    result = node.results[0] if len(node.results) == 1 and not node.written else None
    if not result or not result.shape or result.shape[0] < 2 or not has_rule(node):
        return None
    is_large = result.size > 0 and max(x.size for x in (result, *node.operands)) >= _LARGE
    lies_by_rows = result.is_whole and result.strides[0] * result.shape[0] == result.size
    return result if is_large and lies_by_rows and _keeps_rows_apart(node) else None


def _keeps_rows_apart(node: Node) -> bool:
    if node.name in ("sum", "mean"):
        dims = node.args[1] if len(node.args) > 1 else None
        return bool(dims) and all(node.operands[0].axis(dim) for dim in dims or ())
    if node.name in _LOSSES:
        return [*node.args[_LOSSES[node.name] :], 1][0] == 0
    return torch.Tag.pointwise in node.op.tags or node.name == "_to_copy"


def _has_rows(x: View, result: View) -> bool:
    """As opposed to being broadcast along them."""
    return x.ndim >= result.ndim and x.shape[0] == result.shape[0]


def _same_rows(x: View, made: View) -> bool:
    """Whether each row of `x` lies within the same row of `made`."""
    reach = sum((length - 1) * stride for length, stride in zip(x.shape[1:], x.strides[1:], strict=True))
    return (x.dtype, x.offset, x.strides[0]) == (made.dtype, 0, made.strides[0]) and reach < made.strides[0]
