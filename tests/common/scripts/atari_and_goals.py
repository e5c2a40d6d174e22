"""Atari with stacked frames, and hindsight replay."""

import ale_py
import gymnasium as gym
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecFrameStack
from stable_baselines3.her.goal_selection_strategy import GoalSelectionStrategy

gym.register_envs(ale_py)
env = VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), n_stack=4)
model = DQN("CnnPolicy", env, buffer_size=300, learning_starts=300, seed=0).learn(220)
lives, games = model.replay_buffer.dones.sum(), len(model.ep_info_buffer)
assert games >= 1 and lives >= 5 * games and model.ep_info_buffer[0]["l"] > 400
assert model.predict(env.reset())[0].shape == (1,)

env = BitFlippingEnv(n_bits=3, continuous=False, max_steps=3)
hindsight = dict(n_sampled_goal=4, goal_selection_strategy=GoalSelectionStrategy.FUTURE)
model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=hindsight,
            buffer_size=200, learning_starts=60, seed=0)  # fmt: skip
model.learn(80).save("flipper")
batch = model.replay_buffer.sample(200)
reached = (batch.next_observations["achieved_goal"] == batch.observations["desired_goal"]).all(dim=1)
assert (batch.rewards[:, 0] == reached.float() - 1).all() and reached.float().mean() > 0.3
assert 0 < sum(model.ep_success_buffer) < len(model.ep_success_buffer)
assert DQN.load("flipper", env=env).predict(env.reset()[0], deterministic=True)[0] in range(3)
