"""Turns element-wise steps and reductions into loops. Large ones over the same elements share a loop.

A step joins an earlier loop if all that it reads is ready there. A cheap formula is worked out again in each loop
that needs it, and a result that nothing reads from memory is never stored. So the [batch, i, j] tensors of a pairwise
loss and of its gradient never exist. Shapes alone decide, so the same trace always gives the same bits.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from paceline.engine.codes import Kernel, Loop, Op
from paceline.engine.passes import regions_of
from paceline.engine.program import Buffer, Instruction, Sizes, View, remembered

_LARGE = 1024  # elements. Smaller loops are all alike, so that few kernels serve them.
_FEWEST_COLUMNS = 16
_MOST_FIXED_COLUMNS = 512
_CHEAP = 8  # vector instructions
_MOST_TERMS, _LOOPS_SEARCHED = 48, 6
_TASK = 2**19  # elements times instructions: about twenty microseconds
_LONG_ROW, _LONG_COLUMN = 2**12, 2**8
_WRITTEN_IN = (0, 1, -1, 2, 0.5, -0.5)  # any other constant is read from memory, or each value would need a kernel
_COSTS = {Op.DIV: 6, Op.SQRT: 10, Op.HUBER: 4, Op.LERP: 6, Op.CLAMP: 4, Op.MIN: 2, Op.MAX: 2}

Walk = tuple[tuple[int, int], ...]
"""The fewest (length, stride) that visit a view's elements in the order of its dimensions, innermost first."""


@remembered
def _walk(shape: Sizes, strides: Sizes) -> Walk:
    walk: list[tuple[int, int]] = []
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if walk and stride == walk[-1][0] * walk[-1][1]:
            walk[-1] = walk[-1][0] * length, walk[-1][1]
        elif length > 1:
            walk.append((length, stride))
    return tuple(walk)


