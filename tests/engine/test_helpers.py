"""Several threads on one tape."""

import threading

import pytest
import torch
from torch import nn

from paceline import engine
from paceline.engine.helpers import helpers
from tests.engine.support import assert_close, random_tensor, training_step


@pytest.fixture
def threads(monkeypatch):
    """Sets the count for the engine alone, since PyTorch's own pool would outlive the test."""
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


def trained_weights(calls=12):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(400, 300), nn.ReLU(), nn.Linear(300, 1)
    model = nn.Sequential(*layers)
    step, x = engine.capture(training_step(model)), random_tensor((150, 3, 11, 11))
    for _ in range(calls):
        step(x)
    return list(model.parameters())


def test_results_do_not_depend_on_the_number_of_threads(threads):
    alone = trained_weights()
    threads(3)
    assert_close(trained_weights(), alone, 0)
    assert sum(thread.name == "paceline-helper" for thread in threading.enumerate()) >= 2


def test_a_tape_never_waits_for_a_helper_that_is_busy_elsewhere(threads):
    alone, done = trained_weights(3), threading.Event()
    threads(3)
    helpers.invite(done.wait)
    try:
        assert_close(trained_weights(3), alone, 0)
    finally:
        done.set()


def test_a_small_tape_wakes_no_one(threads, monkeypatch):
    invited = []
    monkeypatch.setattr(helpers, "invite", invited.append)
    threads(2)
    engine.capture(torch.mm)(torch.ones(64, 64), torch.ones(64, 64))
    assert not invited
