"""Where a run's time goes, on a clock that only the test moves."""

import time

import gymnasium as gym
import pytest

from paceline import A2C, DQN, Callback
from paceline.engine.jit import Compiling
from tests.probes import small
from tests.training.test_driver import Rows


@pytest.fixture
def spend(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] / 1e9)
    return lambda seconds: now.__setitem__(0, now[0] + round(seconds * 1e9))


class Latest(Rows):
    def dump(self, step=0):
        self.latest = dict(self.name_to_value)
        super().dump(step)


@pytest.mark.parametrize(("cls", "settings"), [(A2C, {"n_steps": 4}), (DQN, {"train_freq": 4, "learning_starts": 0})])
def test_each_part_gets_its_own_time_in_python_and_in_the_driver(cls, settings, spend):
    class SlowEnv(gym.Wrapper):
        def step(self, action):
            spend(0.01)
            return super().step(action)

    class SlowUpdates(cls):
        def update(self, *batch):
            spend(0.02)
            super().update(*batch)

    class SlowCallback(Callback):
        interval = 100

        def on_update_end(self, agent):
            spend(0.01)

        def on_interval(self, agent):
            spend(0.75)

    agent = small(SlowUpdates, SlowEnv(gym.make("CartPole-v1")), engine="eager", **settings)
    agent.logger = Latest()
    assert "took" not in agent.explain()
    agent.learn(400, SlowCallback(), log_interval=1000)
    logged = [agent.logger.latest[f"time/{name}_seconds"] for name in ("env", "acting", "updates", "callbacks")]
    assert logged == [4, 0, 2, 4]
    assert agent.explain().endswith("Training took 10.0 s: env 40%, acting 0%, updates 20%, callbacks 40%, other 0%.")


@pytest.mark.parametrize(("cls", "settings"), [(A2C, {"n_steps": 4}), (DQN, {"train_freq": 4, "learning_starts": 0})])
def test_an_overridden_train_counts_as_updates(cls, settings, spend):
    class SlowTrain(cls):
        def train(self, **arguments):
            spend(1)
            super().train(**arguments)

    agent = small(SlowTrain, "CartPole-v1", engine="eager", **settings).learn(12)
    assert "Training took 3.0 s: env 0%, acting 0%, updates 100%, callbacks 0%, other 0%." in agent.explain()


def test_the_rate_leaves_compiling_out(spend, capsys):
    class Compiles(Callback):
        def on_rollout_start(self, agent):
            spend(1)
            with Compiling.timed():
                spend(9)

    agent = small(A2C, "CartPole-v1", n_steps=50, engine="eager")
    agent.logger = Latest()
    agent.learn(100, Compiles(), progress_bar=True)
    assert agent.logger.latest["time/fps"] == 50
    assert capsys.readouterr().err.endswith(" 50 steps/s\n")
    assert agent.explain().endswith("These include 18 s of compiling.")
