"""The small language of the kernels. Running a kernel's Python function doesn't compute: it writes LLVM's IR.

Python's own `if` and `for` decide what gets written, and `when` and `span` write branches and loops. A `Value` is
a number or a vector that is known only at run time. LLVM maps a vector of any length to the processor's registers.
Nothing uses fast-math, so NaN and infinity behave as IEEE 754 says.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from paceline.engine.kernels.processor import HAS_AVX512, LANES

Number = Any  # a Value, or a Python number that is written into the code

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_UNSIGNED = (torch.bool, torch.uint8)
_builder: Any = None


def _element(dtype: torch.dtype) -> ir.Type:
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)


def _operator(on_floats: str, on_integers: str = "", is_reflected: bool = False, **options: Any) -> Any:
    def method(self: "Value", other: Number) -> "Value":
        x, y = _alike(other, self) if is_reflected else _alike(self, other)
        if self.dtype.is_floating_point:
            return Value(getattr(_builder, on_floats)(x, y, **options), self.dtype)
        return Value(getattr(_builder, on_integers)(x, y), self.dtype)

    return method


def _comparison(symbol: str) -> Any:
    def method(self: "Value", other: Number) -> "Value":
        if self.dtype.is_floating_point:
            compare = _builder.fcmp_unordered if symbol == "!=" else _builder.fcmp_ordered
        else:
            compare = _builder.icmp_unsigned if self.dtype in _UNSIGNED else _builder.icmp_signed
        return Value(compare(symbol, *_alike(self, other)), torch.bool)

    return method


class Value:
    """Operands have one dtype. A number beside a vector fills every lane. A comparison gives a condition."""

    def __init__(self, llvm: Any, dtype: torch.dtype) -> None:
        self.llvm, self.dtype = llvm, dtype
        self.lanes: int = getattr(llvm.type, "count", 0)

    __add__ = __radd__ = _operator("fadd", "add")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", is_reflected=True)
    __mul__ = __rmul__ = _operator("fmul", "mul", flags=["contract"])
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", is_reflected=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ["==", "!=", "<", "<=", ">", ">="])
    accumulate = _operator("fadd", "add", flags=["contract"])
    """Adds. Unlike `+`, it may take a product without rounding it first."""

    def __neg__(self) -> "Value":
        return Value(_builder.fneg(self.llvm), self.dtype) if self.dtype.is_floating_point else 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is unknown while it is written: use `when` or `where`")

    def _type(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def to(self, dtype: torch.dtype) -> "Value":
        """Converts as PyTorch does."""
        source, kind = self.dtype, self._type(_element(dtype))
        if dtype == source:
            return self
        if dtype == torch.bool:
            return Value(_builder.zext((self != 0).llvm, kind), dtype)
        if source.is_floating_point and not dtype.is_floating_point:
            name = "fptosi"
        elif source.is_floating_point:
            name = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
        elif dtype.is_floating_point:
            name = "uitofp" if source in _UNSIGNED else "sitofp"
        else:
            name = "trunc" if dtype.itemsize <= source.itemsize else "zext" if source in _UNSIGNED else "sext"
        return Value(getattr(_builder, name)(self.llvm, kind), dtype)

    def view(self, dtype: torch.dtype) -> "Value":
        """The same bits."""
        return Value(_builder.bitcast(self.llvm, self._type(_element(dtype))), dtype)

    def shuffle(self, picks: Sequence[int], other: "Value | None" = None) -> "Value":
        """Lanes of this vector and then of `other`, by number."""
        numbers = ir.Constant(ir.VectorType(_INT32, len(picks)), list(picks))
        return Value(_builder.shuffle_vector(self.llvm, (self if other is None else other).llvm, numbers), self.dtype)

    def halves(self) -> tuple["Value", "Value"]:
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def __getitem__(self, lane: int) -> "Value":
        return Value(_builder.extract_element(self.llvm, _INT32(lane)), self.dtype)


def full(x: Number, lanes: int = 0, dtype: torch.dtype = torch.float32) -> Value:
    """`x` in every lane, or without `lanes` as a number. `dtype` is for a Python number."""
    if not isinstance(x, Value):
        x = Value(ir.Constant(_element(dtype), float(x) if dtype.is_floating_point else int(x)), dtype)
    if x.lanes or not lanes:
        return x
    first = _builder.insert_element(ir.Constant(ir.VectorType(x.llvm.type, lanes), None), x.llvm, _INT32(0))
    return Value(first, x.dtype).shuffle([0] * lanes)


def lane_numbers(lanes: int, dtype: torch.dtype) -> Value:
    return Value(ir.Constant(ir.VectorType(_element(dtype), lanes), [*range(lanes)]), dtype)


def _alike(*operands: Number, lanes: int = 0, dtype: torch.dtype = torch.float32) -> list[Any]:
    values = [x for x in operands if isinstance(x, Value)]
    lanes, dtype = max([lanes, *(x.lanes for x in values)]), values[0].dtype if values else dtype
    return [full(x, lanes, dtype).llvm for x in operands]


def where(condition: Value, x: Number, y: Number, dtype: torch.dtype = torch.float32) -> Value:
    dtype = next((each.dtype for each in (x, y) if isinstance(each, Value)), dtype)
    return Value(_builder.select(condition.llvm, *_alike(x, y, lanes=condition.lanes, dtype=dtype)), dtype)


def lesser(x: Number, y: Number) -> Number:
    """For sizes and positions."""
    return where(x < y, x, y) if isinstance(x, Value) or isinstance(y, Value) else min(x, y)


def _call(name: str, result: ir.Type, *args: Any) -> Any:
    function = _builder.module.globals.get(name)
    return _builder.call(
        function or ir.Function(_builder.module, ir.FunctionType(result, [x.type for x in args]), name), args
    )


def _suffix(kind: ir.Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def _intrinsic(name: str) -> Callable[..., Value]:
    def function(*operands: Number) -> Value:
        x, *rest = _alike(*operands)
        dtype = next(each.dtype for each in operands if isinstance(each, Value))
        return Value(_call(f"llvm.{name}.{_suffix(x.type)}", x.type, x, *rest), dtype)

    return function


mul_add, copysign, power, absolute = map(_intrinsic, ["fmuladd", "copysign", "pow", "fabs"])
sqrt, floor, sin, cos = map(_intrinsic, ["sqrt", "floor", "sin", "cos"])


class Strip(NamedTuple):
    """A vector's worth of a row. If it is the last, only `filled` lanes may lie within the row."""

    start: Number
    lanes: int
    filled: Number = None

    def mask(self) -> Value:
        count = self.filled.to(torch.int32) if isinstance(self.filled, Value) else self.filled
        return lane_numbers(self.lanes, torch.int32) < count


