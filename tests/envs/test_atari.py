import importlib.util

import numpy as np
import pytest

from paceline.envs import make_envs
from paceline.envs.vector import VectorEnvs
from paceline.envs.wrapped import make_atari
from paceline.errors import MissingExtraError
from paceline.experiments.env_plan import EnvPlan

ale_py = pytest.importorskip("ale_py")


def test_the_native_env_and_the_wrappers_show_the_same_frames_and_true_scores():
    native = make_atari("ALE/SpaceInvaders-v5", 2, repeat_action_probability=0.0)
    wrapped = EnvPlan.from_file(native.recipe).make()
    assert (isinstance(native, VectorEnvs), isinstance(wrapped, VectorEnvs)) == (True, False)
    native.reset(0)
    wrapped.reset(0)
    # Each starts with its own count of idle frames, so the wrapped game takes the same by hand.
    native.step(np.zeros(2, np.int64))
    game = wrapped.envs[0].unwrapped
    game.reset()
    for _ in range(native.info(0)["episode_frame_number"]):
        game.step(0)
    rewards = set()
    for step in range(120):
        native.step(np.ones(2, np.int64))
        wrapped.step(np.ones(1, np.int64))
        assert native.reward[0] == wrapped.reward[0]
        assert step < 3 or np.array_equal(native.observation[0], wrapped.observation[0])
        rewards.add(native.reward[0])
    assert max(rewards) > 1


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_no_transition_of_the_native_env_spans_two_games(mode):
    envs = make_envs(ale_py.AtariVectorEnv("pong", 1, noop_max=0, max_num_frames_per_episode=40, autoreset_mode=mode))
    envs.reset(0)
    lengths = [0]
    for _ in range(25):
        ended = envs.step(np.zeros(1, np.int64))
        lengths[-1] += envs.stepped[0]
        if ended:
            assert (envs.truncated[0], envs.terminated[0], envs.next_observation[0, 0].any()) == (True, False, True)
            lengths.append(0)
    assert lengths[0] == lengths[1] >= 9


def test_without_ale_py_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(MissingExtraError, match=r"\[atari\]"):
        make_atari("PongNoFrameskip-v4")
