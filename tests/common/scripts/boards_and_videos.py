"""Numbers, text, pictures and settings in TensorBoard, its writer by hand, and videos."""

import os

import av
import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure as Canvas
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback, LogEveryNTimesteps, ProgressBarCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Figure, HParam, Image, TensorBoardOutputFormat, Video
from stable_baselines3.common.vec_env import DummyVecEnv, VecVideoRecorder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TEXT_FORMATS = ("stdout", "log", "json", "csv")


def cartpole():
    return gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3)


class Board(BaseCallback):
    def _on_training_start(self):
        self.board = next(each for each in self.logger.output_formats if isinstance(each, TensorBoardOutputFormat))
        settings = {"algorithm": type(self.model).__name__, "rate": self.model.learning_rate}
        self.logger.record("hparams", HParam(settings, {"rollout/ep_len_mean": 0}), exclude=TEXT_FORMATS)

    def _on_step(self):
        self.logger.record("mine/number", np.float32(self.n_calls))
        self.board.writer.add_text("direct", "by hand", self.num_timesteps)
        return True

    def _on_training_end(self):
        env, frames = cartpole(), []
        evaluate_policy(self.model, env, 1, callback=lambda *_: frames.append(env.render()[::10, ::10]), warn=False)
        clip = torch.from_numpy(np.array([frames])).permute(0, 1, 4, 2, 3)
        self.logger.record("mine/video", Video(clip, fps=10), exclude=TEXT_FORMATS)
        self.logger.record("mine/image", Image(frames[0], "HWC"), exclude=TEXT_FORMATS)
        self.logger.record("mine/figure", Figure(Canvas((1, 1)), close=True), exclude=TEXT_FORMATS)
        self.logger.record("mine/spread", torch.arange(9.0), exclude=TEXT_FORMATS)


model = A2C("MlpPolicy", cartpole(), tensorboard_log="boards", verbose=1)
model.learn(10, [Board(), LogEveryNTimesteps(4), ProgressBarCallback()], log_interval=None, tb_log_name="first")
model.logger.dump(model.num_timesteps)
model.learn(5, tb_log_name="first", reset_num_timesteps=False)
model.learn(5, tb_log_name="first", progress_bar=True)
events = EventAccumulator("boards/first_1").Reload()
assert sorted(os.listdir("boards")) == ["first_1", "first_2"]
assert [(event.step, event.value) for event in events.Scalars("mine/number")] == [(4, 4), (8, 8), (10, 10)]
assert set(events.Tags()["images"]) == {"mine/video", "mine/image", "mine/figure"}
assert events.Images("mine/video")[0].encoded_image_string.startswith(b"GIF")
assert events.Tags()["histograms"] == ["mine/spread"] and "direct/text_summary" in events.Tags()["tensors"]
assert events.PluginTagToContent("hparams")

env = VecVideoRecorder(DummyVecEnv([cartpole] * 2), "videos", lambda step: step % 4 == 0, 2, name_prefix="random")
env.reset()
for _ in range(5):
    env.step([env.action_space.sample()] * 2)
env.close()
assert sorted(os.listdir("videos")) == ["random-step-0-to-step-2.mp4", "random-step-4-to-step-6.mp4"]
with av.open("videos/random-step-0-to-step-2.mp4") as video:
    assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(800, 600)] * 3
