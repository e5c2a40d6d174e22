"""Callbacks that act at intervals, or at each step."""

import os
from typing import Any

import numpy as np

from paceline.common.callbacks.base import BaseCallback, EventCallback
from paceline.training.callbacks.progress import Progress
from paceline.training.kinds import Whole
from paceline.training.parts import session_of
from paceline.training.settings import convert


class EveryNTimesteps(EventCallback):
    """Fires when the steps over all envs reach a multiple of `n_steps`."""

    def __init__(self, n_steps: int, callback: Any) -> None:
        super().__init__(callback)
        self.n_steps, self.last_time_trigger = convert("n_steps", n_steps, Whole(1)), 0

    def _init_callback(self) -> None:
        self.last_time_trigger = self.model.num_timesteps

    def _on_step(self) -> bool:
        if self.num_timesteps // self.n_steps == self.last_time_trigger // self.n_steps:
            return True
        self.last_time_trigger = self.num_timesteps
        return self._on_event()


class LogEveryNTimesteps(EveryNTimesteps):
    def __init__(self, n_steps: int) -> None:
        super().__init__(n_steps, None)

    def _on_event(self) -> bool:
        self.model.dump_logs()
        return True


class CheckpointCallback(BaseCallback):
    """Writes `<name_prefix>_<timesteps>_steps.zip`, and if asked the replay and the VecNormalize beside it."""

    def __init__(
        self,
        save_freq: int,
        save_path: str | os.PathLike[str],
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = False,
        save_vecnormalize: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.save_freq = convert("save_freq", save_freq, Whole(1))
        self.save_path, self.name_prefix = save_path, name_prefix
        self.save_replay_buffer, self.save_vecnormalize = save_replay_buffer, save_vecnormalize

    def _init_callback(self) -> None:
        os.makedirs(self.save_path, exist_ok=True)

    def _checkpoint_path(self, checkpoint_type: str = "", extension: str = "") -> str:
        name = f"{self.name_prefix}_{checkpoint_type}{self.num_timesteps}_steps.{extension}"
        return os.path.join(self._anchored(self.save_path), name)

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq:
            return True
        self.model.save(path := self._checkpoint_path(extension="zip"))
        self._say(f"Saved {path}", verbosity=2)
        if self.save_replay_buffer and hasattr(self.model, "save_replay_buffer"):
            self.model.save_replay_buffer(self._checkpoint_path("replay_buffer_", "pkl"))
        if self.save_vecnormalize and (normalizer := self.model.get_vec_normalize_env()) is not None:
            normalizer.save(self._checkpoint_path("vecnormalize_", "pkl"))
        return True


class StopTrainingOnMaxEpisodes(BaseCallback):
    """Stops after `max_episodes` times the number of envs."""

    def __init__(self, max_episodes: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_episodes, self.n_episodes = max_episodes, 0

    def _on_step(self) -> bool:
        dones = self.locals["dones"]
        self.n_episodes += int(np.count_nonzero(dones))
        if self.n_episodes < self.max_episodes * len(dones):
            return True
        return self._conclude(f"{self.n_episodes} episodes have ended, at {self.num_timesteps:,} steps")


class ProgressBarCallback(BaseCallback):
    """What `learn(progress_bar=True)` shows."""

    def __init__(self) -> None:
        super().__init__()
        self._progress = Progress()

    def _on_training_start(self) -> None:
        self._progress.on_training_start(self.model)
        session_of(self.model).ending.callback(self._progress.on_training_end, self.model)

    def _on_step(self) -> bool:
        self._progress.on_update_end(self.model)
        return True
