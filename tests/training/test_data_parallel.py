import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline import A2C, PPO, Transition
from paceline.errors import SettingError
from paceline.reporting.tables import read_numbers
from paceline.training.feeds.lockstep import pooled
from tests.probes import small, weights


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_ranks_train_one_agent(tmp_path):
    """One test, since starting the ranks is most of its cost."""
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "text": True}
    command = [sys.executable, "-m", "tests.training.two_ranks", str(tmp_path)]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, **options) for rank in "01"]
    try:
        last_words = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, -9]
    assert "Rank 0 of 2 has lost touch with the others" in last_words[0]
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in "01")

    for cls, settings in ((PPO, {"n_epochs": 2}), (A2C, {})):
        shares = first[cls.__name__], second[cls.__name__]
        assert torch.equal(*(share["after"] for share in shares))
        torch.testing.assert_close(shares[0]["after"], update_on_joined(cls, settings, shares), atol=2e-6, rtol=0)

    for stage in ("learned", "resumed"):
        assert torch.equal(first[stage][0], second[stage][0])
        assert first[stage][1:] == second[stage][1:]
    _, steps, _, reason = first["learned"]
    assert "reached 150" in reason
    assert first["return"] > 120
    assert steps == len(first["seen"]) + len(second["seen"]) < first["resumed"][1]
    assert not torch.equal(first["seen"][0], second["seen"][0])
    assert first["normalizer"]["returns.count"] == pytest.approx(steps, abs=10)
    assert len(read_numbers(tmp_path / "run" / "monitor.csv")["r"]) == first["resumed"][2]
    assert "differ in n_epochs" in first["unequal"]
    assert not torch.equal(first["apart"], second["apart"])


def update_on_joined(cls, settings, shares):
    agent = small(cls, "CartPole-v1", n_envs=2, n_steps=16, engine="eager", **settings)
    agent.policy.load_state_dict(shares[0]["before"])
    agent._parts.feed.start_rollout()
    for pair in zip(*(share["steps"] for share in shares), strict=True):
        names = "observation", "action", "reward", "next_observation", "terminated", "truncated"
        extras = {name: np.concatenate([step.extras[name] for step in pair]) for name in pair[0].extras}
        arrays = (np.concatenate([getattr(step, name) for step in pair]) for name in names)
        agent.rollout.store.add(Transition(*arrays, np.arange(2), extras))
    agent._parts.feed.finish_rollout()
    return weights(agent)


def test_pooled_statistics_are_those_of_all_the_data():
    random = np.random.default_rng(0)
    common, *own = (random.normal(1e6 + i, 1 + i, (20 + 5 * i, 3)) for i in range(4))

    def statistics(*parts):
        data = np.concatenate(parts)
        return [len(data), data.mean(axis=0), data.var(axis=0)]

    ours = pooled(statistics(common), [statistics(common, part) for part in own])
    for found, expected in zip(ours, statistics(common, *own), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8)


def test_asking_for_ranks_where_there_are_none_is_an_error():
    with pytest.raises(SettingError, match="torchrun"):
        small(PPO, "CartPole-v1", distributed=True).learn(1)
