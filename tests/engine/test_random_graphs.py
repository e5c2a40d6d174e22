"""Tapes against eager PyTorch on random graphs, shapes, strides and dtypes."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.engine.support import compare, random_tensor, with_gradients

EDGES = [1, 2, 3, 5, 6, 7, 15, 16, 17, 63, 64, 65, 255, 256, 257]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float32, torch.float64]
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 16, 17, 65, 0]), max_size=4).filter(lambda s: math.prod(s) < 6000)
seeds = st.integers(0, 10_000)


def axis(x, k):
    return k % max(x.ndim, 1)


def partner(x, y):
    """`y` if it can be combined with `x`, or else something made from it that can."""
    fits = all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
    return y if fits and x.numel() * y.numel() < 10**6 else y.flatten()[:1].sum()


VIEWS = [
    lambda x, k: x,
    lambda x, k: x.transpose(axis(x, k), -1),
    lambda x, k: x[..., k % 2 :: 2] if x.ndim else x,
    lambda x, k: x[1:] if x.ndim and len(x) > 1 else x,
    lambda x, k: x.select(axis(x, k), -1) if x.ndim and x.numel() else x,
    lambda x, k: x.unsqueeze(k % (x.ndim + 1)),
    lambda x, k: x.flatten(),
    lambda x, k: x.diagonal() if x.ndim > 1 else x,
    lambda x, k: x.expand(2, *x.shape),
    lambda x, k: x.unfold(0, 2, 1) if x.ndim and len(x) > 1 else x,
]
STEPS = [
    *(lambda x, y, k, view=view: view(x, k) for view in VIEWS),
    lambda x, y, k: x + partner(x, y),
    lambda x, y, k: x - partner(x, y) * 0.5,
    lambda x, y, k: x * partner(x, y),
    lambda x, y, k: torch.maximum(x, partner(x, y) + 0.1),
    lambda x, y, k: torch.where(x > 0.1, x, partner(x, y)),
    lambda x, y, k: x.tanh(),
    lambda x, y, k: (x + 0.1).relu(),
    lambda x, y, k: x.sigmoid(),
    lambda x, y, k: x.clamp(-0.9, 0.9).exp(),
    lambda x, y, k: x.sum(axis(x, k), keepdim=k % 2 == 0) * 0.1,
    lambda x, y, k: x.mean((0, -1)) if x.ndim > 1 else x.mean(),
    lambda x, y, k: x.softmax(axis(x, k)),
    lambda x, y, k: x.log_softmax(axis(x, k)),
    lambda x, y, k: torch.cat([x, x * 2], axis(x, k)) if x.ndim else x,
    lambda x, y, k: torch.stack([x, -x], k % (x.ndim + 1)),
    lambda x, y, k: x.cumsum(axis(x, k)) * 0.1,
    lambda x, y, k: x.flip(axis(x, k)),
    lambda x, y, k: (x @ x.mT).relu() * 0.1 if x.ndim > 1 and x.shape[-2] < 70 else x,
    lambda x, y, k: x.clone().mul_(2).add_(x),
]
turns = st.integers(0, 11)
graphs = st.lists(st.tuples(st.integers(0, len(STEPS) - 1), turns, turns, turns), min_size=1, max_size=8)
view_chains = st.lists(st.tuples(st.integers(0, len(VIEWS) - 1), turns), max_size=3)


def evaluate(graph, values):
    for step, first, second, k in graph:
        values.append(STEPS[step](values[-1 - first % 2], values[second % len(values)], k))
    return values


def viewed(x, chain):
    for view, k in chain:
        x = VIEWS[view](x, k)
    return x


def eager_accepts(function, shapes, dtypes):
    try:
        function(*map(random_tensor, shapes, dtypes))
    except (RuntimeError, IndexError, TypeError, AttributeError):
        return False
    return True


@settings(max_examples=200)
@given(graphs, shapes, shapes, seeds, st.booleans())
def test_forward(graph, first, second, seed, specials):
    def function(x, y):
        return evaluate(graph, [x, y])[-2:]

    compare(function, first, second, seed=seed, specials=specials, tolerance=2e-4, native=False)


@settings(max_examples=150)
@given(graphs, shapes, shapes, seeds)
def test_backward(graph, first, second, seed):
    function = with_gradients(lambda x, y: evaluate(graph, [x, y])[-1])
    compare(function, first, second, seed=seed, tolerance=1e-3, native=False)


BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.lt, torch.eq, torch.ge, torch.logical_or, torch.clamp_min]
BINARY += [torch.maximum, lambda x, y: torch.where(x > 0, x, y), lambda x, y: torch.add(x, y, alpha=2)]
BINARY += [lambda x, y: x.clone().add_(y), lambda x, y: x.clone().mul_(y), lambda x, y: x.clone().copy_(y)]
BINARY += [lambda x, y: torch.cat([x.flatten(), y.flatten()]), lambda x, y: x.masked_fill(x > 0, y), torch.pow]


@settings(max_examples=300)
@given(
    st.sampled_from(BINARY),
    st.tuples(*[st.sampled_from(DTYPES)] * 2),
    st.tuples(*[st.sampled_from([(), (1,), (18,)])] * 2),
    st.sampled_from([None, None, None, True, 2, -1, 300, 0.5, 2.0]),
)
def test_type_promotion(operation, dtypes, sizes, number):
    def function(x, y):
        return operation(x, y.abs() if operation is torch.pow else y) if number is None else operation(x, number)

    assume(eager_accepts(function, sizes, dtypes))
    compare(function, *sizes, dtypes=dtypes, native=False)


@pytest.mark.parametrize("source", [*DTYPES, torch.int16])
def test_conversions(source):
    compare(lambda x: [(x * x).to(dtype) for dtype in DTYPES], (19,), dtypes=[source], native=False)


def test_an_operand_too_wide_for_a_narrow_integer_wraps_as_in_pytorch():
    compare(lambda x: (x < -1, x == 258, x > torch.tensor(257)), (19,), dtypes=[torch.uint8], native=False)


def test_a_backward_pass_without_operations():
    compare(with_gradients(torch.add), (), ())


def test_a_tiny_double_is_true():
    compare(lambda x: ((x * 1e-100).bool(), x > 0), (19,), dtypes=[torch.float64])


@pytest.mark.parametrize("dtype", DTYPES)
def test_unary_operations_on_each_dtype(dtype):
    names = ["abs", "neg", "sign", "floor", "square", "sqrt", "exp", "reciprocal", "relu", "isnan", "isinf", "sum"]
    names += ["max", "min", "any", "all", "argmax", "logical_not", "sigmoid", "rsqrt"]
    valid = [getattr(torch, name) for name in names if eager_accepts(getattr(torch, name), [(3,)], [dtype])]
    compare(lambda x: [function(x) for function in valid], (4, 9), dtypes=[dtype], specials=True, native=False)


REDUCTIONS = [torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp, torch.linalg.vector_norm]


@settings(max_examples=120)
@given(st.sampled_from(REDUCTIONS), shapes, view_chains, st.sets(st.integers(0, 3), min_size=1), st.booleans())
def test_reductions_of_views(reduction, shape, chain, dims, specials):
    def function(x):
        x = viewed(x, chain)
        return reduction(x, dim=sorted({axis(x, dim) for dim in dims}))

    assume(eager_accepts(function, [shape], [torch.float32]))
    compare(function, shape, specials=specials, tolerance=2e-4, native=False)


@pytest.mark.parametrize("length", [*EDGES, 1023, 1024, 1025, 2049])
def test_lengths_around_vector_and_block_edges(length):
    def function(x):
        return x.sum(0), x.T.sum(0), x.T.contiguous().amin(0), x.amax(0), x.T.contiguous().sum(1), x[:, 0].exp()

    compare(function, (length, 17), tolerance=2e-4)


@settings(max_examples=120)
@given(*[st.sampled_from(EDGES)] * 3, st.booleans(), st.booleans(), st.booleans())
def test_matrix_products(rows, depth, columns, flip_x, flip_w, biased):
    def layer(x, w, b):
        return F.linear(x.T if flip_x else x[:, 1:], w.T if flip_w else w, b if biased else None)

    x, w = (depth, rows) if flip_x else (rows, depth + 1), (depth, columns) if flip_w else (columns, depth)
    compare(with_gradients(layer), x, w, (columns,), tolerance=2e-4)


IN_PLACE = [torch.Tensor.add_, torch.Tensor.mul_, torch.Tensor.copy_, lambda x, y: x.lerp_(y, 0.25)]
IN_PLACE += [lambda x, y: x.tanh_(), lambda x, y: x.zero_(), lambda x, y: x.addcmul_(y, y), lambda x, y: x.mul_(x)]


@settings(max_examples=150)
@given(shapes, st.lists(st.tuples(st.sampled_from(IN_PLACE), view_chains), min_size=1, max_size=3), seeds)
def test_writes_through_views(shape, writes, seed):
    def function(x, y):
        x = x * 1.0
        for write, chain in writes:
            chain = [(view, k) for view, k in chain if view < len(VIEWS) - 2]  # the last two repeat elements
            write(viewed(x, chain), viewed(y, chain))
        return x

    compare(function, shape, shape, seed=seed, native=False)


@pytest.mark.parametrize("size", [3, 17, 66])
@pytest.mark.parametrize("write", IN_PLACE[:4])
def test_in_place_operands_that_share_memory(size, write):
    def function(x):
        x = x.clone()
        write(x[::2][: size // 2], x[1::2])
        write(x[:, 0], x[:, -1])
        write(x[1:], x[0])
        write(x, x)
        x.copy_(x.T * 1.0)
        x[1:] = x[:-1].clone()
        return x.addmm_(x.tanh(), x.tanh())

    compare(function, (size, size), tolerance=2e-4)
