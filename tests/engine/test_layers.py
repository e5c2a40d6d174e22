"""Layers that run natively, against eager PyTorch: results, gradients and running statistics."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils import _pytree as pytree

from paceline import engine
from tests.engine.support import assert_close, compare, random_tensor, with_gradients
from tests.engine.test_random_graphs import DTYPES, seeds

flags, few = st.booleans(), st.sampled_from([1, 2, 3, 5])


def check_module(module, shape, training, call=None, tolerance=3e-4):
    """Two calls of a tape give what two eager calls give, with the same random numbers."""
    for seed, weights in enumerate(module.parameters()):
        weights.data = random_tensor(weights.shape, seed=seed) * 0.3

    def play(eager):
        twin = copy.deepcopy(module).train(training)

        def step(x):
            x = x.detach().requires_grad_()
            results = pytree.tree_leaves((call or nn.Module.__call__)(twin, x))
            loss = sum((each * each.detach().add(1).sin()).sum() for each in results if each is not None)
            return results, torch.autograd.grad(loss, [x, *twin.parameters()])

        function = engine.capture(step, generator=engine.Generator(0), eager=eager)
        return function, ([function(random_tensor(shape, seed=seed)) for seed in range(2)], [*twin.buffers()])

    (captured, results), (_, expected) = play(False), play(True)
    assert_close(results, expected, tolerance)
    assert (captured.explain().eager_calls, captured.explain().fallbacks) == (0, [])


LAYOUTS = [
    lambda x: x,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
]
NORMS = [
    lambda shape, affine, flag: getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")(shape[1], 1e-2, 0.3, affine, flag),
    lambda shape, affine, flag: nn.GroupNorm(math.gcd(shape[1], 2 if flag else 3), shape[1], 1e-2, affine),
    lambda shape, affine, flag: nn.LayerNorm(shape[1:] if flag else shape[-1], 1e-2, affine, flag),
    lambda shape, affine, flag: nn.RMSNorm(shape[1:] if flag else shape[-1], 1e-2, affine),
]


@settings(max_examples=15)
@pytest.mark.parametrize("norm", NORMS, ids=["batch", "group", "layer", "rms"])
@given(
    st.sampled_from([2, 5, 40]),
    st.sampled_from([1, 6, 34]),
    st.lists(few, max_size=2),
    st.sampled_from(LAYOUTS),
    flags,
    flags,
    flags,
)
def test_normalization(norm, batch, channels, sides, layout, affine, flag, training):
    shape = [batch, channels, *sides]
    check_module(norm(shape, affine, flag), shape, training, lambda layer, x: layer(layout(x)), tolerance=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_instance_norm(training):
    check_module(nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (4, 3, 20), training)


def test_batch_norm_survives_a_large_mean():
    compare(lambda x: F.batch_norm(x + 1000, None, None, training=True), (64, 20), tolerance=2e-3)


@settings(max_examples=12)
@given(st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]), few, few, st.sampled_from([1, 2]), flags, flags, flags, flags)
def test_recurrent_layers(kind, first, second, layers, bias, batch_first, both_ways, training):
    layer = kind(7, 9, layers, bias=bias, batch_first=batch_first, bidirectional=both_ways)
    check_module(layer, (first, second, 7), training)


def test_a_long_lstm_stays_one_call_to_pytorch():
    layer = nn.LSTM(2, 2)
    report = compare(torch.no_grad()(lambda x: layer(x)), (600, 1, 2), native=False)
    assert report.tapes[0].kernel_calls < 10
    assert torch.backends.mkldnn.enabled


MASKS = [
    lambda noise: {},
    lambda noise: {"is_causal": True},
    lambda noise: {"attn_mask": noise[0, 0], "scale": 0.7},
    lambda noise: {"attn_mask": noise[:, :1] > 0.3},  # which hides every key from some queries
]


@settings(max_examples=25)
@given(few, few, *[st.sampled_from([1, 5, 18])] * 3, st.sampled_from(MASKS), flags, seeds)
def test_attention(batch, heads, queries, keys, features, mask, is_interleaved, seed):
    options = mask(random_tensor((batch, heads, queries, keys), seed=seed))

    def attend(*tensors):
        tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) if is_interleaved else x for x in tensors]
        return F.scaled_dot_product_attention(*tensors, **options)

    shapes = [(batch, heads, length, features) for length in (queries, keys, keys)]
    compare(with_gradients(attend), *shapes, seed=seed, tolerance=2e-4)


def test_attention_with_shared_heads_is_right():
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=True)

    compare(with_gradients(attend), (2, 4, 3, 8), (2, 2, 3, 8), native=False)


@pytest.mark.parametrize("mask", MASKS)
def test_a_generator_drops_attention_weights_at_the_rate_asked_for(mask):
    query, options = random_tensor((8, 4, 20, 20)), mask(random_tensor((8, 4, 20, 20), seed=1))
    identity = torch.eye(20).expand_as(query)
    weights = F.scaled_dot_product_attention(query, query, identity, **options)
    with engine.Generator(0).active():
        dropped = F.scaled_dot_product_attention(query, query, identity, dropout_p=0.25, **options)
    assert_close(dropped, weights * (dropped != 0) / 0.75)
    assert (dropped != 0).sum() / (weights != 0).sum() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multi_head_attention_with_masks_and_dropout(need_weights):
    later, padding = torch.ones(4, 4, dtype=torch.bool).triu(1), torch.arange(4) > torch.tensor([[3], [1], [2]])
    layer = nn.MultiheadAttention(8, 2, dropout=0.2)
    check_module(layer, (4, 3, 8), True, lambda layer, x: layer(x, x, x, padding, need_weights, later))


@pytest.mark.parametrize(("training", "dropout"), [(False, 0.1), (True, 0.0), (True, 0.1)])
def test_a_transformer_encoder(training, dropout):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, "gelu", batch_first=True)
    check_module(nn.TransformerEncoder(layer, 2), (10, 7, 16), training, tolerance=1e-3)


@settings(max_examples=25)
@given(st.sampled_from([1, 3, 40, 700]), *[st.sampled_from([1, 2, 7, 20])] * 3, flags, flags)
def test_batches_of_products(count, rows, depth, columns, is_flipped, is_shared):
    def product(a, b):
        return torch.bmm(a.mT if is_flipped else a, b[:1].expand_as(b) if is_shared else b).relu()

    a = (count, depth, rows) if is_flipped else (count, rows, depth)
    compare(with_gradients(product), a, (count, depth, columns), tolerance=2e-4)


MOVES = [
    lambda x, dim: x.cumsum(dim),
    lambda x, dim: x.cumsum(dim, dtype=torch.float64),
    lambda x, dim: x.flip(dim, 0) if dim % x.ndim else x.flip(0),
    lambda x, dim: x.repeat(2, *range(1, x.ndim + 1)),
    lambda x, dim: x.index_add(dim, torch.arange(x.shape[dim]).clamp(max=1), x, alpha=2),
    lambda x, dim: x.unsqueeze(0).tril(dim),
]


@settings(max_examples=60)
@given(
    st.sampled_from(MOVES),
    st.lists(st.sampled_from([1, 3, 17]), min_size=1, max_size=3),
    st.integers(-3, 2),
    st.sampled_from(DTYPES),
    flags,
)
def test_running_sums_and_movement(move, shape, dim, dtype, is_flipped):
    assume(-len(shape) <= dim < len(shape))

    def function(x):
        return move(x.transpose(0, -1) if is_flipped else x, dim)

    is_float = dtype.is_floating_point
    compare(with_gradients(function) if is_float else function, shape, dtypes=[dtype], native=is_float)


@pytest.mark.parametrize("length", [1, 8, 16, 17, 50, 512])
def test_a_sort_is_stable_and_puts_nan_last(length):
    compare(lambda x: (x * 3).floor().sort(stable=True), (3, length), specials=True)
