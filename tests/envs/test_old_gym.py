import sys

import numpy as np
import pytest

from paceline import PPO, Sampler
from paceline.common.env_util import make_vec_env
from paceline.common.vec_env import DummyVecEnv
from paceline.errors import MissingExtraError
from tests.probes import small

gym = pytest.importorskip("gym")


class Of026(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 1.0, False, self.t == 3, {}


class Of021(Of026):
    def seed(self, seed):
        pass

    def reset(self):
        return super().reset()[0]

    def step(self, action):
        observation, reward, _, done, _ = super().step(action)
        return observation, reward, done, {"TimeLimit.truncated": done}


WAYS = [lambda cls: cls(), lambda cls: cls, lambda cls: [cls()], lambda cls: DummyVecEnv([cls]), make_vec_env]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cls", [Of021, Of026])
def test_a_time_out_stays_one(cls, way):
    Sampler(way(cls), lambda _: np.zeros(1, int), steps := []).collect(3)
    ends = [(each.next_observation.item(), each.terminated.item(), each.truncated.item()) for each in steps]
    assert ends == [(1, False, False), (2, False, False), (3, False, True)]


def test_an_agent_trains_and_counts_its_episodes():
    assert [each["l"] for each in small(PPO, Of021(), engine="eager").learn(64).ep_info_buffer] == [3] * 21


def test_without_shimmy_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(MissingExtraError, match="pip install"):
        PPO("MlpPolicy", Of026())
