"""The preprocessing of Mnih et al. (2015), as SB3 splits it into wrappers."""

from typing import Any

import gymnasium as gym
import numpy as np

from paceline.errors import EnvError, MissingExtraError, SettingError

_NOOP, _FIRE, _AFTER_FIRE = 0, 1, 2


def _require_action(env: Any, action: int, meaning: str) -> None:
    if env.unwrapped.get_action_meanings()[action] != meaning:
        raise EnvError(f"This wrapper needs a game whose action {action} is {meaning}.")


class StickyActionEnv(gym.Wrapper):
    """With this probability the last action is repeated in place of the new one (Machado et al. 2018)."""

    def __init__(self, env: gym.Env, action_repeat_probability: float) -> None:
        super().__init__(env)
        _require_action(env, _NOOP, "NOOP")
        self.action_repeat_probability, self._held = action_repeat_probability, _NOOP

    def reset(self, **arguments: Any) -> Any:
        self._held = _NOOP
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        self._held = self._held if self.np_random.random() < self.action_repeat_probability else action
        return self.env.step(self._held)


class _Opening(gym.Wrapper):
    """Starts each episode with some actions of its own."""

    def _opening(self) -> list[int]:
        raise NotImplementedError

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        for action in self._opening():
            observation, _, terminated, truncated, info = self.env.step(action)
            if terminated or truncated:
                observation, info = self.env.reset(**arguments)
        return observation, info


class NoopResetEnv(_Opening):
    def __init__(self, env: gym.Env, noop_max: int = 30) -> None:
        super().__init__(env)
        _require_action(env, _NOOP, "NOOP")
        self.noop_max = noop_max
        self.override_num_noops: int | None = None

    def _opening(self) -> list[int]:
        return [_NOOP] * (self.override_num_noops or int(self.unwrapped.np_random.integers(1, self.noop_max + 1)))


class FireResetEnv(_Opening):
    """For games that wait for FIRE."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        _require_action(env, _FIRE, "FIRE")

    def _opening(self) -> list[int]:
        return [_FIRE, _AFTER_FIRE]


class EpisodicLifeEnv(gym.Wrapper):
    """A lost life ends the episode, and the reset that follows it goes on with the game."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.lives, self.was_real_done, self._game_goes_on = 0, True, False

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        before, self.lives = self.lives, self.unwrapped.ale.lives()  # type: ignore[attr-defined]
        self.was_real_done = terminated or truncated
        # With no lives left, some games run on for a few frames before they end by themselves.
        lost_one = 0 < self.lives < before
        self._game_goes_on = lost_one and not self.was_real_done
        return observation, reward, terminated or lost_one, truncated, info

    def reset(self, **arguments: Any) -> Any:
        goes_on, self._game_goes_on = self._game_goes_on and arguments.get("seed") is None, False
        if goes_on:
            observation, _, terminated, truncated, info = self.env.step(_NOOP)
        if not goes_on or terminated or truncated:
            observation, info = self.env.reset(**arguments)
        self.lives = self.unwrapped.ale.lives()  # type: ignore[attr-defined]
        return observation, info


class MaxAndSkipEnv(gym.Wrapper):
    """Repeats each action `skip` times, and shows the brighter of the last two frames at each pixel."""

    def __init__(self, env: gym.Env, skip: int = 4) -> None:
        if skip < 1:
            raise SettingError(f"skip must be at least 1, not {skip}.")
        super().__init__(env)
        self._skip = skip

    def step(self, action: Any) -> Any:
        total, frames = 0.0, []
        for left in reversed(range(self._skip)):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            frames.append(np.array(observation) if left == 1 else observation)  # the game may reuse its array
            if terminated or truncated:
                break
        before = frames[-2] if len(frames) > 1 else observation
        return np.maximum(before, observation), total, terminated, truncated, info


class ClipRewardEnv(gym.RewardWrapper):
    def reward(self, reward: Any) -> float:
        return float(np.sign(reward))


class WarpFrame(gym.ObservationWrapper):
    """Grey, and shrunk to [height, width, 1]."""

    def __init__(self, env: gym.Env, width: int = 84, height: int = 84) -> None:
        _opencv()
        super().__init__(env)
        self.width, self.height = width, height
        self.observation_space = gym.spaces.Box(0, 255, (height, width, 1), env.observation_space.dtype)  # type: ignore[arg-type]

    def observation(self, observation: np.ndarray) -> np.ndarray:
        cv2 = _opencv()
        grey = cv2.cvtColor(observation, cv2.COLOR_RGB2GRAY)
        return cv2.resize(grey, (self.width, self.height), interpolation=cv2.INTER_AREA)[..., None]


def _opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise MissingExtraError("WarpFrame", "atari") from error
    return cv2


class AtariWrapper(gym.Wrapper):
    """All of the above. The game itself should skip no frames."""

    def __init__(
        self,
        env: gym.Env,
        noop_max: int = 30,
        frame_skip: int = 4,
        screen_size: int = 84,
        terminal_on_life_loss: bool = True,
        clip_reward: bool = True,
        action_repeat_probability: float = 0.0,
    ) -> None:
        if action_repeat_probability > 0:
            env = StickyActionEnv(env, action_repeat_probability)
        if noop_max > 0:
            env = NoopResetEnv(env, noop_max)
        if frame_skip > 1:
            env = MaxAndSkipEnv(env, frame_skip)
        if terminal_on_life_loss:
            env = EpisodicLifeEnv(env)
        if "FIRE" in env.unwrapped.get_action_meanings():  # type: ignore[attr-defined]
            env = FireResetEnv(env)
        env = WarpFrame(env, screen_size, screen_size)
        if clip_reward:
            env = ClipRewardEnv(env)
        super().__init__(env)
