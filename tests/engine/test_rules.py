"""Each lowering rule against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

from paceline import engine
from paceline.engine.lowering.rules import RULES
from tests.engine.support import assert_close, compare, random_tensor, with_gradients

SHAPE = (5, 19)
INDEX = torch.tensor([3, 0, 0, 4])
PICKS = torch.randint(19, (5, 3), generator=torch.Generator().manual_seed(0))
DISTINCT = torch.tensor([[0, 7, 18]] * 5)
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"

DIFFERENTIABLE = {
    "add": lambda x, y: torch.add(x, y, alpha=0.5) + x + 2,
    "sub": lambda x, y: torch.sub(x, y, alpha=3) - y,
    "rsub": lambda x, y: 1 - x,
    "mul": lambda x, y: x * y * 3,
    "div": lambda x, y: x / y / 3,
    "neg": lambda x, y: -x,
    "reciprocal": lambda x, y: x.reciprocal(),
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "clamp": lambda x, y: x.clamp(-0.5, 0.7) + x.clamp(max=y) + x.clamp(y, y + 1),
    "clamp_min": lambda x, y: x.clamp_min(0.1),
    "clamp_max": lambda x, y: x.clamp_max(0.1),
    "where.self": lambda x, y: torch.where(x > y, x, 2 * y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, -1e8),
    "lerp": lambda x, y: x.lerp(y, 0.3) + x.lerp(y, 0.9),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=0.5),
    "pow": lambda x, y: torch.stack([x**2, x**3, x**-1, x**-2, x**0.5, x**-0.5, x**2.5, 2**x, x**y]),
    "abs sgn": lambda x, y: x.abs(),
    **{name: lambda x, y, name=name: getattr(x, name)() for name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p")},
    **{name: lambda x, y, name=name: getattr(x, name)() for name in ("erf", "erfinv", "sin", "cos")},
    "tanh tanh_backward": lambda x, y: x.tanh(),
    "sigmoid sigmoid_backward": lambda x, y: x.sigmoid(),
    "relu threshold_backward": lambda x, y: x.relu(),
    "leaky_relu leaky_relu_backward": lambda x, y: F.leaky_relu(x, 0.2) + F.leaky_relu(y * 1, inplace=True),
    "hardtanh hardtanh_backward": lambda x, y: F.hardtanh(x) + F.relu6(y * 5),
    "softplus softplus_backward": lambda x, y: F.softplus(x * 15) + F.softplus(y, 2, 1),
    "silu silu_backward": lambda x, y: F.silu(x),
    "mish mish_backward": lambda x, y: F.mish(x),
    "elu elu_backward": lambda x, y: F.elu(x, 0.7) + F.selu(y) + F.elu(y * 1, inplace=True),
    "gelu gelu_backward": lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh"),
    "sum": lambda x, y: x.sum() + x.sum(0) + y.sum(-1, keepdim=True),
    "mean": lambda x, y: x.mean() + x.mean(0) + y.mean((0, 1), keepdim=True),
    "amax": lambda x, y: x.amax(0),
    "amin": lambda x, y: x.amin(1),
    "max.default": lambda x, y: x.max(),
    "min.default": lambda x, y: x.min(),
    "max.dim": lambda x, y: x.max(1).values,
    "min.dim": lambda x, y: x.min(0, keepdim=True).values,
    "sort": lambda x, y: x.sort().values,
    "var.correction": lambda x, y: x.var(0) + y.var(correction=0),
    "std.correction": lambda x, y: x.std(1),
    "linalg_vector_norm": lambda x, y: x.norm(dim=1) + y.norm(1) + y.norm(math.inf),
    "logsumexp": lambda x, y: x.logsumexp(1),
    "_softmax _softmax_backward_data": lambda x, y: x.softmax(0) + y.softmax(-1),
    "_log_softmax _log_softmax_backward_data": lambda x, y: x.log_softmax(0) + y.log_softmax(-1),
    "native_layer_norm native_layer_norm_backward": lambda x, y: (
        F.layer_norm(x, [19], y[0], y[1]) + F.layer_norm(x, SHAPE) + F.layer_norm(y[2], [19], x[0], x[1])
    ),
    "native_group_norm native_group_norm_backward": lambda x, y: F.group_norm(x.T[None, :18], 3, y[0, 1:], y[1, 1:]),
    "native_batch_norm native_batch_norm_backward": lambda x, y: F.batch_norm(x, None, None, y[0], y[1], True),
    f"{ATTENTION} {ATTENTION}_backward": lambda x, y: F.scaled_dot_product_attention(
        *torch.stack([y, -y, x])[:, None, None]
    ),
    "_safe_softmax": lambda x, y: torch._safe_softmax(x.masked_fill(y > -1.5, -math.inf), 1),
    "cumsum flip": lambda x, y: x.cumsum(0) + y.cumsum(-1),
    "tril triu": lambda x, y: x.tril() + y.triu(2) + y.tril(-1),
    "repeat": lambda x, y: x.T.repeat(2, 1, 3),
    "baddbmm": lambda x, y: torch.baddbmm(y[:, :5], x.expand(2, *SHAPE), y.T.expand(2, 19, 5), beta=2, alpha=0.5),
    "mse_loss mse_loss_backward": lambda x, y: F.mse_loss(x, y) + F.mse_loss(x, y, reduction="none"),
    "huber_loss huber_loss_backward": lambda x, y: F.huber_loss(x, y, delta=0.5) + F.huber_loss(x, y, "sum"),
    "smooth_l1_loss smooth_l1_loss_backward": lambda x, y: F.smooth_l1_loss(x, y, reduction="none", beta=0.5),
    "mm": lambda x, y: x @ y.T,
    "addmm": lambda x, y: F.linear(x, y, y[:, 0]) + torch.addmm(x[:, :5], x, y.T, beta=0.5, alpha=2),
    "mv": lambda x, y: x @ y[0],
    "dot": lambda x, y: x[0] @ y[1],
    "bmm": lambda x, y: x[:, :18].reshape(5, 3, 6) @ y[:, :18].reshape(5, 6, 3) + x[:, None] @ y[..., None],
    "convolution convolution_backward": lambda x, y: F.conv1d(x[None], y[None, :, :3], y[0, :1], padding=1),
    "max_pool2d_with_indices max_pool2d_with_indices_backward": lambda x, y: F.max_pool2d(x[None, None], 3, 2, 1),
    "cat": lambda x, y: torch.cat([x, y[:, :3]], -1),
    "stack": lambda x, y: torch.stack([x, y], 1),
    "slice_backward": lambda x, y: x[1:, -7::2] * 2,
    "select_backward": lambda x, y: x[:, -2] * 2,
    "gather scatter_add": lambda x, y: x.gather(1, PICKS),
    "scatter.src": lambda x, y: x.scatter(1, DISTINCT, y[:, :3]),
    "scatter.value": lambda x, y: x.scatter(1, PICKS, 2.0),
    "index_select index_add": lambda x, y: x.index_select(0, INDEX).index_select(1, INDEX),
    "embedding embedding_dense_backward": lambda x, y: (
        F.embedding(INDEX.view(2, 2), x)[..., :16] + F.embedding(INDEX.view(2, 2), y[:, :16], padding_idx=0)
    ),
    "clone": lambda x, y: x.T.contiguous(),
    "_to_copy": lambda x, y: x.double(),
}

FORWARD_ONLY = {
    "eq ne lt le gt ge": lambda x, y: (x == y, x != y, x < y, x <= 0, x > 1, x >= y),
    "isnan isinf": lambda x, y: (x.isnan(), x.isinf(), x.isfinite()),
    "floor round.default sign": lambda x, y: (x.floor(), x.round(), (x.floor() + 0.5).round(), x.sign()),
    "remainder.Scalar": lambda x, y: x % 1,
    "logical_and logical_or": lambda x, y: (x.logical_and(y), x.logical_or(y)),
    "logical_xor logical_not": lambda x, y: (x.logical_xor(y), x.logical_not()),
    "bitwise_and bitwise_or": lambda x, y: ((x > 0) & (y > 0), (x > 0) | (y > 0)),
    "bitwise_xor bitwise_not": lambda x, y: ((x > 0) ^ (y > 0), ~(x > 0)),
    "any.default any.dim": lambda x, y: ((x > 2).any(), (x > 1).any(0)),
    "all.default all.dim _is_all_true": lambda x, y: ((x < 2).all(), (x < 1).all(0), (x < 2)._is_all_true()),
    "argmax argmin": lambda x, y: (x.argmax(), x.argmax(1), y.argmin(0, keepdim=True)),
    "index.Tensor": lambda x, y: (x[INDEX - 2], y[:, PICKS]),
    "zeros zeros_like new_zeros": lambda x, y: (torch.zeros(3), torch.zeros_like(x), x.new_zeros(2)),
    "ones ones_like new_ones": lambda x, y: (torch.ones(3, dtype=torch.bool), torch.ones_like(x), x.new_ones(2)),
    "full full_like new_full": lambda x, y: (torch.full([3], 2), torch.full_like(x, 0.5), x.new_full([2], -1)),
    "arange": lambda x, y: (torch.arange(3), torch.arange(0.5, 2, 0.25) * x[0, 0], torch.arange(4).add_(1)),
    "scalar_tensor": lambda x, y: torch.scalar_tensor(3.0),
    "empty zero": lambda x, y: torch.empty(3).zero_(),
    "empty_like copy": lambda x, y: torch.empty_like(x).copy_(y[0]),
    "new_empty fill": lambda x, y: x.new_empty(4).fill_(y[0, 0]),
    "empty_strided": lambda x, y: torch.empty_strided(SHAPE, (1, 7)).copy_(x),
    "new_empty_strided": lambda x, y: x.new_empty_strided(SHAPE, (40, 2)).copy_(x),
    "_foreach_norm": lambda x, y: torch._foreach_norm([x, y[0]]),
    "_foreach_add _foreach_mul": lambda x, y: torch._foreach_mul(torch._foreach_add([x, y], [y, y]), [2.0, 3.0]),
}
PRIMITIVES = {"paceline.adam", "paceline.rmsprop", "paceline.uniform", "paceline.require"}


def assert_ran_natively(names, report):
    ran = {name.removesuffix("_") for name in report.tapes[0].native}
    assert {name.partition(".")[0] for name in names.split()} <= ran


def test_every_rule_has_a_case():
    covered = {name for names in (*DIFFERENTIABLE, *FORWARD_ONLY) for name in names.split()}
    assert RULES.keys() - covered == PRIMITIVES  # those are tested with the optimisers and the generator


@pytest.mark.parametrize("names", DIFFERENTIABLE)
def test_values_and_gradients(names):
    assert_ran_natively(names, compare(with_gradients(DIFFERENTIABLE[names]), SHAPE, SHAPE, tolerance=1e-4))


@pytest.mark.parametrize("names", FORWARD_ONLY)
def test_values(names):
    assert_ran_natively(names, compare(FORWARD_ONLY[names], SHAPE, SHAPE))


# PyTorch's own answer for an infinite input depends on the processor in these.
UNSETTLED_AT_INFINITY = ("gelu", "var", "std", "native_", "_scaled_dot")


@pytest.mark.parametrize("names", [n for n in DIFFERENTIABLE | FORWARD_ONLY if not n.startswith(UNSETTLED_AT_INFINITY)])
def test_nan_and_infinity(names):
    compare((DIFFERENTIABLE | FORWARD_ONLY)[names], SHAPE, SHAPE, specials=True, tolerance=1e-4)


@pytest.mark.parametrize("names", [n for n in DIFFERENTIABLE if n.startswith(UNSETTLED_AT_INFINITY)])
def test_nan_spreads(names):
    x, y = random_tensor(SHAPE), random_tensor(SHAPE, seed=1)
    captured = engine.capture(DIFFERENTIABLE[names])
    captured(x, y)
    x[2, 3] = math.nan
    assert_close(captured(x, y), DIFFERENTIABLE[names](x, y), 1e-4)


@pytest.mark.parametrize("names", DIFFERENTIABLE)
def test_float64_keeps_its_precision(names):
    function = with_gradients(DIFFERENTIABLE[names])
    compare(function, SHAPE, SHAPE, dtypes=[torch.float64] * 2, tolerance=1e-11, native=False)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.cumprod(0), "no kernel"),
        (lambda x: x.half() + 1, "float16"),
        (lambda x: x[:0] + 1, "empty"),
        (lambda x: x.sort(descending=True), "descending"),
        (lambda x: x.norm(3), "3-norm"),
        (lambda x: x.div(0.3, rounding_mode="floor"), "rounded"),
        (lambda x: x.gather(1, PICKS[:2]), "another shape"),
        (lambda x: x[INDEX, INDEX], "several"),
        (lambda x: x.long() & 3, "bitwise"),
        (lambda x: torch.add(x, x, out=torch.empty_like(x)), "no kernel"),
    ],
)
def test_what_has_no_kernel_goes_through_pytorch(function, reason):
    assert any(reason in fallback.reason for fallback in compare(function, SHAPE, native=False).fallbacks)


@pytest.mark.parametrize("bad", [-1, 19, 2**40])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.gather(1, i),
        lambda x, i: x.scatter(1, i, 1.0),
        lambda x, i: x.scatter_add(1, i, x[:, :3]),
        lambda x, i: x.index_select(1, i[0]),
        lambda x, i: x[:, i - 19],
        lambda x, i: F.embedding(i, x.T),
        lambda x, i: F.one_hot(i, 19),
    ],
)
def test_a_bad_index_raises_and_leaves_the_tape_usable(function, bad):
    captured, x, wrong = engine.capture(function), random_tensor(SHAPE), PICKS.clone()
    wrong[0, 1] = 38 if bad == 19 else bad
    captured(x, PICKS), captured(x, PICKS)
    with pytest.raises(IndexError, match=r"test_rules.py:\d+"):
        captured(x, wrong)
    assert_close(captured(x, DISTINCT), function(x, DISTINCT))


def test_ties_go_to_the_first():
    compare(lambda x: (x.floor().argmax(1), x.floor().min(0), x.floor().sort(stable=True)), SHAPE)
