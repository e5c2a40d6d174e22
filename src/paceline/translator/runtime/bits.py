"""Random bits. NumPy's come from its own C functions, which work on the generator's own memory."""

import ctypes
import functools
import random
import struct
from typing import Any

import numpy as np

from paceline.translator.calls import rule
from paceline.translator.code import Code
from paceline.translator.exporting import ForeignMemory
from paceline.translator.program import SYMBOLS, implements, link_c
from paceline.translator.rules.arrays import data_of
from paceline.translator.rules.objects import make
from paceline.translator.rules.primitives import (
    address_of_c,
    call_c,
    chore,
    high_product,
    peek,
    poke,
    remember,
    scratch,
    shift_right,
    tabulate,
    unsupported,
)
from paceline.translator.survey import ADMITS, BUILDERS, FIELDS, MEMORY

_WORDS = 624
"""A Mersenne Twister's state has this many, and its position among them."""
_MULTIPLIER = 0x2360ED051FC65DA4, 0x4385DF649FCCF645
C_FUNCTIONS = """standard_uniform standard_uniform_f standard_normal standard_exponential standard_gamma standard_t
standard_cauchy normal exponential gamma beta chisquare laplace logistic lognormal gumbel pareto weibull rayleigh
triangular vonmises poisson binomial geometric negative_binomial zipf interval multinomial bounded_uint64_fill
bounded_uint32_fill bounded_uint16_fill bounded_uint8_fill bounded_bool_fill""".split()  # noqa: SIM905


def _memory(owner: Any, address: int, dtype: str, count: int) -> np.ndarray:
    return np.asarray(ForeignMemory(owner, address, dtype, [count]))


