"""The regrouping of long sums: that it happens, and that it changes no result."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.support import compare, with_gradients

STEPS = 6


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("layer", [torch.mm, F.linear])
def test_a_weights_gradient_over_time_is_one_product(rows, layer):
    def recurrence(x, weight):
        h = x[0].detach()
        for step in range(STEPS):
            h = (layer(h, weight) * 0.2 + x[step] + x[step : step + 1].sum(0)).tanh()
        return h

    native = compare(with_gradients(recurrence), (STEPS, rows, 20), (20, 20), tolerance=1e-4).tapes[0].native
    assert native["mm"] == STEPS + (STEPS - 1) + 1  # forward, backward, and the weight's
    assert not native.keys() & {"select_backward", "slice_backward"}


TERMS = [
    lambda a, b, c: a.T @ b,
    lambda a, b, c: (b.T @ a).T,
    lambda a, b, c: (a.T @ b).T,
    lambda a, b, c: a[:1].T @ b[1:],
    lambda a, b, c: (a.T @ b).mul_(0.5),
    lambda a, b, c: (a.T @ b)[0],
    lambda a, b, c: (a.T @ b)[:1].expand(9, 9),
    lambda a, b, c: (y := a.T @ b) + y,
    lambda a, b, c: (a.T @ b, a.neg_())[0],
    lambda a, b, c: (a.T @ b + a.T @ a).T,
    lambda a, b, c: torch.add(a.T @ b, b.T @ b, alpha=2),
    lambda a, b, c: a.T @ b + 1,
    lambda a, b, c: c @ c,
    lambda a, b, c: c,
    lambda a, b, c: c.mul_(0.5),
    lambda a, b, c: torch.ops.aten.select_backward(a[0], [9, 9], -1, -2),
    lambda a, b, c: torch.ops.aten.slice_backward(a, [9, 9], 0, -4, 100, 2),
    lambda a, b, c: torch.ops.aten.slice_backward(b, [9, 9], 0, 0, 2, 1).T,
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(TERMS), st.integers(0, 7)), min_size=3, max_size=10))
def test_any_sum(terms):
    def function(*inputs):
        inputs = [x.clone() for x in inputs]
        sums, seen = [inputs[0].T @ inputs[1], inputs[1].T @ inputs[0]], []
        for make, choice in terms:
            term, side = make(*inputs), choice & 1
            sums[side] = sums[side] + term if choice & 2 else term + sums[side]
            if choice == 7:
                seen += [sums[side]]
        return sums[0] + sums[1], seen

    compare(function, (2, 9), (2, 9), (9, 9), tolerance=1e-4)
