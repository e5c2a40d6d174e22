"""wandb's callback, offline, with histograms of the weights and of the gradients."""

import wandb
from stable_baselines3 import PPO
from wandb.integration.sb3 import WandbCallback

# Its monitor of the machine may ask a cloud's metadata server, even offline.
nothing_of_the_machine = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
with wandb.init(mode="offline", sync_tensorboard=True, settings=nothing_of_the_machine) as run:
    model = PPO("MlpPolicy", "CartPole-v1", tensorboard_log="logs", seed=0)
    model.learn(20_000, WandbCallback(gradient_save_freq=100, model_save_path="models"))
    kinds = [key.partition("/")[0] for key in run.summary.keys()]  # noqa: SIM118 (it is no dict)

assert "gradients" in kinds
assert "parameters" in kinds
assert PPO.load("models/model.zip").num_timesteps == model.num_timesteps
print(f"result: {kinds.count('gradients')} + {kinds.count('parameters')} histograms")