class Pointer:
    """Offsets count elements. Index it with a number for one element, or with a `Strip` for a vector."""

    def __init__(self, llvm: Any, dtype: torch.dtype) -> None:
        self.llvm, self.dtype = llvm, dtype

    def __add__(self, offset: Number) -> "Pointer":
        return Pointer(_builder.gep(self.llvm, [full(offset, 0, torch.int64).llvm]), self.dtype)

    def _vectors(self, start: Number, lanes: int) -> Any:
        return _builder.bitcast((self + start).llvm, ir.VectorType(_element(self.dtype), lanes).as_pointer())

    def __getitem__(self, at: Number) -> Value:
        """Lanes that a strip doesn't fill hold 0."""
        size = self.dtype.itemsize
        if not isinstance(at, Strip):
            return Value(_builder.load((self + at).llvm, align=size), self.dtype)
        source = self._vectors(at.start, at.lanes)
        if at.filled is None:
            return Value(_builder.load(source, align=size), self.dtype)
        zeros = full(0, at.lanes, self.dtype).llvm
        name = f"llvm.masked.load.{_suffix(zeros.type)}.p0"
        return Value(_call(name, zeros.type, source, _INT32(size), at.mask().llvm, zeros), self.dtype)

    def __setitem__(self, at: Number, value: Number) -> None:
        size = self.dtype.itemsize
        if not isinstance(at, Strip):
            _builder.store(full(value, 0, self.dtype).llvm, (self + at).llvm, align=size)
            return
        vector, target = full(value, at.lanes, self.dtype), self._vectors(at.start, at.lanes)
        if at.filled is None:
            _builder.store(vector.llvm, target, align=size)
        elif HAS_AVX512:
            name = f"llvm.masked.store.{_suffix(vector.llvm.type)}.p0"
            _call(name, ir.VoidType(), vector.llvm, target, _INT32(size), at.mask().llvm)
        else:
            self._store_in_pieces(at.start, full(at.filled, 0, torch.int64), vector)

    def prefetch(self, cache_level: int = 1) -> None:
        """Starts loading this cache line, without waiting for it. Any address will do."""
        address = _builder.bitcast(self.llvm, ir.IntType(8).as_pointer())
        _call("llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(4 - cache_level), _INT32(1))

    def _store_in_pieces(self, start: Number, count: Value, vector: Value) -> None:
        """A half, a quarter and so on, by the bits of `count`. Before AVX-512, a masked store is slow or missing."""
        while vector.lanes > 1:
            low, high = vector.halves()
            piece = count & low.lanes
            with when(is_stored := piece != 0):
                self[Strip(start, low.lanes)] = low
            vector, start = where(is_stored, high, low), start + piece


def scratch(count: int, dtype: torch.dtype = torch.float32) -> Pointer:
    """Memory on the stack."""
    with _builder.goto_entry_block():
        block = _builder.alloca(_element(dtype), count)
    block.align = 64
    return Pointer(block, dtype)


class Variable:
    """Carries a value through loops and branches."""

    def __init__(self, first: Value) -> None:
        with _builder.goto_entry_block():
            self._cell = _builder.alloca(first.llvm.type)
        self._dtype, self._lanes = first.dtype, first.lanes
        self.value = first

    @property
    def value(self) -> Value:
        return Value(_builder.load(self._cell), self._dtype)

    @value.setter
    def value(self, value: Value) -> None:
        _builder.store(full(value, self._lanes).llvm, self._cell)


def when(condition: Value) -> contextlib.AbstractContextManager[Any]:
    return _builder.if_then(condition.llvm)


def span(start: Number, stop: Number, step: Number = 1) -> Iterator[Number]:
    """As `range`, with a step above 0. The body of a `for` over it is written once."""
    if all(isinstance(x, int) for x in (start, stop, step)) and stop - start <= step:
        yield from range(start, stop, step)
        return
    index = Variable(full(start, 0, torch.int64))
    body, after = _builder.append_basic_block(), _builder.append_basic_block()
    _builder.cbranch((index.value < stop).llvm, body, after)
    _builder.position_at_end(body)
    yield index.value
    index.value += step
    _builder.cbranch((index.value < stop).llvm, body, after)
    _builder.position_at_end(after)


def strips(length: Number, widest: int = LANES) -> Iterator[Strip]:
    """Covers a row with vectors of the `widest` kind, then with single registers, and then with part of one."""
    done = 0
    for lanes in dict.fromkeys([widest, LANES]):
        end = length - length % lanes
        yield from (Strip(start, lanes) for start in span(done, end, lanes))
        done = end
    if isinstance(length, Value):
        with when(done < length):
            yield Strip(done, LANES, length - done)
    elif done < length:
        yield Strip(done, LANES, length - done)


def fail_if(condition: Value) -> None:
    with when(condition):
        _finish(failed=True)


def task() -> Value:
    """Which of the call's tasks this is."""
    return Value(_builder.function.args[3], torch.int64)


def _finish(failed: bool) -> None:
    _builder.store(_INT64(int(failed)), _builder.function.args[0])
    _builder.ret(_INT32(0))


def write(name: str, kernel: Callable[..., None], dtypes: Sequence[torch.dtype], numbers: int) -> str:
    """The IR of `kernel(*pointers, *numbers)`, for `memory.call(address, arguments, task)`. One thread at a time."""
    global _builder
    kind = ir.FunctionType(_INT32, [_INT64.as_pointer(), _INT64.as_pointer(), _INT64, _INT64])
    function = ir.Function(ir.Module(), kind, name)
    function.attributes.add("nounwind")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)
    _builder = ir.IRBuilder(start)
    cells = Pointer(_builder.inttoptr(function.args[2], _INT64.as_pointer()), torch.int64)
    pointers = [Pointer(_builder.inttoptr(cells[i].llvm, _element(x).as_pointer()), x) for i, x in enumerate(dtypes)]
    kernel(*pointers, *(cells[len(dtypes) + i] for i in range(numbers)))
    _finish(failed=False)
    return str(function.module)
