"""Reorders the long sums that autograd makes for a tensor that is used at every step of a loop.

For a weight, each step gives a thin product, and all of those become one deep product. For a sequence that
is indexed, each step gives zeros with one slice filled in, and those are added where they belong.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.engine.program import Buffer, View
from paceline.engine.trace import Node

aten = torch.ops.aten
_FEWEST_TERMS = 3


@dataclass
class _Sum:
    additions: list[Node] = field(default_factory=list)
    products: list[tuple[Node, View, View]] = field(default_factory=list)
    """Each stands for `left.T @ right`."""
    slices: list[Node] = field(default_factory=list)
    others: list[tuple[Node, View]] = field(default_factory=list)
    """Any other term, with the addition that reads it."""

    def joined(self, other: "_Sum") -> "_Sum":
        if len(other.additions) > len(self.additions):
            return other.joined(self)
        for name, terms in vars(other).items():
            vars(self)[name] += terms
        return self


def regroup_sums(nodes: list[Node], kept: set[Buffer]) -> list[Node]:
    uses = Counter(view.buffer for node in nodes for view in node.operands)
    makers: dict[Buffer, Node] = {}
    sums: dict[Node, _Sum] = {}
    for node in nodes:
        if node.name not in ("add", "mm", "select_backward", "slice_backward") or node.kwargs or node.is_python:
            continue
        (result,) = node.results
        if not result or result.dtype != torch.float32 or result.size == 0:
            continue
        if node.name == "add":
            if [(x.dtype, x.shape) for x in node.operands] != [(result.dtype, result.shape)] * len(node.args):
                continue
            first, second = (_term(node, x, makers.get(x.buffer), sums) for x in node.operands)
            sums[node] = first.joined(second)
            sums[node].additions.append(node)
        if uses[result.buffer] == 1 and result.buffer.storage is None and result.buffer not in kept:
            makers[result.buffer] = node

    replacements: defaultdict[Node, list[Node]] = defaultdict(list)
    positions = {node: i for i, node in enumerate(nodes)}
    for last, terms in sums.items():
        if len(terms.products) + len(terms.slices) >= _FEWEST_TERMS:
            _rewrite(last, terms, replacements, positions)
    return [new for node in nodes for new in replacements.get(node, [node])]


def _term(addition: Node, x: View, maker: Node | None, sums: dict[Node, _Sum]) -> _Sum:
    """`maker` made `x` for this addition alone."""
    if maker and (made := maker.results[0]):
        if maker.name == "mm":
            left, right = maker.operands[0].T, maker.operands[1]
            is_thin = left.size + right.size <= 2 * made.size
            if is_thin and x.geometry in (made.geometry, made.T.geometry):
                return _Sum(products=[(maker, left, right) if x.geometry == made.geometry else (maker, right, left)])
        elif x.geometry == made.geometry:
            return sums.pop(maker) if maker.name == "add" else _Sum(slices=[maker])
    return _Sum(others=[(addition, x)])


def _rewrite(last: Node, terms: _Sum, replacements: defaultdict[Node, list[Node]], positions: dict[Node, int]) -> None:
    """Every operand is still read at the point where it was, since it may be overwritten later."""

    def emit(at: Node, op: Any, *args: View, result: View | None = None) -> View:
        written = [] if result else [args[0]]
        replacements[at].append(Node(op, args, {}, at.place, [*args], written, [result or args[0]]))
        return result or args[0]

    (result,) = last.results
    assert result is not None
    replacements.update((addition, []) for addition in terms.additions)
    parts = []
    if terms.slices or terms.others:
        total = View.empty(result.shape, result.dtype)
        addends = [(node, _slice_of(total, node), node.operands[0]) for node in terms.slices]
        addends += [(node, total, x) for node, x in terms.others]
        parts.append(emit(min((node for node, _, _ in addends), key=positions.__getitem__), aten.zero_.default, total))
        for node, target, x in addends:
            emit(node, aten.add_.Tensor, target, x)
    if terms.products:
        depth, start = sum(left.shape[0] for _, left, _ in terms.products), 0
        lefts, rights = (View.empty([depth, length], result.dtype) for length in result.shape)
        for node, left, right in terms.products:
            emit(node, aten.copy_.default, lefts.narrow(0, start, left.shape[0]), left)
            emit(node, aten.copy_.default, rights.narrow(0, start, left.shape[0]), right)
            start += left.shape[0]
        target = View.empty(result.shape, result.dtype) if parts else result
        parts.append(emit(last, aten.mm.default, lefts.T, rights, result=target))
    if parts[0] is not result:
        emit(last, aten.add.Tensor if len(parts) == 2 else aten.clone.default, *parts, result=result)


def _slice_of(total: View, node: Node) -> View:
    grad, _, dim, *where = node.args
    if node.name == "select_backward":
        return total.select(dim, where[0] % total.shape[dim])
    return total.narrow(dim, slice(*where).indices(total.shape[dim])[0], grad.shape[dim], where[2])
