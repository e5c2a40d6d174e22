"""Builds the SB3 or sb3-contrib agent that has the same settings as one of ours."""

from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common import noise as sb3_noise
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import paceline


def sb3_twin(agent: paceline.Agent, env_id: str) -> Any:
    name, settings = type(agent).__name__, agent.settings.changed()
    env = make_vec_env(env_id, agent.n_envs, seed=agent.seed)
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=agent.gamma)
    if noise := settings.get("action_noise"):
        size = agent.action_space.shape
        mean, sigma = (np.broadcast_to(x.numpy(), size) for x in (noise.mean, noise.sigma))
        settings["action_noise"] = getattr(sb3_noise, type(noise).__name__)(mean, sigma)
    if settings.get("replay_buffer_class"):
        settings["replay_buffer_class"] = sb3.HerReplayBuffer
    policy = "MlpPolicy" if agent.observation_space.shape else "MultiInputPolicy"
    return (getattr(sb3, name, None) or getattr(sb3_contrib, name))(policy, env, device="cpu", **settings)


class Sb3Policy:
    """A trained SB3 agent as it must be evaluated: behind its frozen normaliser."""

    def __init__(self, model: Any) -> None:
        self._model, self._normalizer = model, model.get_vec_normalize_env()

    def predict(self, observation: Any, **options: Any) -> Any:
        if self._normalizer:
            observation = self._normalizer.normalize_obs(observation)
        return self._model.predict(observation, **options)