@remembered
def _common(walks: tuple[Walk, ...]) -> tuple[Sizes, list[Sizes]] | None:
    """A shape that serves all the walks, which are equally long, and the strides of each."""
    starts = [[1, *itertools.accumulate((length for length, _ in walk), int.__mul__)] for walk in walks]
    cuts = sorted({cut for each in starts for cut in each}, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
        return None

    def stride_at(cut: int, walk: Walk, starts: list[int]) -> int:
        return next(stride * cut // a for (_, stride), a, b in zip(walk, starts, starts[1:], strict=False) if cut < b)

    strides = [tuple(stride_at(cut, *each) for cut in cuts[1:]) for each in zip(walks, starts, strict=True)]
    return tuple(outer // inner for outer, inner in itertools.pairwise(cuts)), strides


class _Elements(NamedTuple):
    """Equal for two views that give the same element at each turn of a loop."""

    buffer: Buffer
    offset: int
    dtype: torch.dtype
    walk: Walk

    @classmethod
    def of(cls, view: View) -> "_Elements":
        return cls(view.buffer, view.offset, view.dtype, _walk(view.shape, view.strides))

    @property
    def is_full(self) -> bool:
        return all(stride for _, stride in self.walk)


@dataclass(eq=False)
class _Term:
    """A function of other terms, or a leaf: what some `elements` have held since the position `written`."""

    op: Op | None
    dtype: torch.dtype
    operands: tuple["_Term", ...] = ()
    elements: Any = None
    written: int = -1

    def __post_init__(self) -> None:
        self.parts: dict[_Term, None] = dict.fromkeys([*(part for x in self.operands for part in x.parts), self])
        """All that it is made of, each after its operands."""
        self.leaves = [part for part in self.parts if part.op is None]
        self.varies = any(leaf.elements.walk[0][1] for leaf in self.leaves)
        """From column to column. Otherwise it costs next to nothing."""


def _cost(terms: Iterable[_Term]) -> int:
    return sum(cost_of(term.op) for term in terms if term.op and term.varies)


def cost_of(op: Op) -> int:
    """Roughly, in vector instructions."""
    return _COSTS.get(op, 1 if op < Op.TANH else 20)


class _Result(NamedTuple):
    elements: _Elements
    term: _Term
    fold: Op | None


@dataclass(eq=False)
class _Group:
    """The steps that share a loop."""

    position: int
    place: str
    results: list[_Result] = field(default_factory=list)

    @property
    def terms(self) -> dict[_Term, None]:
        return {part: None for result in self.results for part in result.term.parts}

    def can_take(self, new: _Result) -> bool:
        mine, results = self.terms, [*self.results, new]
        is_related = any(part in mine and (part.op or part.elements.is_full) for part in new.term.parts)
        folds = {result.elements.walk for result in results if result.fold}
        terms = mine | new.term.parts
        return is_related and len(folds) < 2 and len(terms) <= _MOST_TERMS and _fit_one_loop(results, terms)

    def instruction(self) -> Instruction:
        terms = self.terms
        leaves = [x for x in terms if x.op is None and x.elements.buffer.constant not in _WRITTEN_IN]
        order = {term: i for i, term in enumerate(dict.fromkeys(leaves) | terms)}
        formula = tuple(
            (x.op, x.dtype, tuple(order[y] for y in x.operands) if x.op else str(float(x.elements.buffer.constant)))
            for x in [*order][len(leaves) :]
        )
        everything = [x.elements for x in self.results] + [x.elements for x in leaves]
        shape, strides = _common(tuple(each.walk for each in everything)) or ((), [])
        views = [View(x.buffer, x.dtype, shape, steps, x.offset) for x, steps in zip(everything, strides, strict=True)]
        results = tuple((order[result.term], result.fold) for result in self.results)
        return _instruction(views, formula, results, _cost(terms), self.place)


def _fit_one_loop(results: list[_Result], terms: Iterable[_Term]) -> bool:
    everything = [x.elements for x in results] + [x.elements for x in terms if x.elements]
    return _common(tuple(each.walk for each in everything)) is not None


class _Fuser:
    def __init__(self, steps: list[Instruction], kept: set[Buffer]) -> None:
        self.stages: list[Instruction | _Group] = []
        self._regions = regions_of({view.buffer for step in steps for view in step.views})
        self._stored = kept | {x.buffer for step in steps if not _is_fusable(step) for x in step.inputs}
        self._written, self._read = (defaultdict[Buffer, int](lambda: -1) for _ in range(2))
        self._last_python = self._last_check = -1
        self._known: dict[Any, _Term] = {}
        self._made: dict[_Elements, tuple[_Term, _Group]] = {}
        self._groups: defaultdict[int, list[_Group]] = defaultdict(list)
        for step in steps:
            if _is_fusable(step):
                self._fuse(step)
            else:
                self._append(step)

    def _region(self, x: Any) -> Buffer:
        return self._regions.get(x.buffer, x.buffer)

    def _last_write(self, x: _Elements) -> int:
        is_exposed = x.buffer.storage is not None and x.buffer.constant is None
        return max(self._written[self._region(x)], self._last_python if is_exposed else -1)

    def _note(self, position: int, outputs: Iterable[Any], inputs: Iterable[Any]) -> None:
        for region in map(self._region, inputs):
            self._read[region] = max(self._read[region], position)
        self._written.update(dict.fromkeys(map(self._region, outputs), position))

    def _append(self, step: Instruction) -> None:
        position = len(self.stages)
        self._note(position, step.outputs, step.inputs)
        if not isinstance(step.kernel, Kernel):
            self._last_python = self._last_check = position
        elif step.error:
            self._last_check = position
        self.stages.append(step)

    def _term(self, *fields: Any) -> _Term:
        return self._known.get(fields) or self._known.setdefault(fields, _Term(*fields))

    def _leaf(self, x: _Elements) -> _Term:
        return self._term(None, x.dtype, (), x, self._last_write(x))

    def _operand(self, x: _Elements, within: _Group | None) -> _Term:
        """The formula that made `x`, if the loop has it anyway or can cheaply repeat it. Otherwise `x` itself."""
        term, maker = self._made.get(x, (None, None))
        if not term or not maker or maker.position != self._last_write(x):
            return self._leaf(x)
        if maker is within:
            return term
        is_stored = x.buffer in self._stored or x.buffer.storage is not None
        is_cheap = _cost(term.parts) <= _CHEAP and sum(leaf.elements.is_full for leaf in term.leaves) <= 2
        is_current = all(leaf.written == self._last_write(leaf.elements) for leaf in term.leaves)
        return term if is_cheap and is_current and not is_stored else self._leaf(x)

    def _fuse(self, step: Instruction) -> None:
        out, *inputs = map(_Elements.of, step.views)

        def result_of(operands: Iterable[_Term]) -> _Result:
            if step.kernel == Kernel.MAP:
                return _Result(out, self._term(step.op, out.dtype, tuple(operands)), None)
            (x,) = operands
            if step.op == Op.MUL:
                return _Result(out, self._term(Op.MUL, x.dtype, (x, x)), Op.ADD)
            return _Result(out, x, step.op)

        groups = self._groups[step.inputs[0].size]
        for group in groups[: -_LOOPS_SEARCHED - 1 : -1]:
            result = result_of(self._operand(x, group) for x in inputs)
            if self._can_move(result, group.position) and self._is_safe(result) and group.can_take(result):
                break
        else:
            result = result_of(self._operand(x, None) for x in inputs)
            if not self._is_safe(result) or not _fit_one_loop([result], result.term.parts):
                result = result_of(map(self._leaf, inputs))
            groups.append(group := _Group(len(self.stages), step.place))
            self.stages.append(group)
        group.results.append(result)
        self._note(group.position, [out], (leaf.elements for leaf in result.term.leaves))
        if not result.fold:
            self._made[out] = result.term, group

    def _can_move(self, result: _Result, position: int) -> bool:
        """Whether it could be worked out so early. A check that fails must leave outside tensors as they were."""
        out = result.elements
        touched = self._last_write(out), self._read[self._region(out)], *(x.written for x in result.term.leaves)
        return max(*touched, -1 if out.buffer.storage is None else self._last_check) < position

    def _is_safe(self, result: _Result) -> bool:
        """Whether no turn of the loop reads what an earlier one wrote."""
        out = result.elements
        return all(x.elements == out for x in result.term.leaves if self._region(x.elements) is self._region(out))


def _is_fusable(step: Instruction) -> bool:
    if step.kernel not in (Kernel.MAP, Kernel.REDUCE):
        return False
    return step.inputs[0].shape[-1] >= _FEWEST_COLUMNS and step.inputs[0].size >= _LARGE


def into_loops(steps: list[Instruction], kept: set[Buffer]) -> list[Instruction]:
    """Leaves no `MAP` or `REDUCE`."""
    live, done = set(kept), []
    for stage in reversed(_Fuser(steps, kept).stages):
        if isinstance(stage, _Group):
            stage.results = [
                x for x in stage.results if x.elements.buffer in live or x.elements.buffer.storage is not None
            ]
            if not stage.results:
                continue
            done.append(stage.instruction())
        else:
            done.append(_alone(stage) if stage.kernel in (Kernel.MAP, Kernel.REDUCE) else stage)
        live.update([view.buffer for view in done[-1].views])
    return done[::-1]


def _alone(step: Instruction) -> Instruction:
    dtype, count, op = step.outputs[0].dtype, len(step.inputs), step.op
    assert op
    if step.kernel == Kernel.MAP:
        return _instruction(step.views, ((op, dtype, (*range(count),)),), ((count, None),), cost_of(op), step.place)
    if op == Op.MUL:
        return _instruction(step.views, ((op, dtype, (0, 0)),), ((1, Op.ADD),), 1, step.place)
    return _instruction(step.views, (), ((0, op),), 1, step.place)


def _instruction(views: list[View], terms: Any, results: Any, cost: int, place: str) -> Instruction:
    strides = tuple([view.strides for view in views])
    plan, numbers, tasks = _plan(views[0].shape, strides, terms, results, cost + len(views))
    outputs, inputs = views[: len(results)], views[len(results) :]
    return Instruction(Kernel.LOOP, outputs, inputs, numbers, tasks, place=place, options={"plan": plan})


@remembered
def _plan(shape: Sizes, strides: tuple[Sizes, ...], terms: Any, results: Any, cost: int) -> Any:
    size, last = math.prod(shape), len(shape) - 1
    folded = next((steps for steps, (_, fold) in zip(strides, results, strict=False) if fold), None)
    reduced = tuple(dim for dim, step in enumerate(folded or ()) if not step)
    long = tuple(dim for dim in reduced if shape[dim] > (_LONG_ROW if dim == last else _LONG_COLUMN))
    numbers, tasks = [*shape, *(step for steps in strides for step in steps[:-1] if step)], 1
    shared = next((dim for dim in range(len(shape)) if dim not in reduced), None)
    if shared is not None and size * cost >= 2 * _TASK:
        unit = 64 if shared == last else 1
        numbers.append(unit * math.ceil(shape[shared] * _TASK / (size * cost) / unit))
        tasks = math.ceil(shape[shared] / numbers[-1])
    else:
        shared = None
    is_large = size >= _LARGE and shape[-1] >= _FEWEST_COLUMNS
    is_fixed = shape[-1] == 1 or (is_large and shape[-1] <= _MOST_FIXED_COLUMNS and shared != last)
    vectors = 1 if not is_large else 4 if len(terms) <= 3 and len(results) == 1 else 2
    moves = tuple(sum(bool(step) << dim for dim, step in enumerate(steps)) for steps in strides)
    plan = Loop(terms, results, len(shape), moves, reduced, long, shared, shape[-1] * is_fixed, vectors)
    return plan, numbers, tasks
