"""Element-wise steps and reductions that share a loop: that they do, and that it changes no result."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import engine
from paceline.engine import loops
from tests.engine.support import assert_close, compare, random_tensor, with_gradients
from tests.engine.test_random_graphs import evaluate, graphs, seeds

X = (40, 50)


@contextlib.contextmanager
def fusing_small_steps():
    with mock.patch.multiple(loops, _LARGE=4, _FEWEST_COLUMNS=2):
        yield
    loops._plan.cache_clear()


@settings(max_examples=30)
@given(graphs, st.lists(st.sampled_from([2, 3, 5]), min_size=2, max_size=3), seeds)
def test_random_graphs(graph, shape, seed):
    def function(x, y):
        values = evaluate(graph, [x * y, (x - y).tanh()])
        return values[-1] + sum(value.mean() for value in values[seed % 4 :: 3])

    with fusing_small_steps():
        compare(with_gradients(function), shape, shape, seed=seed, tolerance=1e-3, native=False)


STATEMENTS = [
    lambda x, y: x - y,
    lambda x, y: x * y[0],
    lambda x, y: x * y.sum(1, keepdim=True),
    lambda x, y: x + y.amax(0),
    lambda x, y: (x * y).view(6, 4).sub(y.view(6, 4)[0]).view(4, 6),
    lambda x, y: x.add_(y),
    lambda x, y: x.copy_(y * 0.5),
    lambda x, y: (x[1:].copy_(y[:-1] * 2), y + 1)[1],
    lambda x, y: (x[0].copy_((y - x[0]).sum(0)), x)[1],
    lambda x, y: (engine.uncaptured(torch.Tensor.neg_, x), y * 2)[1],
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(STATEMENTS), seeds, seeds), min_size=3, max_size=8))
def test_writes_between_the_steps_of_a_loop(program):
    def play(wrap):
        state = random_tensor((4, 6), seed=9)

        def function(x):
            values = [state, x * 2, state - x]
            for statement, first, second in program:
                values.append(statement(values[first % len(values)], values[second % len(values)]))
            return values[-1] + values[-2] + values[2]

        step = wrap(function)
        return [step(random_tensor((4, 6), seed=turn)) for turn in range(2)], state

    with fusing_small_steps():
        assert_close(play(engine.capture), play(lambda function: function), 1e-3)


def test_a_write_stays_behind_a_check_that_fails():
    total = torch.zeros(X)

    @engine.capture
    def add(x):
        doubled = x * 2
        engine.check(x[0, 0] > 0, "negative")
        total.copy_(doubled)
        return doubled

    add(torch.ones(X))
    with pytest.raises(ValueError, match="negative"):
        add(-torch.ones(X))
    assert total.unique().tolist() == [2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * y + 1).tanh().relu(),
        lambda x, y: ((x - y[0]).square().sum(1), (x - y[0]).amax(1)),
        lambda x, y: ((z := x.exp()).sum(0), (z * y).sum(0), z),
        lambda x, y: torch.where((x > 0) & (y > 0), x.double(), y).sum(),
    ],
)
@pytest.mark.parametrize("specials", [False, True])
def test_a_chain_and_its_reductions_are_one_call(function, specials):
    assert compare(function, X, X, specials=specials, tolerance=1e-4).tapes[0].kernel_calls == 1


def test_the_pairs_of_a_loss_and_of_its_gradient_are_never_stored():
    def pairwise_loss(x, y):
        x, y = torch.broadcast_tensors(x[:, :, None], y.detach()[:, None])
        return (F.huber_loss(x, y, reduction="none") * torch.where(x < y, 0.25, 0.75)).mean(-1)

    report = compare(with_gradients(pairwise_loss), (35, 100), (35, 83), tolerance=1e-4)
    assert report.tapes[0].arena_bytes < 35 * 100 * 83 * 4 / 10


@pytest.mark.parametrize("shape", [(3, 70_001), (70_001, 17)])
def test_long_loops_fall_into_tasks_and_blocks(shape):
    compare(lambda x: ((x * 3).tanh(), x.exp().sum(0), x.sigmoid().sum(1), x.abs().mean()), shape, tolerance=1e-4)


def test_a_constant_keeps_the_sign_of_zero():
    for zero in (0.0, -0.0):
        compare(lambda x, zero=zero: 1 / (x * zero), X)
