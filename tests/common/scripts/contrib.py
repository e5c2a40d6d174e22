"""Memory, masks, quantiles, trust regions and the time feature."""

import gymnasium as gym
import numpy as np
from sb3_contrib import QRDQN, TQC, TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete, InvalidActionEnvMultiDiscrete
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from sb3_contrib.ppo_mask import MlpPolicy
from sb3_contrib.ppo_recurrent import MlpLstmPolicy
from stable_baselines3.common.env_util import make_vec_env

quick = dict(n_steps=8, batch_size=8, n_epochs=1, seed=0)
model = RecurrentPPO(MlpLstmPolicy, "CartPole-v1", policy_kwargs=dict(lstm_hidden_size=4, net_arch=[]), **quick)
vec_env = model.learn(8).get_env()
model.save("memory")
model = RecurrentPPO.load("memory")
observation, states, starts = vec_env.reset(), None, np.ones(1, bool)
for _ in range(3):
    action, states = model.predict(observation, state=states, episode_start=starts, deterministic=True)
    observation, _, starts, _ = vec_env.step(action)
assert [part.shape for part in states] == [(1, 1, 4)] * 2

# Every wrong choice is masked, so even an untrained agent is perfect.
env = InvalidActionEnvDiscrete(dim=20, ep_length=5, n_invalid_actions=19)
model = MaskablePPO(MlpPolicy, env, **quick).learn(8)
assert evaluate_policy(model, env, n_eval_episodes=2, reward_threshold=4, warn=False) == (5, 0)
env = make_vec_env(InvalidActionEnvMultiDiscrete, 2, env_kwargs=dict(dims=[2, 3], n_invalid_actions=3))
observation = env.reset()
action, _ = MaskablePPO("MlpPolicy", env, **quick).predict(observation, action_masks=get_action_masks(env))
assert is_masking_supported(env) and np.array_equal(action, observation)

replay = dict(buffer_size=50, learning_starts=8, batch_size=4, policy_kwargs=dict(n_quantiles=5, net_arch=[4]))
env = TimeFeatureWrapper(gym.make("Pendulum-v1", max_episode_steps=4))
model = TQC("MlpPolicy", env, top_quantiles_to_drop_per_net=2, **replay).learn(9, log_interval=4)
assert model.replay_buffer.observations[:5, 0, -1].tolist() == [1, 0.75, 0.5, 0.25, 1]
assert QRDQN("MlpPolicy", "CartPole-v1", **replay).learn(12)._n_updates == 1
assert TRPO("MlpPolicy", "Pendulum-v1", n_steps=8, batch_size=8, cg_max_steps=2).learn(8).num_timesteps == 8
