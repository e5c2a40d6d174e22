"""Given the same random choices, a whole run is SB3's: its warm-up, replay, time-outs and target updates."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3

from paceline import DQN, QRDQN, Callback

STEPS, CAPACITY = 480, 100
SETTINGS = {"learning_rate": 4e-3, "buffer_size": CAPACITY, "learning_starts": 50, "batch_size": 16, "gamma": 0.98}
SETTINGS |= {"train_freq": 16, "gradient_steps": 4, "target_update_interval": 40, "exploration_fraction": 0.5}


class SameEpisodes(gym.Wrapper):
    episodes = 0

    def reset(self, **_):
        self.episodes += 1
        return self.env.reset(seed=self.episodes)


class Choices(Callback):
    def __init__(self):
        self.actions, self.rates = [], []

    def on_step(self, agent, step):
        self.actions.append(step.action)
        self.rates.append(agent.exploration_rate)


@pytest.mark.parametrize(
    ("classes", "env_id", "networks"),
    [
        ((DQN, stable_baselines3.DQN), "MountainCar-v0", {}),
        ((DQN, stable_baselines3.DQN), "CartPole-v1", {}),
        ((QRDQN, sb3_contrib.QRDQN), "Acrobot-v1", {"n_quantiles": 5}),
    ],
)
def test_q_learning(classes, env_id, networks):
    envs = (SameEpisodes(gym.make(env_id, max_episode_steps=25)) for _ in classes)
    ours, theirs = (
        cls("MlpPolicy", env, policy_kwargs={"net_arch": [16], **networks}, seed=0, **SETTINGS)
        for cls, env in zip(classes, envs, strict=True)
    )
    theirs.policy.load_from_vector(ours.policy.parameters_to_vector())  # the online network, then the target
    draw, store, drawn_times = ours._parts.feed._draw, ours.replay_buffer.store, []

    def noted_draw(*arguments):
        reader = draw(*arguments)
        drawn_times.append(store.written - 1 - (store.written - 1 - reader.arrays.index) % store.rows)
        return reader

    ours._parts.feed._draw = noted_draw
    ours.learn(STEPS, choices := Choices())

    def our_action(*_):
        if theirs.num_timesteps and theirs.num_timesteps % 16 == 0:
            assert theirs.exploration_rate == pytest.approx(choices.rates[theirs.num_timesteps])
        return 2 * [np.array(choices.actions[theirs.num_timesteps])]

    theirs._sample_action = our_action
    theirs.replay_buffer.sample = lambda *_, **__: theirs.replay_buffer._get_samples(drawn_times.pop(0) % CAPACITY)
    theirs.learn(STEPS)
    assert not drawn_times
    np.testing.assert_allclose(ours.policy.parameters_to_vector(), theirs.policy.parameters_to_vector(), atol=1e-4)