def _bit_generator(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def _state_address(bits: Any) -> int:
    """It is the first field of the `bitgen_t`, which lies in the capsule."""
    return ctypes.c_void_p.from_address(_capsule_pointer(bits.capsule, b"BitGenerator")).value or 0


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _state(generator: Any) -> np.ndarray:
    """A PCG64's number and increment, or a twister's words."""
    bits = _bit_generator(generator)
    if isinstance(bits, np.random.MT19937):
        return _memory(bits, _state_address(bits), "u4", _WORDS + 1)
    return _memory(bits, ctypes.c_void_p.from_address(_state_address(bits)).value or 0, "i8", 4)


def _spare(generator: Any) -> np.ndarray:
    """The half of a PCG64's last output that is yet to be used."""
    bits = _bit_generator(generator)
    return (
        _memory(bits, _state_address(bits) + 8, "i8", 1) if isinstance(bits, np.random.PCG64) else np.zeros(1, np.int64)
    )


@functools.cache
def _gauss_offset() -> int:
    """Where a RandomState keeps a flag and then its spare normal number."""
    probe, number = np.random.RandomState(0), 0.123456789
    probe.set_state((*probe.get_state()[:3], 1, number))  # type: ignore[index]
    return ctypes.string_at(id(probe), type(probe).__basicsize__).index(struct.pack("d", number)) - 8


def _rebuilt(cls: Any, fields: dict[str, Any]) -> Any:
    is_twister = fields["_state"].dtype == np.uint32
    generator = cls(0 if cls is random.Random else np.random.MT19937(0) if is_twister else np.random.PCG64(0))
    for name, value in fields.items():
        if name in FIELDS[cls]:
            FIELDS[cls][name](generator)[:] = value
        else:
            setattr(generator, name, value)
    return generator


FIELDS[np.random.Generator] = {"_state": _state, "_spare": _spare}
FIELDS[np.random.RandomState] = FIELDS[np.random.Generator] | {
    "_gauss": lambda g: _memory(g, id(g) + _gauss_offset(), "i8", 2)
}
FIELDS[random.Random] = {"_state": lambda g: _memory(g, id(g) + object.__basicsize__, "u4", _WORDS + 1)}
for _cls in (np.random.Generator, np.random.RandomState, random.Random):
    MEMORY[_cls] = tuple(FIELDS[_cls])
    BUILDERS[_cls] = functools.partial(_rebuilt, _cls)
for _cls in (np.random.Generator, np.random.RandomState):
    ADMITS[_cls] = lambda generator: type(_bit_generator(generator)) in (np.random.PCG64, np.random.MT19937)

_library = ctypes.CDLL(np.random._generator.__file__)
link_c(_library, "", *(f"random_{name}" for name in C_FUNCTIONS))
for _bits in (np.random.PCG64(0), np.random.MT19937(0)):
    _fields = (ctypes.c_void_p * 5).from_address(_capsule_pointer(_bits.capsule, b"BitGenerator"))
    SYMBOLS.update({f"{type(_bits).__name__}.{i}": _fields[i] for i in (1, 2, 3, 4)})


@rule()
def _moves_legacy_generator(code: Code) -> None:
    code.program.moves_legacy_generators = True


def _call(kind: str, state: int, name: str, result: Any, arguments: Any) -> Any:
    functions = tabulate(4, lambda k: address_of_c(kind + "." + "1234"[k]))
    return call_c("random_" + name, result, scratch(state, *functions), *arguments)  # that is a `bitgen_t`


def draw(generator: Any, name: str, result: Any, count: int, *arguments: Any) -> Any:
    """Calls one of NumPy's C functions, which makes `count` numbers."""
    if not isinstance(generator, np.random.Generator):
        _moves_legacy_generator()
    state = data_of(generator._state)
    if generator._state.dtype.kind == "u":
        may_twist = peek(state + 4 * _WORDS, 4) + 4 * count + 100 > _WORDS  # 100 is for draws that are rejected
        remember(state + (0 if may_twist else 4 * _WORDS), 4 * _WORDS + 4 if may_twist else 4)
        return _call("MT19937", state, name, result, arguments)
    spare = data_of(generator._spare)
    remember(state, 16)
    remember(spare, 8)
    aligned = scratch(peek(state), peek(state + 8), peek(state + 16), peek(state + 24))
    whole = scratch(aligned, peek(spare))
    drawn = _call("PCG64", whole, name, result, arguments)
    poke(state, peek(aligned))
    poke(state + 8, peek(aligned + 8))
    poke(spare, peek(whole + 8))
    return drawn


def copy_generator(generator: Any) -> Any:
    state = generator._state.copy()
    if isinstance(generator, random.Random):
        return make(random.Random, _state=state, gauss_next=generator.gauss_next)
    if isinstance(generator, np.random.Generator):
        return make(np.random.Generator, _state=state, _spare=generator._spare.copy())
    return make(np.random.RandomState, _state=state, _spare=generator._spare.copy(), _gauss=generator._gauss.copy())


def _mixed(value: int, constant: int, multiplier: int) -> tuple[int, int]:
    later = constant * multiplier & 0xFFFFFFFF
    value = (value ^ constant) * later & 0xFFFFFFFF
    return value ^ value >> 16, later


def _seed_words(seed: int) -> Any:
    """`SeedSequence(seed).generate_state(4, np.uint64)`."""
    pool, words, constant = np.zeros(4, np.int64), np.zeros(4, np.int64), 0x43B0D7E5
    for i in range(4):
        pool[i], constant = _mixed(seed >> 32 * i & 0xFFFFFFFF if i < 2 else 0, constant, 0x931E8875)
    for source in range(4):
        for target in range(4):
            if source != target:
                value, constant = _mixed(int(pool[source]), constant, 0x931E8875)
                value = (0xCA01F9DD * int(pool[target]) - 0x4973F715 * value) & 0xFFFFFFFF
                pool[target] = value ^ value >> 16
    constant = 0x8B51F9DD
    for i in range(8):
        value, constant = _mixed(int(pool[i % 4]), constant, 0x58F38DED)
        words[i // 2] |= value << 32 * (i % 2)
    return words


def _add(a: Any, b: Any) -> tuple[int, int]:
    """Of two numbers of 128 bits, each an upper and a lower word."""
    low = a[1] + b[1]
    return a[0] + b[0] + (low + -(2**63) < a[1] + -(2**63)), low


def _whole_seed(seed: Any, bits: int) -> int:
    if seed is None:
        chore("it seeds a generator from the operating system")
    if not isinstance(seed, int | np.integer):
        unsupported("only an integer can be a seed in compiled code")
    if seed < 0 or int(seed) >> bits:
        raise ValueError
    return int(seed)


@implements(np.random.default_rng)
def default_rng(seed: Any = None) -> Any:
    if isinstance(seed, np.random.Generator):
        return seed
    words = _seed_words(_whole_seed(seed, 63))
    high, low = int(words[2]), int(words[3])
    increment = high << 1 | shift_right(low, 63), low << 1 | 1
    high, low = _add(increment, (int(words[0]), int(words[1])))
    product = high_product(low, _MULTIPLIER[1]) + high * _MULTIPLIER[1] + low * _MULTIPLIER[0], low * _MULTIPLIER[1]
    state = _add(product, increment)
    words = np.array((state + increment) if _HIGH_FIRST else (state[1], state[0], increment[1], increment[0]))
    return make(np.random.Generator, _state=words, _spare=np.zeros(1, np.int64))


_HIGH_FIRST = int(_state(np.random.default_rng(0))[0]) % 2**64 == np.random.PCG64(0).state["state"]["state"] >> 64


@implements(np.random.RandomState.seed)
def seed_legacy(generator: Any, seed: Any = None) -> None:
    _moves_legacy_generator()
    word, state = _whole_seed(seed, 32), generator._state
    if state.dtype.kind != "u":
        raise TypeError
    for i in range(_WORDS):
        state[i] = word
        word = (1812433253 * (word ^ word >> 30) + i + 1) & 0xFFFFFFFF
    state[_WORDS] = _WORDS
    generator._gauss[:] = 0


@implements(np.random.RandomState)
def new_legacy(seed: Any = None) -> Any:
    state, spare = np.zeros(_WORDS + 1, np.uint32), np.zeros(1, np.int64)
    generator = make(np.random.RandomState, _state=state, _spare=spare, _gauss=np.zeros(2, np.int64))
    seed_legacy(generator, seed)
    return generator


def _next_word(generator: Any) -> int:
    """Of Python's own twister, which keeps its position first."""
    _moves_legacy_generator()
    at = data_of(generator._state)
    position, words = peek(at, 4), at + 4
    remember(at, 4 if position < _WORDS else 4 * _WORDS + 4)
    if position >= _WORDS:
        position = 0
        for i in range(_WORDS):
            joined = peek(words + 4 * i, 4) & 0x80000000 | peek(words + 4 * ((i + 1) % _WORDS), 4) & 0x7FFFFFFF
            poke(words + 4 * i, peek(words + 4 * ((i + 397) % _WORDS), 4) ^ joined >> 1 ^ -(joined & 1) & 0x9908B0DF, 4)
    poke(at, position + 1, 4)
    word = peek(words + 4 * position, 4)
    word ^= word >> 11
    word ^= word << 7 & 0x9D2C5680
    word ^= word << 15 & 0xEFC60000
    return word ^ word >> 18


@implements(random.Random.random)
def random_float(generator: Any) -> float:
    return ((_next_word(generator) >> 5) * 2**26 + (_next_word(generator) >> 6)) * 2.0**-53


@implements(random.Random.getrandbits)
def random_bits(generator: Any, count: int) -> int:
    if not 0 <= count < 64:
        unsupported("an integer outgrows 64 bits")
    if count <= 32:
        return _next_word(generator) >> 32 - count if count else 0
    return _next_word(generator) | _next_word(generator) >> 64 - count << 32


@implements(random.Random.seed)
def seed_python(generator: Any, a: Any = None) -> None:
    chore("it seeds Python's generator")
