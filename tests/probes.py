"""Environments whose right answers are known, and other things that many tests share."""

import io

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from paceline import A2C, DDPG, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO, DroQ

ON_POLICY = [A2C, PPO, TRPO]
Q_LEARNERS = [DQN, QRDQN]
CONTINUOUS_ONLY = [DDPG, TD3, TQC]
OFF_POLICY = [*Q_LEARNERS, *CONTINUOUS_ONLY, SAC, DroQ]
ALGORITHMS = ON_POLICY + OFF_POLICY
MODES = list(AutoresetMode)
UNIT = spaces.Box(-1, 1, (1,), np.float32)


def name_of(value):
    return getattr(value, "__name__", None)


def small(cls, env, policy="MlpPolicy", **settings):
    """An agent that is quick to train. Settings that it lacks are not passed."""
    quick = {"learning_starts": 20, "buffer_size": 5000, "batch_size": 32, "seed": 0}
    quick |= {PPO: {"n_steps": 64, "n_epochs": 4}, TRPO: {"n_steps": 64, "cg_max_steps": 3}}.get(cls, {})
    quick |= {"train_freq": 1, "target_update_interval": 10} if cls in Q_LEARNERS else {}
    quick |= {"gradient_steps": 2, "policy_delay": 2} if cls is DroQ else {}
    networks = {"net_arch": [16, 16]} | ({"n_quantiles": 5} if cls in (QRDQN, TQC) else {})
    networks |= settings.pop("policy_kwargs", {})
    quick = {name: value for name, value in quick.items() if name in cls.Settings.kinds()}
    return cls(policy, env, policy_kwargs=networks, **quick | settings)


def usual_env(cls):
    return "CartPole-v1" if cls in (*Q_LEARNERS, A2C, PPO) else "Pendulum-v1"


def usual_actions(cls):
    return spaces.Discrete(2) if cls in (*Q_LEARNERS, A2C, PPO) else UNIT


def weights(agent):
    return torch.cat([each.detach().reshape(-1).double() for each in agent.policy.state_dict().values()])


def value_of(agent, observation):
    """What the agent expects from `observation` under its best action."""
    policy, x = agent.policy, torch.tensor([observation], dtype=torch.float32)
    with torch.no_grad():
        if type(agent) in ON_POLICY:
            return policy.predict_values(x).item()
        if type(agent) in Q_LEARNERS:
            return policy.q_values(x).max().item()
        if isinstance(agent.action_space, spaces.Discrete):
            return torch.stack(policy.critic(x)).mean(dim=0).max().item()
        action = policy.actions.from_env(policy.act(x, {}, deterministic=True).action)
        return torch.stack(policy.critic(x, action)).mean().item()


def vector(factories, mode):
    """Wrapped, since the envs of a bare SyncVectorEnv are stepped directly."""
    return VectorWrapper(SyncVectorEnv(factories, autoreset_mode=mode, copy=False))


class Steady(gym.Env):
    """Episode k shows and pays `rewards[k]`, in a cycle, for `length` steps. Then it is cut, or terminates."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, action_space, rewards=(1.0,), length=5, terminates=False):
        self.action_space, self.rewards, self.length, self.terminates = action_space, rewards, length, terminates
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        self.reward = self.rewards[self.episode % len(self.rewards)]
        return np.array([self.reward], np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        observation = np.array([self.reward], np.float32)
        return observation, self.reward, over and self.terminates, over and not self.terminates, {}


class Counter(gym.Env):
    """Shows (episode, step) and pays the step's number. Even episodes terminate, and odd ones are cut."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)

    def __init__(self, lengths=(3,), action_space=None, reuses_arrays=False):
        self.lengths, self.action_space = lengths, action_space or spaces.Discrete(2)
        self.episode, self.reuses_arrays = -1, reuses_arrays
        self.array, self.info = np.zeros(2, np.float32), {}

    def observe(self):
        self.array[:] = self.episode, self.time
        self.info.update(time=self.time, label="text")
        return (self.array, self.info) if self.reuses_arrays else (self.array.copy(), dict(self.info))

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe()

    def step(self, action):
        self.time += 1
        over = self.time == self.lengths[self.episode % len(self.lengths)]
        observation, info = self.observe()
        return observation, float(self.time), over and self.episode % 2 == 0, over and self.episode % 2 == 1, info


class Bandit(gym.Env):
    """One step, which pays `payoff(action)`. It keeps the actions that it was given."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, action_space, payoff):
        self.action_space, self.payoff, self.actions = action_space, payoff, []

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        return np.ones(1, np.float32), float(self.payoff(action)), True, False, {}


class Sampled(gym.Env):
    """Shows random members of any space."""

    def __init__(self, observation_space, action_space, length=7):
        self.observation_space, self.action_space, self.length = observation_space, action_space, length

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.time == self.length, {}


def reloaded(agent, **arguments):
    agent.save(file := io.BytesIO())
    return type(agent).load(file, **arguments)
