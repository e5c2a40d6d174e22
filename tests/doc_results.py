"""What each example in the manual must have come to, unless it asserts that itself.

A key is a piece of the example's code. Its check gets the example's variables, and what it printed as `printed`.
"""

from pathlib import Path

import numpy as np
import torch

from paceline import PPO, evaluate


def _plays_well(model, env="CartPole-v1", least=100):
    """Random play lasts about 22 steps."""
    return evaluate(model, env, episodes=5, seed=0).mean_return > least


def _follows_its_schedules(model):
    model.n_steps = 64
    return [round(model.learn(64).numbers[name], 3) for name in ("learning_rate", "ent_coef", "gamma", "clip_range")]


def _has_trained(model):
    return model.n_updates > 0 and all(each.isfinite().all() for each in model.policy.parameters())


CHECKS = {
    "model.learn(30_000": lambda v: _plays_well(PPO.load("cartpole")) and len(v.model.evaluations) == 3,
    "learning_rate=1e-4)\nmodel.learn(1000": lambda v: v.model.num_timesteps == 11 * 1024 and _plays_well(v.model),
    'learning_rate="lin_1e-3"': lambda v: _follows_its_schedules(v.model) == [0, 0, 0.995, 0.1],
    "class StopWhenGood": lambda v: v.model.stop_reason and v.model.ep_info_buffer[-1]["r"] >= 100,
    "NoisyPolicy(policy": lambda v: 0 < np.std([v.noisy.predict([1.0, 0.0, 0.0])[0] for _ in range(9)]) <= 2,
    "class FollowThePole": lambda v: 25 < float(v.printed.split()[1]) < 60,
    "engine.capture(train": lambda v: abs(v.model.eval()(torch.ones(4) / 2).item() - 2) < 0.3,
    "class Corridor": lambda v: _has_trained(v.model) and v.model.envs.name == "Corridor-v0",
    "class Penalty": lambda v: len(v.sampler.episodes) >= 5 and min(x.reward.min() for x in v.transitions) < 1,
    "result.confidence_interval": lambda v: 25 < v.result.confidence_interval[0] < v.result.mean_return < 60,
    "PPO.load(model.best_model)": lambda v: (
        v.best.num_timesteps == max(v.model.evaluations, key=lambda row: row["mean_return"])["step"]
    ),
    '"sampled": Variant': lambda v: (
        [row["variant"] for row in v.model.evaluations[:3]] == ["default", "sampled", "long"]
    ),
    "grow(model)": lambda v: "'default', 'depth-1', 'depth-2', 'big', 'big/depth-1', 'big/depth-2'" in v.printed,
    "print(model.policy)": lambda v: v.printed.count("out_features=128") == v.printed.count("ReLU") == 4,
    "class Extractor": lambda v: _has_trained(v.model) and "eagerly" not in v.printed and "native" in v.printed,
    "RecurrentPPO(": lambda v: _has_trained(v.model) and [part.shape for part in v.state] == [(1, 1, 32)] * 2,
    "RecordEpisodes(": lambda v: v.env.episode_number == 0 and Path("recordings").is_dir(),
    "HerReplayBuffer,": lambda v: _has_trained(v.model) and v.model.replay_buffer.n_episodes > 10,
    "one episode of yours": lambda v: len(v.model.replay_buffer) == 100 and v.model.replay_buffer[-1].truncated,
    "write_report(": lambda v: all(name in Path("compare.html").read_text() for name in ("ppo-1", "dqn-1")),
    'resume("runs/pendulum"': lambda v: (v.model.num_timesteps, len(v.model.replay_buffer)) == (800, 800),
    "evaluate_policy(PPO.load": lambda v: v.mean >= 8 and PPO.load("best/best_model").num_timesteps in (128, 256),
    "from_config(": lambda v: (v.model.num_timesteps, v.model.engine) == (64, "eager"),
    "make_wrapped(": lambda v: (v.model.n_envs, v.model.observation_space.shape) == (4, (2, 5)),
    "paceline.sweep(": lambda v: [each.seed for each in v.results] == [0, 1] and min(v.scores) >= 8,
    "interquartile_mean(": lambda v: v.low < v.value < v.high and v.chance.value > 0.5,
    "paceline.tune(": lambda v: 1e-4 <= v.tuned.settings["learning_rate"] <= 1e-2 and v.tuned.file.is_file(),
}
