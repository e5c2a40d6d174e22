import numpy as np
import pytest
from scipy import stats

from paceline import PPO
from tests.probes import MODES, Counter, small, vector


def test_advantages_by_hand():
    """Rewards 1 and 2, terminating and then cut, and an open step. V is the step's number."""
    agent = small(PPO, Counter((2,)), n_steps=5)
    agent._parts.feed.start_rollout()
    agent._parts.feed.collect(None, None)

    def set_values(batch):
        batch.extras["value"].copy_(batch.observation[:, 1])

    def set_next_values(batch):
        batch.extras["value"].copy_(batch.next_observation[:, 1])

    agent.rollout.estimate_advantages(set_values, set_next_values, gamma=0.5, gae_lambda=0.5)
    # δ is 1 + 0.5 - 0 for a first step, 2 - 1 at a termination, and 2 + 0.5 * 2 - 1 at a cut.
    assert agent.rollout.annotations["advantage"][:5].tolist() == [1.5 + 0.25 * 1, 1, 1.5 + 0.25 * 2, 2, 1.5]
    assert agent.rollout.annotations["target"][:5].tolist() == [1.75, 2, 2, 3, 1.5]


@pytest.mark.parametrize("mode", MODES)
def test_an_epoch_covers_every_transition_in_a_uniformly_random_order(mode):
    agent = small(PPO, vector([Counter, Counter], mode), n_steps=10).learn(1)
    filled = agent.rollout.store.filled_slots().tolist()
    epochs = [[batch.index.tolist() for batch in agent.rollout.epoch(7)] for _ in range(500)]
    assert all(sorted({slot for batch in epoch for slot in batch}) == filled for epoch in epochs)
    assert [len(batch) for batch in epochs[0]] == ([7, 7, 6] if len(filled) == 20 else [7, 7, 7])
    assert stats.chisquare(np.unique([epoch[0][0] for epoch in epochs], return_counts=True)[1]).pvalue > 0.01
