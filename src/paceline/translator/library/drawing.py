"""NumPy: the methods of `Generator` and `RandomState`, which draw just what NumPy's own do."""

import math
import operator
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from paceline.translator.program import implements
from paceline.translator.rules.arrays import as_shape, data_of
from paceline.translator.rules.primitives import (
    address,
    bits_as_float,
    for_each_kind,
    leave_to_python,
    tabulate,
    unsupported,
)
from paceline.translator.runtime.bits import draw


def _sample(one: Any, dtype: Any, size: Any, *parameters: Any) -> Any:
    """One draw for each element of the parameters, broadcast together and to `size`."""
    if size is None and all(tabulate(len(parameters), lambda k: np.isscalar(parameters[k]))):
        return one(*tabulate(len(parameters), lambda k: float(parameters[k])))
    arrays = tabulate(len(parameters), lambda k: np.asarray(parameters[k], float))
    shape = np.shape(sum(arrays)) if size is None else as_shape(size)
    flats, result = (
        tabulate(len(arrays), lambda k: np.broadcast_to(arrays[k], shape).ravel()),
        np.zeros(math.prod(shape), dtype),
    )
    for i in range(len(result)):
        result[i] = one(*tabulate(len(flats), lambda k: float(flats[k][i])))  # noqa: B023
    return result.item() if size is None and len(shape) == 0 else result.reshape(shape)


def _require(holds: Any) -> None:
    if not holds:
        leave_to_python()


def unit(rng: Any) -> float:
    return draw(rng, "standard_uniform", float, 1)


@implements(Generator.random, RandomState.random, RandomState.random_sample)
def random(rng: Any, size: Any = None, dtype: Any = float) -> Any:
    if np.dtype(dtype) == np.float32:
        return _sample(lambda: float(draw(rng, "standard_uniform_f", np.float32, 1)), dtype, size)
    return _sample(lambda: unit(rng), float, size)


