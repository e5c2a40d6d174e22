"""Ways to compare captured code with eager PyTorch."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from paceline import engine

SPECIALS = [float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1.0, -1.0]
CALLS = 12


def random_tensor(shape, dtype=torch.float32, seed=0, specials=False):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if not dtype.is_floating_point:
        return torch.randint(0 if dtype == torch.uint8 else -5, 6, shape, generator=generator, dtype=dtype)
    values = torch.randn(shape, generator=generator, dtype=dtype)
    if specials:
        picks = torch.tensor(SPECIALS, dtype=dtype)[torch.randint(len(SPECIALS), shape, generator=generator)]
        values = torch.where(torch.rand(shape, generator=generator) < 0.3, picks, values)
    return values


def assert_close(actual, expected, tolerance=2e-5):
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(actual) == len(expected)
    for mine, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            margin = tolerance if theirs.is_floating_point() else 0
            torch.testing.assert_close(mine, theirs.detach(), rtol=margin, atol=margin, equal_nan=True)
        else:
            assert mine == (pytest.approx(theirs, tolerance) if isinstance(theirs, float) else theirs)


def compare(function, *shapes, dtypes=None, seed=0, specials=False, tolerance=2e-5, native=True):
    """Records `function` on one set of random tensors and runs its tape on another. Gives the report."""

    def inputs(turn, specials):
        kinds = dtypes or [torch.float32] * len(shapes)
        seeds = range(seed + 100 * turn, seed + 100 * turn + len(shapes))
        return [random_tensor(*each, specials) for each in zip(shapes, kinds, seeds, strict=True)]

    captured = engine.capture(function)
    captured(*inputs(0, False))
    assert_close(captured(*inputs(1, specials)), function(*inputs(1, specials)), tolerance)
    report = captured.explain()
    assert (report.captures, report.eager_calls) == (1, 0)
    assert not (native and report.fallbacks), report
    return report


def with_gradients(function):
    """`function`, giving also the gradients of an uneven sum of its result."""

    def differentiated(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        result = function(*inputs)
        weights = torch.tensor([1.5, -0.5, 1.0] * result.numel(), dtype=result.dtype)[: result.numel()]
        leaves = [x for x in inputs if x.requires_grad]
        return result, torch.autograd.grad(result, leaves, weights.view(result.shape), allow_unused=True)

    return differentiated


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *(middle or [nn.Tanh()]), nn.Linear(8, 2))


def twins(build, *, eager=None, calls=CALLS, shape=(6, 4), tolerance=1e-4):
    """Plays one story twice, with its function captured and left alone, and expects the same results.

    `build()` gives the function, or that and a `meddle(turn)` to call before each turn. `eager` is a
    pattern for the warning that must come. Gives the report.
    """

    def play(wrap):
        torch.manual_seed(0)
        built = build()
        function, meddle = built if isinstance(built, tuple) else (built, lambda turn: None)
        function, results = wrap(function), []
        for turn in range(calls):
            seen = meddle(turn)
            result = [seen, function(random_tensor(shape, seed=turn))]
            results.append(pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), result))
        return function, results

    with pytest.warns(engine.EagerWarning, match=eager) if eager else contextlib.nullcontext():
        captured, results = play(engine.capture)
    assert_close(results, play(lambda function: function)[1], tolerance)
    return captured.explain()


def training_step(model, optimizer=None):
    optimizer = optimizer or engine.Adam(model.parameters(), lr=0.01)

    def step(x):
        loss = (model(x) - 1).square().mean()
        engine.minimize(loss, optimizer)
        return loss.detach()

    return step
