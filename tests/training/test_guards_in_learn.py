"""Within `learn` and `evaluate` too, a tape gives what plain PyTorch would, and ordinary code stays on it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from paceline import PPO, TD3, BaseFeaturesExtractor, engine, evaluate
from paceline.common.vec_env import DummyVecEnv, VecNormalize

SMALL = {"policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"}


def small(env="Pendulum-v1", cls=PPO, **settings):
    return cls("MlpPolicy", env, **SMALL | {"n_steps": 8, "batch_size": 8, "n_epochs": 2} | settings)


def assert_on_tapes(agent):
    assert "runs eagerly" not in agent.explain()
    assert agent.explain().count(" captures, 0 eager calls") >= 2


@pytest.mark.parametrize("play", [lambda env: small(env).learn(24), lambda env: evaluate(small(), env, episodes=1)])
def test_an_opponent_that_an_env_makes_later_moves_with_its_current_weights(play):
    class Duel(gym.Wrapper):
        opponent, moves = None, []

        def step(self, action):
            self.opponent = self.opponent or small()
            if len(self.moves) == 10:
                bias = self.opponent.policy.action_net.bias
                nn.utils.vector_to_parameters(torch.tensor([1.5]), [bias])
            self.moves.append(self.opponent.predict(np.zeros(3, np.float32), deterministic=True)[0].item())
            return super().step(action)

    play(Duel(gym.make("Pendulum-v1", max_episode_steps=24)))
    assert Duel.moves == [0] * 10 + [1.5] * 14


def test_a_loss_reads_the_current_counters_and_state_of_the_env():
    class Reading(PPO):
        seen = torch.zeros(3)

        def value_loss(self, values, batch):
            env = self.get_vec_normalize_env()
            self.seen += torch.tensor([self.num_timesteps, self.progress_remaining, round(env.ret_rms.count)])
            return super().value_loss(values, batch)

    agent = small(VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")])), Reading).learn(32)
    steps = np.array([8, 16, 24, 32])
    assert agent.seen.tolist() == [2 * steps.sum(), 2 * (1 - steps / 32).sum(), 2 * steps.sum()]


def test_a_loss_that_calls_super_needs_one_tape():
    class Doubling(PPO):
        def value_loss(self, values, batch):
            return 2 * super().value_loss(values, batch)

    doubling, plain = small(cls=Doubling, vf_coef=0.25).learn(40), small(vf_coef=0.5).learn(40)
    assert "gradient_step: 1 captures, 0 eager calls" in doubling.explain()
    torch.testing.assert_close(doubling.policy.state_dict(), plain.policy.state_dict())


def test_td3_is_back_on_its_tapes_after_its_optimizers_are_reset():
    agent = TD3("MlpPolicy", "Pendulum-v1", buffer_size=99, learning_starts=4, batch_size=4, **SMALL).learn(12)
    agent.actor.optimizer.state.clear()
    agent.critic.optimizer.state.clear()
    assert "gradient_step: 4 captures, 2 eager calls" in agent.learn(12, reset_num_timesteps=False).explain()


def test_an_extractor_may_hold_what_no_guard_could_read():
    class Holding(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)
            self.table, self.rows = pytest.importorskip("pandas").DataFrame({"a": [1.0]}), iter(range(9))

        def forward(self, x):
            return x

    assert_on_tapes(small(policy_kwargs={"features_extractor_class": Holding}).learn(16))


def test_the_end_of_learn_verifies_the_tapes(monkeypatch):
    verified = []
    monkeypatch.setattr(engine, "verify_tapes", verified.extend)
    small().learn(8)
    assert any("gradient_step" in repr(function) for function in verified)