@implements(Generator.uniform, RandomState.uniform)
def uniform(rng: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    def one(a: float, b: float) -> float:
        _require(math.isfinite(b - a) and (b >= a or isinstance(rng, RandomState)))
        return a + (b - a) * unit(rng)

    return _sample(one, float, size, low, high)


def _in_c(name: str, result: Any, defaults: dict[str, Any], is_valid: Any, *classes: Any) -> None:
    """Registers a method whose parameters are all floats, with those names and defaults, followed by `size`."""
    names, known = tuple(defaults), tuple(defaults.values())

    def method(rng: Any, *given: Any, **named: Any) -> Any:
        def one(*numbers: float) -> Any:
            _require(is_valid(*numbers))
            return draw(rng, name, result, 1, *numbers)

        _require(all(key == "size" or key in names for key in named))
        parameters = tabulate(len(names), lambda k: given[k] if k < len(given) else named.get(names[k], known[k]))
        return _sample(one, result, given[len(names)] if len(given) > len(names) else named.get("size"), *parameters)

    implements(*(getattr(cls, name) for cls in classes or [Generator]))(method)


for _name in ("standard_normal", "standard_exponential", "standard_cauchy"):
    _in_c(_name, float, {}, lambda: True)
_in_c("normal", float, {"loc": 0.0, "scale": 1.0}, lambda loc, scale: scale >= 0)
for _name in ("laplace", "logistic", "gumbel"):
    _in_c(_name, float, {"loc": 0.0, "scale": 1.0}, lambda loc, scale: scale >= 0, Generator, RandomState)
_in_c("lognormal", float, {"mean": 0.0, "sigma": 1.0}, lambda mean, sigma: sigma >= 0)
_in_c("exponential", float, {"scale": 1.0}, lambda scale: scale >= 0)
_in_c("rayleigh", float, {"scale": 1.0}, lambda scale: scale >= 0)
_in_c("gamma", float, {"shape": None, "scale": 1.0}, lambda shape, scale: shape >= 0 and scale >= 0)
_in_c("beta", float, {"a": None, "b": None}, lambda a, b: a > 0 and b > 0)
for _name, _parameter in {
    "chisquare": "df",
    "standard_t": "df",
    "pareto": "a",
    "weibull": "a",
    "standard_gamma": "shape",
}.items():
    _in_c(_name, float, {_parameter: None}, lambda value: value > 0)
_in_c(
    "triangular",
    float,
    dict.fromkeys(("left", "mode", "right")),
    lambda a, b, c: a <= b <= c and a < c,
    Generator,
    RandomState,
)
_in_c("vonmises", float, {"mu": None, "kappa": None}, lambda mu, kappa: kappa >= 0)
_in_c("poisson", int, {"lam": 1.0}, lambda lam: 0 <= lam < 1e18, Generator, RandomState)
_in_c("geometric", int, {"p": None}, lambda p: 0 < p <= 1)
_in_c("zipf", int, {"a": None}, lambda a: a > 1)
_in_c("negative_binomial", int, {"n": None, "p": None}, lambda n, p: 0 < n < 1e9 and 1e-6 < p <= 1)


def _binomial_state() -> Any:
    return data_of(np.zeros(20, np.int64))


@implements(Generator.binomial, RandomState.binomial)
def binomial(rng: Any, n: Any, p: Any, size: Any = None) -> Any:
    def one(count: float, chance: float) -> int:
        _require(0 <= count < 2**53 and 0 <= chance <= 1)
        if isinstance(rng, RandomState) and (count == 0 or chance == 0):
            unit(rng)  # the old method draws even then
        return draw(rng, "binomial", int, 1, chance, int(count), _binomial_state())

    return _sample(one, int, size, n, p)


@implements(Generator.multinomial, RandomState.multinomial)
def multinomial(rng: Any, n: Any, pvals: Any) -> Any:
    chances = np.array(pvals, float)
    _require(
        chances.ndim == 1 and n >= 0 and ((chances >= 0) & (chances <= 1)).all() and chances[:-1].sum() <= 1 + 1e-12
    )
    counts = np.zeros(len(chances), np.int64)
    draw(
        rng,
        "multinomial",
        None,
        len(chances),
        int(n),
        data_of(counts),
        data_of(chances),
        len(chances),
        _binomial_state(),
    )
    return counts


@implements(Generator.dirichlet, RandomState.dirichlet)
def dirichlet(rng: Any, alpha: Any) -> Any:
    _require(np.min(alpha) > 0 and np.max(alpha) >= 0.1)
    shares = rng.standard_gamma(alpha)
    return shares * (1.0 / np.cumsum(shares)[-1])


def _gauss(rng: Any) -> float:
    """The polar method, which makes two numbers at a time."""
    spare = rng._gauss
    if spare[0] & 0xFFFFFFFF:
        kept = bits_as_float(spare[1])
        spare[:] = 0
        return kept
    while True:
        x, y = 2.0 * unit(rng) - 1.0, 2.0 * unit(rng) - 1.0
        if 0.0 < (square := x * x + y * y) < 1.0:
            factor = math.sqrt(-2.0 * math.log(square) / square)
            spare[0], spare[1] = 1, address(factor * x)
            return factor * y


def _old_exponential(rng: Any) -> float:
    return -math.log(1.0 - unit(rng))


def _old_gamma(rng: Any, shape: float) -> float:
    _require(shape > 0)
    if shape == 1.0:
        return _old_exponential(rng)
    while shape < 1.0:
        u, v = unit(rng), _old_exponential(rng)
        y = 0.0 if u <= 1.0 - shape else -math.log((1 - u) / shape)
        x = (u if u <= 1.0 - shape else 1.0 - shape + shape * y) ** (1.0 / shape)
        if x <= v + y:
            return x
    b = shape - 1.0 / 3.0
    while True:
        x = _gauss(rng)
        if (v := 1.0 + 1.0 / math.sqrt(9 * b) * x) > 0.0:
            v, u = v * v * v, unit(rng)
            if u < 1.0 - 0.0331 * (x * x) * (x * x) or math.log(u) < 0.5 * x * x + b * (1.0 - v + math.log(v)):
                return b * v


def _old_beta(rng: Any, a: float, b: float) -> float:
    if a > 1.0 or b > 1.0:
        x = _old_gamma(rng, a)
        return x / (x + _old_gamma(rng, b))
    _require(a > 0 and b > 0)
    while True:
        x, y = unit(rng) ** (1.0 / a), unit(rng) ** (1.0 / b)
        if x + y <= 1.0:
            return x / (x + y)


def _old_geometric(rng: Any, p: float) -> int:
    _require(0 < p <= 1)
    return draw(rng, "geometric", int, 1, p) if p >= 1 / 3 else math.ceil(math.log1p(-unit(rng)) / math.log(1 - p))


def _scaled(scale: float, number: float) -> float:
    _require(scale >= 0)
    return scale * number


for _method, _function in {
    "rand": lambda rng, *shape: rng.random(shape or None),
    "randn": lambda rng, *shape: rng.standard_normal(shape or None),
    "standard_normal": lambda rng, size=None: _sample(lambda: _gauss(rng), float, size),
    "normal": lambda rng, loc=0.0, scale=1.0, size=None: _sample(
        lambda a, b: a + _scaled(b, _gauss(rng)), float, size, loc, scale
    ),
    "lognormal": lambda rng, mean=0.0, sigma=1.0, size=None: _sample(
        lambda a, b: math.exp(rng.normal(a, b)), float, size, mean, sigma
    ),
    "exponential": lambda rng, scale=1.0, size=None: _sample(
        lambda a: _scaled(a, _old_exponential(rng)), float, size, scale
    ),
    "standard_gamma": lambda rng, shape, size=None: rng.gamma(shape, 1.0, size),
    "gamma": lambda rng, shape, scale=1.0, size=None: _sample(
        lambda a, b: _scaled(b, _old_gamma(rng, a)), float, size, shape, scale
    ),
    "beta": lambda rng, a, b, size=None: _sample(lambda x, y: _old_beta(rng, x, y), float, size, a, b),
    "geometric": lambda rng, p, size=None: _sample(lambda x: _old_geometric(rng, x), int, size, p),
    "randint": lambda rng, low, high=None, size=None, dtype=int: integers(rng, low, high, size, dtype),
}.items():
    implements(getattr(RandomState, _method))(_function)


def _fill(rng: Any, low: int, last: int, out: Any) -> None:
    if low > last:
        raise ValueError
    if out.dtype == bool:
        _require(low >= 0 and last <= 1)
    else:
        _require(low >= np.iinfo(out.dtype).min and (out.itemsize == 8 or last <= np.iinfo(out.dtype).max))
    name = "bounded_bool_fill" if out.dtype == bool else f"bounded_uint{8 * out.itemsize}_fill"
    draw(rng, name, None, out.size, low, last - low, out.size, isinstance(rng, RandomState), data_of(out))


def below(rng: Any, stop: int) -> int:
    out = np.zeros(1, np.int64)
    _fill(rng, 0, stop - 1, out)
    return int(out[0])


@implements(Generator.integers)
def integers(
    rng: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
) -> Any:
    first, end = (0, low) if high is None else (low, high)
    if np.isscalar(first) and np.isscalar(end):
        out = np.zeros(() if size is None else size, dtype)
        if out.size:
            _fill(rng, int(first), int(end) - (not endpoint), out)
        return out if size is not None else int(out) if dtype is int else out[()]
    if np.dtype(dtype).itemsize < 4:
        unsupported("with arrays as bounds, integers of 32 or 64 bits can be drawn")
    shape = np.shape(np.add(first, end)) if size is None else as_shape(size)
    firsts, ends, out = (
        np.broadcast_to(first, shape).ravel(),
        np.broadcast_to(end, shape).ravel(),
        np.zeros(math.prod(shape), dtype),
    )
    for i in range(len(out)):
        _fill(rng, int(firsts[i]), int(ends[i]) - (not endpoint), out[i : i + 1])
    return out.reshape(shape)


@implements(Generator.shuffle, RandomState.shuffle)
def shuffle(rng: Any, x: Any) -> None:
    for i in range(len(x) - 1, 0, -1):
        j = draw(rng, "interval", int, 1, i)
        x[i], x[j] = x[j], x[i].copy() if isinstance(x, np.ndarray) and x.ndim > 1 else x[i]


@implements(Generator.permutation, RandomState.permutation)
def permutation(rng: Any, x: Any) -> Any:
    result = np.arange(x) if isinstance(x, int | np.integer) else np.array(x)
    shuffle(rng, result)
    return result


def _cumulative(chances: Any) -> Any:
    sums = chances.cumsum()
    return sums / sums[-1]


def _distinct_by_chance(rng: Any, chances: Any, count: int) -> Any:
    _require(np.count_nonzero(chances) >= count)
    found: list[int] = []
    while len(found) < count:
        for index in _cumulative(chances).searchsorted(rng.random(count - len(found)), "right"):
            if index not in found:
                found.append(int(index))
                chances[index] = 0.0
    return np.array(found, np.int64)


def _distinct(rng: Any, population: int, count: int, shuffles: bool) -> Any:
    if isinstance(rng, RandomState):
        return permutation(rng, population)[:count]
    if population > 10000 and count > population // (50 if shuffles else 20):
        found, first = np.arange(population), max(population - count, 1)
    else:  # Floyd's algorithm
        found, first = np.zeros(count, np.int64), 1 if shuffles else count
        for i in range(count):
            index = below(rng, population - count + i + 1)
            found[i] = population - count + i if index in found[:i] else index
    for i in range(len(found) - 1, first - 1, -1):
        j = below(rng, i + 1)
        found[i], found[j] = found[j], found[i]
    return found[len(found) - count :]


def _indices(rng: Any, population: int, size: Any, replace: bool, p: Any, shuffles: bool) -> Any:
    shape = () if size is None else as_shape(size)
    _require(population > 0 and (replace or math.prod(shape) <= population))
    if p is None:
        if replace:
            return below(rng, population) if size is None else integers(rng, 0, population, shape)
        found = _distinct(rng, population, math.prod(shape), shuffles)
    else:
        chances = np.array(p, float)
        tolerance = 3e-4 if isinstance(p, np.ndarray) and p.dtype == np.float32 else 1.4e-8
        _require(chances.shape == (population,) and chances.min() >= 0 and abs(chances.sum() - 1) < tolerance)
        if replace:
            found = _cumulative(chances).searchsorted(rng.random(math.prod(shape)), "right")
        else:
            found = _distinct_by_chance(rng, chances, math.prod(shape))
    return int(found[0]) if size is None else found.reshape(shape)


@implements(Generator.choice, RandomState.choice)
def choice(rng: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None, *, shuffle: bool = True) -> Any:
    if isinstance(a, int | np.integer):
        return _indices(rng, operator.index(a), size, replace, p, shuffle)
    if isinstance(a, list | tuple) and size is None and for_each_kind(_stays_as_it_is, a[0] if a else ""):
        if not all(for_each_kind(_stays_as_it_is, item) for item in a):
            leave_to_python()
        return a[_indices(rng, len(a), size, replace, p, shuffle)]
    pool = np.asarray(a)
    _require(pool.ndim == 1 or isinstance(rng, Generator))
    return pool[_indices(rng, len(pool), size, replace, p, shuffle)].copy()


def _stays_as_it_is(item: Any) -> bool:
    """Whether an array would give it back unchanged."""
    return not (isinstance(item, int | float | np.generic | list | tuple | np.ndarray))


implements(np.random.seed)(lambda seed=None: np.random.random.__self__.seed(seed))
