"""`engine.Generator`."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.utils.checkpoint import checkpoint

from paceline import engine
from tests.engine.support import CALLS, assert_close

SIZE = 50_000


def drawn(function, calls=1, seed=0, eager=False):
    captured = engine.capture(function, generator=engine.Generator(seed), eager=eager)
    return [captured() for _ in range(calls)]


@pytest.mark.parametrize(("draw", "distribution"), [(torch.rand, "uniform"), (torch.randn, "norm")])
def test_distribution(draw, distribution):
    first, second = drawn(lambda: draw(SIZE), calls=2)
    (other_seed,) = drawn(lambda: draw(SIZE), seed=1)
    assert stats.kstest(first, distribution).pvalue > 0.001
    for a, b in [(first, second), (first, other_seed), (first[1:], first[:-1])]:
        assert stats.pearsonr(a, b).pvalue > 0.001


def test_uniform_numbers_are_never_zero_or_one():
    (x,) = drawn(lambda: torch.rand(2_000_000))
    assert 0 < x.min() < x.max() < 1


NATIVE = [
    lambda: torch.rand(3, 7),
    lambda: torch.randn_like(torch.ones(5, 4).T),
    lambda: torch.empty(17).uniform_(),
    lambda: torch.distributions.Normal(torch.zeros(5), 2.0).rsample(),
    lambda: F.dropout(torch.ones(40), 0.3),
]
THROUGH_PYTORCH = [
    lambda: torch.randint(100, (9,)),
    lambda: torch.randn(4, dtype=torch.float64),
    lambda: torch.multinomial(torch.ones(3, 50), 2),
    lambda: torch.distributions.Normal(torch.zeros(5), 2.0).sample(),
    lambda: torch.distributions.Categorical(logits=torch.zeros(9, 30)).sample(),
    lambda: F.dropout2d(torch.ones(2, 20, 1, 1)),
]


@pytest.mark.parametrize("function", NATIVE + THROUGH_PYTORCH)
def test_captured_equals_eager_whatever_the_global_generator_does(function):
    torch.manual_seed(1)
    before = torch.get_rng_state()
    captured = drawn(function, CALLS)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    assert_close(captured, drawn(function, CALLS, eager=True), 1e-5)
    assert not torch.equal(captured[-1], captured[-2])


@pytest.mark.parametrize("function", NATIVE)
def test_common_draws_are_native(function):
    captured = engine.capture(function, generator=engine.Generator(0))
    captured()
    assert not captured.explain().fallbacks


def test_dropout_keeps_the_mean_and_masks_the_gradient_alike():
    def function():
        x = torch.ones(SIZE, requires_grad=True)
        y = F.dropout(x, 0.2)
        return y, torch.autograd.grad(y.sum(), x)[0]

    y, grad = drawn(function, calls=3)[-1]
    assert y.unique().tolist() == [0, 1.25]
    assert stats.binomtest(int((y == 0).sum()), SIZE, 0.2).pvalue > 0.001
    assert torch.equal(y, grad)


@pytest.mark.parametrize("own", [False, True])
def test_torchs_generators_give_what_they_give_eagerly(own):
    generator = torch.Generator() if own else torch.default_generator

    def draws(wrap):
        generator.manual_seed(0)
        function = wrap(lambda: torch.randn(5, generator=generator if own else None))
        return [(function(), torch.rand(1, generator=generator)) for _ in range(CALLS)]

    assert_close(draws(engine.capture), draws(lambda function: function), 0)


def test_saved_state_and_copies_go_on_alike():
    generator = engine.Generator(0)
    function = engine.capture(lambda: (torch.randn(3), torch.randperm(9)), generator=generator)
    function(), function()
    saved, twin, expected = generator.state_dict(), copy.deepcopy(function), function()
    generator.load_state_dict(saved)
    assert_close([function(), twin()], [expected, expected], 0)


def test_nested_use_repeats_no_numbers():
    generator = engine.Generator(0)
    with generator.active():
        numbers = [torch.randint(2**62, ())]
        with engine.Generator(1).active(), generator.active():
            numbers.append(torch.randint(2**62, ()))
        numbers.append(torch.randint(2**62, ()))
    assert len({int(number) for number in numbers}) == 3


def test_a_generator_that_is_active_around_the_call():
    function = engine.capture(lambda: torch.rand(4))
    for seed in range(4):
        with engine.Generator(seed).active():
            actual = function(), function()
        with engine.Generator(seed).active():
            assert_close(actual, (torch.rand(4), torch.rand(4)), 0)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore::paceline.engine.EagerWarning")
def test_checkpointed_dropout_is_plain_dropout(eager, use_reentrant):
    def gradients(wrap):
        weights = torch.ones(64, requires_grad=True)

        def step():
            weights.grad = None
            y = wrap(lambda x: F.dropout(x, 0.5) * F.dropout1d(x[:, None], 0.5)[:, 0], weights)
            y.sum().backward()
            return y.detach(), weights.grad, torch.rand(3)

        return drawn(step, calls=3, eager=eager)

    checkpointed = gradients(functools.partial(checkpoint, use_reentrant=use_reentrant))
    assert_close(checkpointed, gradients(lambda function, x: function(x)))


def draw():
    return torch.cat([torch.randn(3), torch.randint(99, (3,))])


def forked():
    with torch.random.fork_rng(devices=[]):
        first = draw()
    return first, draw()


def restored():
    draw()
    saved, first = torch.default_generator.get_state(), draw()
    torch.set_rng_state(saved)
    return first, draw()


def seeded():
    return [(torch.manual_seed(7), draw())[1] for _ in range(2)]


@pytest.mark.parametrize("function", [forked, restored, seeded])
def test_it_follows_pytorchs_state(function):
    with pytest.warns(engine.EagerWarning, match="seeds or resets"):
        results = drawn(function, calls=3)
    assert_close(results, drawn(function, calls=3, eager=True), 0)
    assert all(torch.equal(*pair) for pair in results)
    assert torch.equal(results[0][0], results[1][0]) == (function is seeded)


def test_a_seed_gives_the_same_numbers_in_any_generator_and_leaves_the_global_one_alone():
    before = torch.get_rng_state()
    assert_close(drawn(seeded, seed=1, eager=True), drawn(seeded, seed=2, eager=True), 0)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_state_that_was_saved_around_a_tape_can_be_set_in_a_later_block():
    generator = engine.Generator(0)
    function = engine.capture(lambda: torch.rand(4), generator=generator)
    with generator.active():
        function(), function()
        saved, first = torch.get_rng_state(), function()
    with generator.active():
        torch.set_rng_state(saved)
        assert torch.equal(function(), first)
