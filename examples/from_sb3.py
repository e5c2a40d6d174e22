"""An SB3 project moves over with its saved agent, which acts as before, trains on, and is exported to ONNX.

Only the imports are new: they said `stable_baselines3`. This needs the `onnx` extra, and SB3 itself only to make the
old files. The commands read those files too, from this folder:

    paceline evaluate old/model.zip --env Pendulum-v1 --allow from_sb3
    paceline convert old/model.zip converted.zip --env Pendulum-v1 --allow from_sb3
    paceline export converted.zip pendulum.onnx --allow from_sb3
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
from torch import Tensor, nn

from paceline import PPO
from paceline.common.callbacks import BaseCallback, EvalCallback
from paceline.common.env_util import make_vec_env
from paceline.common.evaluation import evaluate_policy
from paceline.common.torch_layers import BaseFeaturesExtractor
from paceline.common.vec_env import VecNormalize

OBSERVATIONS = np.float32([[0.6, 0.8, -1.0], [-1.0, 0.0, 4.0]])


class Extractor(BaseFeaturesExtractor):
    """Loading finds it by its name, so it must be defined first."""

    def __init__(self, observation_space: gym.Space, features_dim: int = 32) -> None:
        super().__init__(observation_space, features_dim)
        self.net = nn.Sequential(nn.Linear(observation_space.shape[0], features_dim), nn.Tanh())

    def forward(self, observations: Tensor) -> Tensor:
        return self.net(observations)


class LogTorque(BaseCallback):
    def _on_step(self) -> bool:
        self.logger.record_mean("rollout/torque", np.abs(self.locals["actions"]).mean())
        return True


def train_with_sb3(steps: int) -> np.ndarray:
    """Stands for the old project. Saves its agent and statistics, and gives its actions for `OBSERVATIONS`."""
    import stable_baselines3 as sb3

    env = sb3.common.vec_env.VecNormalize(sb3.common.env_util.make_vec_env("Pendulum-v1", 4), gamma=0.9)
    settings = {"gamma": 0.9, "learning_rate": 1e-3, "n_steps": 256, "n_epochs": 4, "batch_size": 128}
    model = sb3.PPO("MlpPolicy", env, policy_kwargs={"features_extractor_class": Extractor}, seed=0, **settings)
    Path("old").mkdir(exist_ok=True)
    model.learn(steps).save("old/model")
    env.save("old/vecnormalize.pkl")
    return model.predict(env.normalize_obs(OBSERVATIONS), deterministic=True)[0]


def main(steps: int = 100_000, episodes: int = 20) -> None:
    old_actions = train_with_sb3(steps // 20)

    env = VecNormalize.load("old/vecnormalize.pkl", make_vec_env("Pendulum-v1", 4, seed=0))
    model = PPO.load("old/model", env)
    actions, _ = model.predict(env.normalize_obs(OBSERVATIONS), deterministic=True)
    np.testing.assert_allclose(actions, old_actions, atol=1e-5)

    eval_env = VecNormalize.load("old/vecnormalize.pkl", make_vec_env("Pendulum-v1", seed=1))
    eval_env.training = eval_env.norm_reward = False
    print("As SB3 left it: return {:.0f} ± {:.0f}".format(*evaluate_policy(model, eval_env, episodes)))

    evaluation = EvalCallback(eval_env, n_eval_episodes=episodes, eval_freq=steps // 16, best_model_save_path="new")
    model.learn(steps, [LogTorque(), evaluation], reset_num_timesteps=False)
    model.save("new/model")
    env.save("new/vecnormalize.pkl")

    model.policy.export("pendulum.onnx", stats=env)  # so the file takes raw observations
    (exported,) = onnxruntime.InferenceSession("pendulum.onnx").run(["action"], {"observation": OBSERVATIONS})
    actions, _ = model.predict(env.normalize_obs(OBSERVATIONS), deterministic=True)
    np.testing.assert_allclose(exported, actions, atol=1e-5)
    print("Wrote new/model.zip and pendulum.onnx")


if __name__ == "__main__":
    main()
