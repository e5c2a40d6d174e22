"""Fusion, dead code and buffer reuse: that they happen, and that they change no result."""

import pytest
import torch
import torch.nn.functional as F

from paceline import engine
from tests.engine.support import compare, with_gradients

X, W, B = (13, 70), (70, 70), (70,)


def kernel_calls(function, *shapes):
    return compare(function, *shapes, tolerance=1e-3).tapes[0].kernel_calls


@pytest.mark.parametrize("depth", [70, 256, 257, 600])
def test_bias_and_relu_join_the_product(depth):
    assert kernel_calls(lambda x, w, b: torch.addmm(b, x, w).relu(), (13, depth), (depth, 70), B) == 1


@pytest.mark.parametrize("depth", [70, 300])
@pytest.mark.parametrize(("name", "more"), [("threshold_backward", [0]), ("tanh_backward", [])])
def test_the_gradient_of_an_activation_joins_the_product(depth, name, more):
    def backward(grad, w, hidden):
        hidden = hidden.tanh()
        return getattr(torch.ops.aten, name)(grad @ w, hidden, *more)

    assert kernel_calls(backward, (13, depth), (depth, 70), X) == 2


def test_a_fused_relu_keeps_nan():
    compare(lambda x, w: (x @ w).relu(), (13, 2), (2, 70), specials=True)


def gate_made_later(x, w):
    product = x @ w
    return torch.ops.aten.threshold_backward(product, x.tanh(), 0)


def gate_changed_in_between(x, w):
    gate = x.tanh()
    product = x @ w
    return torch.ops.aten.threshold_backward(product, gate.neg_(), 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (y := x @ w, y.relu()),
        lambda x, w: (y := x @ w).relu() + y,
        lambda x, w: (x @ w)[1:].relu(),
        lambda x, w: (x @ w).T.relu(),
        lambda x, w: (x @ w).relu_(),
        lambda x, w: (x @ w).clamp_min(0.5),
        lambda x, w: (x @ w).relu().relu(),
        lambda x, w: torch.maximum(x @ w, x),
        lambda x, w: (x @ w).expand(2, *X).relu(),
        gate_made_later,
        gate_changed_in_between,
    ],
)
def test_near_misses_of_fusion(function):
    compare(function, X, W, tolerance=1e-4)


def test_a_deep_relu_network():
    def network(x, w, b):
        for _ in range(3):
            x = F.linear(x, w * 0.1, b).relu()
        return x

    compare(with_gradients(network), X, W, B, tolerance=1e-4)


def test_a_weight_is_transposed_once_for_all_steps():
    def recurrence(x, w):
        for _ in range(5):
            x = F.linear(x, w) * 0.1
        return x

    assert kernel_calls(recurrence, X, W) == 1 + 5 * 2


def test_a_comparison_reaches_where_without_becoming_bool():
    assert kernel_calls(lambda x, y: torch.where(x < y, x, 2 * y), X, X) == 3


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_copy_is_made_again_after_its_source_changes(is_outside):
    memory = torch.zeros(71, 70).numpy()
    one_name, another_name = torch.from_numpy(memory[:-1]), torch.from_numpy(memory[1:])

    def function(w):
        written, read = (one_name.copy_(w), another_name) if is_outside else (w.clone(),) * 2
        before, flags = read.T.contiguous(), read > 0
        as_numbers = flags.float()
        written.neg_(), flags.logical_not_()
        return before + 2 * read.T.contiguous() + as_numbers * 3 + flags.float()

    compare(function, W)


def test_only_zeros_and_ones_skip_the_way_through_bool():
    compare(lambda x: (x * 2).bool().float() + x, X)


def test_dead_code_is_dropped():
    def function(x):
        x.exp().sum().log()
        return x + 1

    assert kernel_calls(function, X) == 1


def test_writes_to_outside_tensors_are_not_dead():
    total = torch.zeros(3)

    @engine.capture
    def add(x):
        total.add_(x * 2)

    for _ in range(4):
        add(torch.ones(3))
    assert total.tolist() == [8] * 3


def test_an_unused_draw_still_advances_the_generator():
    def function():
        torch.rand(5), torch.randperm(5)
        return torch.rand(3), torch.randperm(9)

    captured, eager = (engine.capture(function, generator=engine.Generator(0), eager=e) for e in (False, True))
    for _ in range(3):
        assert all(map(torch.equal, captured(), eager()))


def test_dead_buffers_are_used_again():
    def chain(x):
        for _ in range(50):
            x = x.tanh() * 1.5
        return x

    assert compare(chain, (256,)).tapes[0].arena_bytes <= 3 * 256 * 4


def test_a_buffer_lives_as_long_as_any_view_of_it():
    def function(x):
        early = (x * 2)[3:5].T
        for _ in range(5):
            x = x.sin() + 1
        return x.sum() + early

    compare(function, X, tolerance=1e-4)
