"""One policy for all pursuers of a PettingZoo game, through SuperSuit's VecEnv."""

import supersuit
from pettingzoo.sisl import pursuit_v6
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor

game = supersuit.flatten_v0(pursuit_v6.parallel_env(max_cycles=50, n_evaders=10, x_size=8, y_size=8))
env = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(game), 2, base_class="stable_baselines3")
model = PPO("MlpPolicy", VecMonitor(env), n_steps=128).learn(40_000)
print(f"result: {len(model.ep_info_buffer)} episodes of {model.ep_info_buffer[-1]['l']} steps or fewer")
