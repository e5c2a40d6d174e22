"""`check` and `uncaptured`: the ways to run Python's checks and code from within a tape."""

import pytest
import torch

from paceline import engine
from tests.engine.support import CALLS, mlp, training_step, twins


def test_check_stops_the_tape_where_eager_code_would_stop():
    before, after = torch.zeros(()), torch.zeros(())

    @engine.capture
    def function(x):
        before.add_(1)
        engine.check(x > 0, "x must be positive")
        after.add_(1)

    function(torch.ones(3)), function(torch.ones(3))
    with pytest.raises(ValueError, match=r"x must be positive \(at test_uncaptured.py:\d+\)"):
        function(torch.tensor([1.0, 0.0, 1.0]))
    assert (before, after) == (3, 2)


def test_it_runs_once_a_call_and_may_keep_its_tensors():
    def build():
        kept = []

        def function(x):
            engine.uncaptured(lambda *tensors: kept.append(tensors), x, x.exp())
            return x.sin().cos().tanh()

        return function, lambda turn: list(kept) if turn == CALLS - 1 else len(kept)

    report = twins(build)
    assert (report.captures, report.eager_calls) == (1, 0)


def test_its_own_python_state_needs_no_guard():
    class Logger:
        calls = 0

        def log(self, loss):
            self.calls += 1
            self.last = loss.item()

    logger = Logger()
    function = engine.capture(lambda x: engine.uncaptured(logger.log, x.sum()))
    for turn in range(50):
        function(torch.full([2], turn))
    assert (logger.calls, logger.last, function.explain().captures) == (50, 98, 1)


def test_what_it_writes_is_seen_further_on():
    def build():
        outside = torch.zeros(())

        def python(y):
            outside.fill_(y.max().item())
            y.mul_(2)

        def function(x):
            y = x + 1
            engine.uncaptured(python, y)
            return y * outside

        return function

    twins(build)


def test_it_sees_the_gradients_of_this_call():
    def build():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x):
            model(x).square().mean().backward()
            engine.uncaptured(optimizer.step)
            optimizer.zero_grad()
            return model(x).detach()

        return step

    assert twins(build).eager_calls == 0


def test_it_may_not_replace_a_gradient():
    model = mlp()

    @engine.capture
    def step(x):
        model(x).sum().backward()
        engine.uncaptured(model.zero_grad)

    with pytest.raises(RuntimeError, match=r"replaces a \.grad"):
        step(torch.ones(4))


def test_its_random_numbers_are_those_of_eager_code():
    def draws(eager):
        drawn = []

        def function():
            engine.uncaptured(lambda: drawn.append(torch.randn(()).item()))

        function = engine.capture(function, generator=engine.Generator(0), eager=eager)
        for _ in range(4):
            function()
        return drawn

    assert draws(eager=False) == draws(eager=True)


@pytest.mark.parametrize(
    ("note", "eager"),
    [(lambda y: y.sum().item(), "reads"), (lambda y: y[y > 0].detach(), "depends on data"), (torch.detach, "state")],
)
def test_an_obstacle_after_it_repeats_nothing_and_skips_nothing(note, eager):
    def build():
        model, notes = mlp(), []
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        first_step = training_step(model, sgd)

        def step(x):
            notes.append("begun")
            first_step(x + torch.rand(4))
            y = model(x)
            notes.append(note(y))
            engine.minimize(y.sum(), sgd)
            return model(x).detach()

        return step, lambda turn: list(notes)

    twins(build, eager=eager, calls=4)


def test_an_error_after_it_does_not_cancel_it():
    calls = []

    @engine.capture
    def function(x):
        engine.uncaptured(lambda: calls.append(1))
        engine.check(x > 0, "negative")

    with pytest.raises(ValueError, match="negative"):
        function(-torch.ones(1))
    assert calls == [1]
