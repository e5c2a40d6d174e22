"""Stretches of a VecEnv's steps as MP4 files."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.common.vec_env.base import VecEnvStepReturn, VecEnvWrapper
from paceline.errors import EnvError
from paceline.reporting.recording.video import VideoWriter, import_av
from paceline.spaces import Tree


class VecVideoRecorder(VecEnvWrapper):
    """Records `video_length` steps of all envs side by side, from each step number that the trigger accepts."""

    def __init__(
        self,
        venv: Any,
        video_folder: str | os.PathLike[str],
        record_video_trigger: Callable[[int], bool],
        video_length: int = 200,
        name_prefix: str = "rl-video",
    ) -> None:
        super().__init__(venv)
        import_av()
        if self.render_mode != "rgb_array":
            raise EnvError(f"Recording needs envs made with render_mode='rgb_array', not {self.render_mode!r}.")
        self.env, self.video_folder, self.name_prefix = venv, os.path.abspath(video_folder), name_prefix
        self.record_video_trigger, self.video_length, self.step_id = record_video_trigger, video_length, 0
        self.frames_per_sec = self.unwrapped.metadata.get("render_fps", 30)
        self.recording = False
        os.makedirs(self.video_folder, exist_ok=True)

    def reset(self) -> Tree:
        observation = self.venv.reset()
        if self.record_video_trigger(self.step_id):
            self._start()
        return observation

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self.step_id += 1
        if self.recording:
            self._video.write(self.venv.render())
            if self.step_id >= self._last_step:
                self._stop()
        elif self.record_video_trigger(self.step_id):
            self._start()
        return result

    def _start(self) -> None:
        self._stop()
        self._last_step = self.step_id + self.video_length
        self.video_name = f"{self.name_prefix}-step-{self.step_id}-to-step-{self._last_step}.mp4"
        self.video_path = os.path.join(self.video_folder, self.video_name)
        Path(self.video_path).parent.mkdir(parents=True, exist_ok=True)  # an id such as ALE/Pong-v5 in the prefix
        self._video = VideoWriter(Path(self.video_path).open("wb"), self.frames_per_sec, "mp4")  # noqa: SIM115
        self._close_video, self.recording = weakref.finalize(self, self._video.close), True
        self._video.write(self.venv.render())

    def _stop(self) -> None:
        if self.recording:
            self.recording = False
            self._close_video()

    def close(self) -> None:
        self._stop()
        super().close()
