"""Train, save, load, evaluate and play; schedules; weights; a policy and a replay by themselves."""

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from stable_baselines3 import A2C, DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.utils import LinearSchedule, set_random_seed
from stable_baselines3.sac.policies import MlpPolicy

set_random_seed(0)
small = dict(net_arch=[8])

model = DQN("MlpPolicy", gym.make("CartPole-v1"), buffer_size=500, policy_kwargs=small, verbose=1)
model.learn(total_timesteps=2e2).save("agents/dqn")
model = DQN.load("agents/dqn", env=gym.make("CartPole-v1"), device="cpu")
mean, spread = evaluate_policy(model, model.get_env(), n_eval_episodes=3)
assert 8 <= mean <= 500 and spread >= 0 and model.num_timesteps == 200
vec_env = model.get_env()
observation = vec_env.reset()
for _ in range(20):
    action, state = model.predict(observation, deterministic=True)
    observation, rewards, dones, infos = vec_env.step(action)
model.exploration_rate = 0.0
values = model.q_net(torch.as_tensor(observation).to(model.device))
assert values.argmax() == model.predict(observation)[0] and state is None

optimizer = dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))
model = A2C(
    stable_baselines3.a2c.MlpPolicy, "CartPole-v1", LinearSchedule(1e-2, 1e-3, 0.5), policy_kwargs=small | optimizer
)
model.learn(40)
assert np.isclose(model.policy.optimizer.param_groups[0]["lr"], 1e-3)
assert model.logger.name_to_value["train/value_loss"] > 0
assert model.env.reset().shape == (1, 4) and model.env.render(mode="rgb_array").shape == (400, 600, 3)

# A step of an evolution strategy: this candidate always pushes left.
candidate = {"action_net.weight": torch.zeros(2, 8), "action_net.bias": torch.tensor([1.0, 0.0])}
model.save("before")
before = model.policy.parameters_to_vector()
model.policy.load_state_dict(candidate, strict=False)
assert evaluate_policy(model, model.get_env(), 2)[0] < 12
model.set_parameters("before.zip")
assert np.array_equal(model.policy.parameters_to_vector(), before)
model.policy.load_from_vector(-before)
assert np.array_equal(model.policy.parameters_to_vector(), -before)
assert set(model.get_parameters()) == {"policy", "policy.optimizer"}

envs = make_vec_env("Pendulum-v1", n_envs=4, seed=0, env_kwargs=dict(max_episode_steps=10))
model = SAC(MlpPolicy, envs, gradient_steps=-1, learning_starts=40, batch_size=8, buffer_size=400, policy_kwargs=small)
model.learn(60).save("sac")
model.save_replay_buffer("replay")
model.policy.save("policy")
loaded = SAC.load("sac")
assert model._n_updates == 20 and loaded.replay_buffer.size() == 0
loaded.load_replay_buffer("replay")
assert loaded.replay_buffer.size() == 15 and loaded.replay_buffer.observations.shape == (100, 4, 3)
scores = []
for each in (model.policy, MlpPolicy.load("policy")):
    envs.seed(1)
    scores.append(evaluate_policy(each, envs, n_eval_episodes=4))
assert scores[0] == scores[1]
