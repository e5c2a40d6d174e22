"""What a user puts on an agent is what acts, trains and is saved."""

import pytest
import torch

from paceline import SAC
from tests.probes import small, weights


def test_an_initial_entropy_weight_that_is_assigned_is_as_if_passed():
    passed, assigned = small(SAC, "Pendulum-v1", ent_coef="auto_0.01"), small(SAC, "Pendulum-v1")
    assigned.ent_coef = "auto_0.01"
    assert torch.equal(weights(assigned.learn(30)), weights(passed.learn(30)))
    learned = assigned.log_ent_coef.item()
    assigned.gamma = 0.9
    assert assigned.learn(0).log_ent_coef.item() == learned != pytest.approx(0, abs=1)
