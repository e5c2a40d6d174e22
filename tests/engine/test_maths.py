"""The elementary functions against float64, and the floating-point mode."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import Categorical

from paceline import engine
from tests.engine.support import assert_close, compare, random_tensor

SMALL = torch.logspace(-30, 0, 3000)
TINIEST_NORMAL = torch.finfo(torch.float32).tiny


def around_zero(limit):
    return torch.cat([torch.linspace(-limit, limit, 20_001), SMALL * 0.99, -SMALL * 0.99])


@pytest.mark.parametrize(
    ("name", "x", "units"),
    [
        ("exp", torch.linspace(-87, 88.7, 50_000), 2),
        ("expm1", around_zero(80), 3),
        ("log", torch.cat([torch.logspace(-37, 38, 20_000), torch.linspace(0.5, 2, 20_000)]), 3),
        ("log1p", torch.cat([around_zero(0.9999), torch.logspace(0, 37, 1000)]), 4),
        ("tanh", around_zero(20), 4),
        ("sigmoid", around_zero(80), 4),
        ("erf", around_zero(6), 8),
        ("erfinv", around_zero(1 - 2**-23), 6),
        ("sin", around_zero(100), 2),
        ("cos", around_zero(100), 2),
        ("sqrt", torch.logspace(-37, 38, 1000), 1),
    ],
)
def test_accuracy_in_units_of_the_last_place(name, x, units):
    captured = engine.capture(getattr(torch, name))
    captured(torch.zeros_like(x))
    truth = getattr(torch, name)(x.double())
    assert ((captured(x) - truth).abs() <= units * 2**-23 * truth.abs()).all()
    assert not captured.explain().fallbacks


def test_exp_underflows_to_a_true_zero_and_overflows_to_infinity():
    x = torch.tensor([-104.0, -1e4, -1e8, -3e38, -math.inf, 88.8, 1e8, math.inf])
    assert engine.capture(torch.exp)(x).tolist() == [0] * 5 + [math.inf] * 3


@pytest.mark.parametrize("fill", [-1e8, torch.finfo(torch.float32).min, -math.inf])
def test_masked_logits_add_nothing_to_the_entropy(fill):
    entropy = engine.capture(lambda logits, mask: Categorical(logits=logits.masked_fill(mask, fill)).entropy())
    entropy(random_tensor((4, 20)), torch.zeros(20, dtype=torch.bool))
    assert_close(entropy(torch.zeros(4, 20), torch.arange(20) >= 3), torch.full([4], math.log(3)))


def test_long_sums_stay_accurate():
    x = torch.full((200_000, 2), 0.1)
    by_columns, whole = engine.capture(lambda x: (x.sum(0), x.sum()))(x)
    assert_close([by_columns.double(), whole.double()], [x.double().sum(0), x.double().sum()], 5e-5)


def test_variance_survives_a_large_mean():
    compare(lambda x: (x + 1000).var(), (500,), tolerance=1e-4)


def test_large_integers_stay_exact():
    compare(lambda x: ((x + 2**60) * 3 - 2**60, (x + 2**55).sum(), x + 2**55 > 2**55), (9,), dtypes=[torch.int64])


def denormals_work():
    return np.float32(TINIEST_NORMAL) / np.float32(4) > 0


def test_the_denormal_flag_is_put_back():
    checked = engine.capture(lambda x: engine.check(x * 2 > 0, "not positive"))
    checked(torch.ones(3)), checked(torch.ones(3))
    assert denormals_work()
    with pytest.raises(ValueError, match="not positive"):
        checked(-torch.ones(3))
    assert denormals_work()


def test_a_users_own_denormal_flag_stays():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no such flag")
    try:
        engine.capture(torch.exp)(torch.ones(3))
        assert not denormals_work()
    finally:
        torch.set_flush_denormal(False)
