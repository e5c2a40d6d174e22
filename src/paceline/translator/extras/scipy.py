"""Drawing from the commonest distributions of `scipy.stats`, frozen or not."""

import operator
from typing import Any

import numpy as np
from scipy import stats

from paceline.translator.program import implements
from paceline.translator.rules.primitives import leave_to_python, unsupported
from paceline.translator.survey import FIELDS


def _poisson(rng: Any, size: Any, mu: Any, loc: int = 0) -> Any:
    return rng.poisson(mu, size) + loc


def _binom(rng: Any, size: Any, n: Any, p: Any, loc: int = 0) -> Any:
    return rng.binomial(n, p, size) + loc


def _scaled(draw: Any) -> Any:
    def scaled(rng: Any, size: Any, loc: Any = 0, scale: Any = 1) -> Any:
        if not np.all(scale > 0):
            leave_to_python()
        return np.float64(draw(rng, size)) * scale + loc

    return scaled


def _norm(rng: Any, size: Any) -> Any:
    return rng.standard_normal(size)


def _uniform(rng: Any, size: Any) -> Any:
    return rng.uniform(0.0, 1.0, size)


def _expon(rng: Any, size: Any) -> Any:
    return rng.exponential(1.0, size)


_DRAWS = {"poisson": _poisson, "binom": _binom, "norm": _scaled(_norm), "uniform": _scaled(_uniform)}
_DRAWS |= {"expon": _scaled(_expon)}
for _name, _draw in _DRAWS.items():
    _state = operator.attrgetter("random_state")
    FIELDS[type(getattr(stats, _name))] = {"_draw": lambda _, draw=_draw: draw, "_generator": _state}
for _frozen in (stats.norm(), stats.poisson(1)):
    FIELDS[type(_frozen)] = {name: operator.attrgetter(name) for name in ("dist", "args", "kwds")}


@implements(type(stats.norm).rvs, type(stats.poisson).rvs)
def rvs(distribution: Any, *arguments: Any, size: Any = None, random_state: Any = None, **named: Any) -> Any:
    rng = distribution._generator if random_state is None else random_state
    if not isinstance(rng, np.random.Generator | np.random.RandomState):
        unsupported("random_state must be a generator, such as self.np_random")
    if size is None and not all([np.isscalar(each) for each in (*arguments, *named.values())]):  # noqa: C419
        unsupported("with arrays as parameters, give the size too")
    return distribution._draw(rng, size, *arguments, **named)


@implements(type(stats.norm()).rvs)
def frozen_rvs(frozen: Any, size: Any = None, random_state: Any = None) -> Any:
    return rvs(frozen.dist, *frozen.args, size=size, random_state=random_state, **frozen.kwds)
