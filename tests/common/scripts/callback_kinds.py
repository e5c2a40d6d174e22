"""Checkpoints, evaluation, the ways to stop, events, a tuner's subclass, and saving by the monitor's results."""

import os

import gymnasium as gym
import matplotlib
import numpy as np
from stable_baselines3 import PPO, TD3
from stable_baselines3.common import callbacks, results_plotter
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

matplotlib.use("agg")


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=5)


class Pruning(callbacks.EvalCallback):
    reports = 0

    def _on_step(self):
        if self.n_calls % self.eval_freq == 0:
            super()._on_step()
            self.reports += 1
        return self.reports < 2


class SaveOnBestTraining(callbacks.BaseCallback):
    best = -np.inf

    def _on_step(self):
        if self.n_calls % 10 == 0:
            _, returns = results_plotter.ts2xy(results_plotter.load_results("episodes"), "timesteps")
            if returns.mean() > self.best:
                self.best = returns.mean()
                self.model.save("episodes/best")
        return True


env = VecNormalize(make_vec_env(pendulum, n_envs=2, monitor_dir="episodes"))
noise = NormalActionNoise(np.zeros(1), 0.1 * np.ones(1))
model = TD3("MlpPolicy", env, buffer_size=200, learning_starts=30, batch_size=8, action_noise=noise, seed=0,
            policy_kwargs=dict(net_arch=[8]))  # fmt: skip
checkpoint = callbacks.CheckpointCallback(10, "kept", "td3", save_replay_buffer=True, save_vecnormalize=True)
eval_env = VecNormalize(make_vec_env(pendulum), training=False)
evaluation = callbacks.EvalCallback(eval_env, None, None, 2, 10, log_path="logs", best_model_save_path="logs")
event = callbacks.EveryNTimesteps(30, callbacks.CheckpointCallback(1, "events"))
model.learn(40, [callbacks.CallbackList([checkpoint, evaluation]), event, SaveOnBestTraining()])
results_plotter.plot_results(["episodes"], 40, results_plotter.X_TIMESTEPS, "TD3")

kinds = ["{}_steps.zip", "replay_buffer_{}_steps.pkl", "vecnormalize_{}_steps.pkl"]
assert set(os.listdir("kept")) == {"td3_" + kind.format(steps) for kind in kinds for steps in (20, 40)}
assert os.listdir("events") == ["rl_model_30_steps.zip"] and os.path.exists("episodes/best.zip")
assert np.load("logs/evaluations.npz")["results"].shape == (2, 2) and os.path.exists("logs/best_model.zip")
assert evaluation.best_mean_reward == np.mean(evaluation.evaluations_results, axis=1).max()
assert np.array_equal(eval_env.obs_rms.mean, env.obs_rms.mean)
assert len(matplotlib.pyplot.gca().collections[0].get_offsets()) == 8
matplotlib.pyplot.close()

model = PPO("MlpPolicy", pendulum(), n_steps=64, seed=0)
options = dict(eval_env=Monitor(pendulum()), eval_freq=4, n_eval_episodes=1, verbose=0)
reached = callbacks.StopTrainingOnRewardThreshold(reward_threshold=-1000, verbose=1)
assert model.learn(1e6, callbacks.EvalCallback(callback_on_new_best=reached, **options)).num_timesteps == 4
stalled = callbacks.StopTrainingOnNoModelImprovement(max_no_improvement_evals=1, min_evals=2, verbose=1)
assert 16 <= model.learn(1e6, callbacks.EvalCallback(callback_after_eval=stalled, **options)).num_timesteps < 64
assert model.learn(1e6, Pruning(**options)).num_timesteps == 8
assert model.learn(1e6, callbacks.StopTrainingOnMaxEpisodes(3, verbose=1)).num_timesteps == 15
assert model.learn(1e6, lambda variables, _: not variables["dones"][0]).num_timesteps == 5
