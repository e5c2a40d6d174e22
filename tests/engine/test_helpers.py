"""Several threads on one tape."""

import contextlib
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from paceline import SAC, engine
from paceline.engine import lanes
from paceline.engine.codes import AFTER_CELL
from paceline.engine.helpers import Trials, helpers
from paceline.engine.table import Table
from paceline.errors import DivergedError
from tests.engine.support import assert_close, random_tensor, training_step, with_gradients
from tests.engine.test_random_graphs import IN_PLACE, evaluate, graphs, seeds
from tests.probes import small, weights


def threads(count):
    """Sets the count for the engine alone, since PyTorch's own pool would outlive the test."""
    return mock.patch.object(torch, "get_num_threads", return_value=count)


def second_lane_first(table):
    """Walks a table alone, each row of the second lane as early as it may."""
    rows, first_rows = table._cells, table._layout[1]
    order = np.argsort(
        [*np.arange(first_rows) + 0.5, *np.maximum.accumulate(rows[first_rows:, AFTER_CELL])], stable=True
    )
    merged = rows[order]
    merged[:, AFTER_CELL] = 0
    if table._walk(merged.ctypes.data, len(merged), 0, 0) >= 0:
        raise DivergedError


def walk_with(table, helper):
    if table._walk(*table._layout, helper) >= 0:
        raise DivergedError


WALKS = {
    "second lane early": second_lane_first,
    "second lane late": lambda table: walk_with(table, 0),
    "with a helper": lambda table: walk_with(table, helpers.invite(1)),
}


@contextlib.contextmanager
def in_lanes(walk):
    """Any tape gets two lanes, with as many crossings as can be."""
    eager_to_cross = {
        "_SIGNAL": 0,
        "_CYCLES_PER_BYTE_MOVED": 0,
        "_SMALL": 0,
        "_WORTH_A_THREAD": -1e9,
        "_LEAST_GAIN": -9,
    }
    with threads(2), mock.patch.multiple(lanes, **eager_to_cross), mock.patch.object(Table, "_run_timed", WALKS[walk]):
        yield


def rows_in_second_lane(function):
    return sum(step.lane for step in function._variants[0].tape.instructions)


def trained_weights(calls=12):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(400, 300), nn.ReLU(), nn.Linear(300, 1)
    model = nn.Sequential(*layers)
    step, x = engine.capture(training_step(model)), random_tensor((150, 3, 11, 11))
    for _ in range(calls):
        step(x)
    return list(model.parameters())


def test_results_do_not_depend_on_the_number_of_threads():
    alone = trained_weights()
    with threads(3):
        assert_close(trained_weights(), alone, 0)
    assert sum(thread.name == "paceline-helper" for thread in threading.enumerate()) >= 2


def test_a_tape_never_waits_for_a_helper_that_does_not_come(monkeypatch):
    alone = trained_weights(3)
    monkeypatch.setattr(helpers, "_invited", [None] * 8)
    with threads(3):
        assert_close(trained_weights(3), alone, 0)


def test_a_small_tape_wakes_no_one(monkeypatch):
    invited = []
    monkeypatch.setattr(helpers, "invite", invited.append)
    with threads(2):
        engine.capture(lambda a, b: (a @ b, b @ a))(torch.ones(64, 64), torch.ones(64, 64))
    assert not invited


@settings(max_examples=40)
@given(graphs, graphs, st.sampled_from(IN_PLACE), seeds)
def test_lanes_give_the_same_bits_however_they_are_walked(graph, other_graph, write, seed):
    def forward(x, y):
        return sum(value.mean() for each in (graph, other_graph) for value in evaluate(each, [x * y, y.tanh()]))

    def results():
        state = torch.zeros(3, 5)

        def function(x, y):
            before, (value, gradients) = state[1:] * 2, with_gradients(forward)(x + state, y)
            write(state[:2], gradients[1][1:])
            return before, value, gradients, state.sum(0)

        step = engine.capture(function)
        return [step(random_tensor((3, 5), seed=seed + i), random_tensor((3, 5), seed=i)) for i in range(2)]

    expected = results()
    for walk in ("second lane early", "second lane late"):
        with in_lanes(walk):
            assert_close(results(), expected, 0)


def test_an_agent_learns_the_same_in_lanes():
    expected = weights(small(SAC, "Pendulum-v1").learn(120))
    for walk in WALKS:
        with in_lanes(walk):
            agent = small(SAC, "Pendulum-v1").learn(120)
        assert rows_in_second_lane(agent.gradient_step) > 50
        assert torch.equal(weights(agent), expected)


@pytest.mark.parametrize("walk", WALKS)
def test_a_failed_check_leaves_the_earlier_changes_and_no_later_one(walk):
    before, after = torch.zeros(2, 8, 5000)

    def function(x):
        for row in before:
            row.add_(x.exp())
        engine.check(x[0] >= 0, "negative")
        for row in after:
            row.add_(1)

    with in_lanes(walk):
        step = engine.capture(function)
        for sign in [1, 1, 1, -1, 1, -1]:
            with pytest.raises(DivergedError) if sign < 0 else contextlib.nullcontext():
                step(torch.full([5000], sign * 1e-20))
    assert rows_in_second_lane(step) > 4
    assert (before.unique().tolist(), after.unique().tolist()) == ([6], [4])


def test_threads_that_each_have_a_tape_share_the_helpers():
    def train(step):
        for _ in range(300):
            step(x)

    x, models = random_tensor((64, 16)), []
    with in_lanes("with a helper"):
        for _ in range(3):
            torch.manual_seed(0)
            models.append(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)))
        alone, *others = (engine.capture(training_step(model)) for model in models)
        train(alone)
        workers = [threading.Thread(target=train, args=[step]) for step in others]
        for action in (threading.Thread.start, threading.Thread.join):
            for worker in workers:
                action(worker)
    for model in models[1:]:
        assert_close([*model.parameters()], [*models[0].parameters()], 0)


def test_help_is_asked_for_while_it_pays():
    trials = Trials()

    def share_helped(helped_seconds):
        ways = []
        for _ in range(5000):
            ways.append(trials.wants_help)
            trials.note(helped_seconds if trials.wants_help else 1e-3)
        return np.mean(ways)

    assert share_helped(0.6e-3) > 0.9
    assert share_helped(0.98e-3) < 0.1
    assert share_helped(0.6e-3) > 0.9
