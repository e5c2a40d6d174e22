"""The wrapper that records every Mth episode."""

import math
import numbers
import os
import weakref
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from paceline.errors import FileError, SettingError
from paceline.reporting.recording import sources
from paceline.reporting.recording.folder import Index, create, highest_number
from paceline.reporting.recording.ttyrec import TtyrecWriter
from paceline.reporting.recording.video import VideoWriter, import_av


class RecordEpisodes(gym.Wrapper):
    """Records episodes 0, `every`, 2 * `every` and so on into `folder`, and leaves the others alone.

    Args:
        format: "mp4" or "gif" for pixels, "ttyrec" or "ttyrec.bz2" for text. By default "mp4" or "ttyrec".
        one_file: Keep one file open for all of this wrapper's episodes.
        env_index: With `n_envs`, this env's place in a batch. It numbers its episodes `env_index`,
            `env_index + n_envs` and so on, so the batch needs no shared counter.
        fps: By default the env's `render_fps`, or 30.
        lazy: Leave the folder alone until the first reset, since it may be refused or emptied before then.
    """

    def __init__(
        self,
        env: gym.Env,
        folder: str | os.PathLike[str],
        every: int = 1,
        *,
        format: str | None = None,
        one_file: bool = False,
        env_index: int = 0,
        n_envs: int = 1,
        fps: float | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(env)
        self._every, self._n_envs = _whole("every", every, 1), _whole("n_envs", n_envs, 1)
        self._env_index = _whole("env_index", env_index, 0)
        if env_index >= n_envs:
            raise SettingError(f"env_index must be less than n_envs, which is {n_envs}, not {env_index}.")
        if fps is not None and not (isinstance(fps, numbers.Real) and 0.01 <= fps <= 1000):
            raise SettingError(f"fps must be a number from 0.01 to 1000, not {fps!r}.")
        self._fps = float(fps or sources.frame_rate(env))
        self._source = sources.source_of(env, sources.sources_for(format))
        self._format = format or ("mp4" if self._source == sources.PIXELS else "ttyrec")
        if self._format in sources.VIDEO_FORMATS:
            import_av()

        self._folder = Path(folder).absolute()  # some envs change the working directory
        self._index = Index(self._folder) if one_file else None
        self._highest_listed = -1
        self._writer: TtyrecWriter | VideoWriter | None = None
        self._file_name = ""

        self._episodes = 0
        self._restored = self._has_folder = False
        self._first_frame: sources.Frame | None = None
        self._awaiting_step = self._in_episode = self._recording = False
        self._attentive = False  # whether the next step needs more than passing on
        if not lazy:
            self._open_folder()

    def _open_folder(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(
                f"Recordings can't go to {self._folder}: {error.strerror}. Choose another folder."
            ) from error
        self._has_folder = True
        if not self._restored:
            self._episodes = (highest_number(self._folder) - self._env_index) // self._n_envs + 1

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Leaves this wrapper out. It is no part of the task, and a saved model should name the bare env."""
        return self.env.spec

    @property
    def episode_number(self) -> int:
        """The number of the open episode, or else of the next."""
        return self._episodes * self._n_envs + self._env_index

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not self._has_folder:
            self._open_folder()
        self._end_episode()
        # A simple env may take no `options`, or no arguments at all.
        arguments: dict[str, Any] = {"seed": seed, "options": options}
        result = self.env.reset(**{name: value for name, value in arguments.items() if value is not None})
        if self.episode_number % self._every == 0:
            self._first_frame = sources.capture(self.env, self._source, result[0])
        self._awaiting_step = self._attentive = True
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if self._attentive:
            if self._awaiting_step:
                self._begin_episode()
            if self._recording and self._writer:
                self._writer.write(sources.capture(self.env, self._source, result[0]))
        if result[2] or result[3]:
            self._end_episode()
        return result

    def close(self) -> None:
        self._awaiting_step = self._in_episode = self._recording = False  # an open episode stays uncounted
        try:
            self._close_file()
        finally:
            super().close()

    def state_dict(self) -> dict[str, int]:
        """The count as of the start of the open episode, so that playing it again gives it the same number."""
        return {"episodes": self._episodes}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Call it before `reset`. From here on numbers are exact: an episode recorded before gets a second file."""
        episodes = _whole("The recorder's count of episodes", state.get("episodes"), 0)
        was_open = self._awaiting_step or self._in_episode
        self._end_episode()
        self._episodes, self._restored = episodes, True
        self._awaiting_step = self._attentive = was_open  # too late to record it, but it counts if it goes on

    def _begin_episode(self) -> None:
        frame, self._first_frame = self._first_frame, None
        self._awaiting_step = self._attentive = False
        self._in_episode = True
        if frame is None:
            return
        while not (writer := self._claim_number()):  # another wrapper has it: on to the next that is ours and due
            self._episodes += self._every // math.gcd(self._every, self._n_envs)
        self._recording = self._attentive = True
        writer.write(frame)

    def _claim_number(self) -> TtyrecWriter | VideoWriter | None:
        number = self.episode_number
        if self._index is None:
            try:
                return self._open_file("episode", retake=self._restored)
            except FileExistsError:
                return None
        with self._index.lock():
            ours = [each for each in self._index.new_numbers() if each % self._n_envs == self._env_index]
            self._highest_listed = max([self._highest_listed, *ours])
            if number <= self._highest_listed and not self._restored:
                return None
            writer = self._writer or self._open_file("episodes", retake=True)
            self._index.add(number, self._file_name, writer.seconds)
        return writer

    def _open_file(self, stem: str, retake: bool) -> TtyrecWriter | VideoWriter:
        file = create(self._folder, stem, self.episode_number, self._format, retake)
        self._file_name = Path(file.name).name
        if self._format in sources.VIDEO_FORMATS:
            self._writer = VideoWriter(file, self._fps, self._format)
        else:
            self._writer = TtyrecWriter(file, self._fps, compress=self._format.endswith(".bz2"))
        # The file is finished even if nobody closes the env.
        self._close_writer = weakref.finalize(self, self._writer.close)
        return self._writer

    def _end_episode(self) -> None:
        self._episodes += self._in_episode
        recorded, self._first_frame = self._recording, None
        self._awaiting_step = self._in_episode = self._recording = self._attentive = False
        if self._index is None:
            self._close_file()
        elif recorded and self._writer:
            self._writer.end_episode()

    def _close_file(self) -> None:
        if self._writer:
            self._writer = None
            self._close_writer()


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
