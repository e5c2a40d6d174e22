import sys

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.envs import make_envs, wrappers, wrapping
from paceline.envs.wrapped import make_wrapped
from paceline.errors import EnvError, SettingError
from paceline.experiments.env_plan import EnvPlan
from paceline.policies import recipes
from paceline.spaces import is_image


class AddsOffset(gym.ObservationWrapper):
    def __init__(self, env, offset=0.0):
        super().__init__(env)
        self.offset = offset

    def observation(self, observation):
        return observation + np.float32(self.offset)


class Pictures(gym.Env):
    action_space = gym.spaces.Discrete(1)

    def __init__(self, shape):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8, seed=0)

    def reset(self, *, seed=None, options=None):
        self.shown = [self.observation_space.sample()]
        return self.shown[-1], {}

    def step(self, action):
        self.shown.append(self.observation_space.sample())
        return self.shown[-1], 1.0, len(self.shown) > 5, False, {}


def observations(envs, steps=5):
    envs.reset(0)
    return [(envs.step(np.ones(envs.num_envs, np.int64)), envs.observation.copy())[1] for _ in range(steps)]


def test_the_recipe_makes_the_same_env_again():
    named = [{AddsOffset: {"offset": 2.0}}, "gymnasium.wrappers.TimeAwareObservation"]
    envs = make_wrapped("CartPole-v1", 2, named, frame_stack=3, max_episode_steps=4)
    again = EnvPlan.from_file(recipes.encode(envs.recipe), n_envs=2).make()
    first = observations(envs)
    assert np.array_equal(first, observations(again))
    assert first[2][0, :, 4].tolist() == [1, 2, 3]
    assert np.allclose(first[0][0, -1, :4], observations(make_envs("CartPole-v1"))[0][0] + 2)


def test_an_env_with_a_wrapper_added_by_hand_has_no_recipe():
    named = wrapping.read("TimeAwareObservation")
    assert make_envs(AddsOffset(wrapping.wrap(gym.make("CartPole-v1"), named))).recipe is None
    assert make_envs(wrapping.wrap(AddsOffset(gym.make("CartPole-v1")), named)).recipe is None


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("TimeAwareObservaton", "Did you mean 'TimeAwareObservation'"),
        ({"TimeAwareObservation": {"flaten": True}}, "Did you mean 'flatten'"),
        ({"TimeLimit": None, "max_episode_steps": 5}, "indent the arguments"),
        ("TimeLimit", "max_episode_steps"),
        ({"FilterObservation": {"filter_keys": ["a"]}}, "only usable with"),
        ("NormalizeObservation", "normalize=true"),
        ({"RecordVideo": {"video_folder": "x"}}, "--record-every"),
        ({"paceline.reporting.recording.wrapper.RecordEpisodes": {"folder": "x"}}, "There is no wrapper"),
        ({"AtariPreprocessing": {"terminal_on_life_loss": True}}, "one life's score"),
        ("this.Wrapper", "--allow this"),
        (["FlattenObservation"] * 51, "more than 50"),
    ],
)
def test_a_wrong_wrapper_is_explained_and_nothing_is_imported(wrapper, message):
    with pytest.raises((SettingError, EnvError), match=message):
        make_wrapped("CartPole-v1", env_wrapper=wrapper)
    assert "this" not in sys.modules


@pytest.mark.parametrize(("env_id", "hidden"), [("CartPole-v1", [1, 3]), ("Pendulum-v1", [2])])
def test_only_the_velocities_are_hidden(env_id, hidden):
    envs = make_wrapped(env_id.replace("-v", "NoVel-v"))
    masked, plain = envs.envs[0], gym.make(env_id)
    seen, expected = masked.reset(seed=0)[0], plain.reset(seed=0)[0]
    expected[hidden] = 0
    assert (seen.tolist(), seen.dtype) == (expected.tolist(), np.float32)
    assert masked.spec.max_episode_steps == plain.spec.max_episode_steps
    assert envs.recipe == {"id": masked.spec.id, "kwargs": {}}


@given(st.sampled_from([1, 3]), st.booleans(), st.integers(2, 3), st.integers(0, 4))
def test_a_stack_of_images_is_an_image_of_the_last_frames(channels, channels_last, depth, steps):
    inner = Pictures((10, 11, channels) if channels_last else (channels, 10, 11))
    env = wrappers.stack_frames(inner, depth)
    stack = [env.reset()[0], *(env.step(0)[0] for _ in range(steps))][-1]
    frames = [frame.transpose(2, 0, 1) if channels_last else frame for frame in inner.shown]
    assert np.array_equal(stack, np.concatenate(([0 * frames[0]] * depth + frames)[-depth:]))
    assert is_image(env.observation_space)
    assert stack in env.observation_space


def test_sb3_contribs_time_feature_is_known_by_its_full_name():
    envs = make_wrapped("CartPole-v1", env_wrapper="sb3_contrib.common.wrappers.TimeFeatureWrapper")
    assert observations(envs)[-1][0, -1] == np.float32(1 - 5 / 500)


def test_skipped_frames_pay_and_stop_at_the_end():
    env = wrappers.FrameSkip(Pictures((1, 2, 2)), 3)
    env.reset()
    assert [env.step(0)[1:3] for _ in range(2)] == [(3, False), (2, True)]
