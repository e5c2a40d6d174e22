"""Our VecEnvs against SB3's, and both under an agent."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import atari_wrappers as sb3_atari
from stable_baselines3.common import monitor as sb3_monitor
from stable_baselines3.common import vec_env as sb3

import paceline
from paceline import DQN, PPO, Sampler, evaluate
from paceline.common import atari_wrappers, monitor
from paceline.common import vec_env as ours
from paceline.common.callbacks import EvalCallback
from paceline.common.env_util import make_vec_env
from paceline.common.envs import InvalidActionEnvDiscrete
from paceline.common.evaluation import evaluate_policy
from paceline.envs import make_envs
from paceline.envs.serial import SerialEnvs
from paceline.errors import SpaceError
from paceline.spaces import Layout
from tests.probes import Counter, Sampled, Steady, small, weights

BOTH = pytest.mark.parametrize("lib", [ours, sb3], ids=["ours", "sb3"])
MONITORS = {ours: monitor.Monitor, sb3: sb3_monitor.Monitor}


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Seeded(Sampled):
    def __init__(self, space, length):
        super().__init__(eval(space), spaces.Discrete(3), length)
        self.observation_space.seed(length)


SPACES = {
    "spaces.Box(-5, 5, (2,))": ["stack", "normalize", "monitor"],
    "spaces.Box(-5, 5, (2, 3), np.float64)": ["stack", "stack first", "normalize"],
    "image(4, 5, 1)": ["stack", "transpose", "monitor"],
    "image(2, 5, 5)": ["stack", "normalize"],
    "spaces.Dict(a=image(9, 9, 1), b=spaces.Box(0, 1, (2,)))": ["stack", "transpose", "normalize", "extract"],
}
WRAPPERS = {
    "stack": lambda lib, env: lib.VecFrameStack(env, 3),
    "stack first": lambda lib, env: lib.VecFrameStack(env, 2, "first"),
    "normalize": lambda lib, env: lib.VecNormalize(env, clip_obs=1.5, clip_reward=2, gamma=0.9),
    "transpose": lambda lib, env: lib.VecTransposeImage(env),
    "extract": lambda lib, env: lib.VecExtractDictObs(env, "b"),
    "monitor": lambda lib, env: lib.VecMonitor(env),
}


@settings(max_examples=25)
@given(st.sampled_from(list(SPACES)), st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_any_stack_of_wrappers_steps_as_sb3s(space, data, lengths):
    names = [name for name in SPACES[space] if data.draw(st.booleans())]
    pair = []
    for lib in (ours, sb3):
        env = lib.DummyVecEnv([lambda length=length: Seeded(space, length) for length in lengths])
        for name in names:
            env = WRAPPERS[name](lib, env)
        pair.append(env)
    assert pair[0].observation_space == pair[1].observation_space
    flatten = Layout(pair[0].observation_space, "observation").flatten

    def assert_same(first, second):
        for a, b in zip(flatten(first), flatten(second), strict=True):
            assert a.dtype == b.dtype
            np.testing.assert_allclose(a, b, atol=1e-4)

    assert_same(*(env.reset() for env in pair))
    for step in range(6):
        mine, theirs = (env.step(np.full(len(lengths), step % 3)) for env in pair)
        assert_same(mine[0], theirs[0])
        np.testing.assert_allclose(mine[1:3], theirs[1:3], atol=1e-5)
        for a, b in zip(mine[3], theirs[3], strict=True):
            assert (a.keys(), a["TimeLimit.truncated"]) == (b.keys(), b["TimeLimit.truncated"])
            if "terminal_observation" in a:
                assert_same(a["terminal_observation"], b["terminal_observation"])


@BOTH
def test_a_sampler_gets_true_successors_and_end_flags_through_wrappers(lib):
    env = lib.VecFrameStack(lib.VecMonitor(lib.DummyVecEnv([lambda: Counter((2,), reuses_arrays=lib is ours)])), 2)
    Sampler(env, lambda observation: np.zeros(1, int), steps := []).collect(4)
    assert [step.next_observation[0].tolist() for step in steps] == [
        [0, 0, 0, 1],
        [0, 1, 0, 2],
        [1, 0, 1, 1],
        [1, 1, 1, 2],
    ]
    assert [step.observation[0].tolist() for step in steps][2] == [0, 0, 1, 0]
    assert [(step.terminated[0], step.truncated[0]) for step in steps] == [(0, 0), (1, 0), (0, 0), (0, 1)]
    assert make_envs(env).frame_stack == 2


def test_a_wrapper_that_forgets_the_final_observation_is_told_once_that_matters():
    class Halved(ours.VecEnvWrapper):
        def reset(self):
            return self.venv.reset()[:, :1]

        def step_wait(self):
            observation, *rest = self.venv.step_wait()
            return observation[:, :1], *rest

    sampler = Sampler(Halved(make_vec_env(Counter), spaces.Box(0, 9, (1,))), lambda _: np.zeros(1, int))
    assert sampler.collect(3) == 3
    with pytest.raises(SpaceError, match="terminal_observation"):
        sampler.collect(3)


class Lives(gym.Wrapper):
    """Clips rewards, and ends an episode at every second step, though the game goes on."""

    goes_on = False

    def reset(self, **arguments):
        return (self.observation, {}) if self.goes_on else self.env.reset(**arguments)

    def step(self, action):
        self.observation, _, terminated, truncated, info = self.env.step(action)
        self.goes_on = self.unwrapped.time % 2 == 0 and not truncated
        return self.observation, 1.0, terminated or self.goes_on, truncated, info


@BOTH
@pytest.mark.parametrize("stack", ["lives", "normalize", "monitor above", "monitor below"])
def test_logged_episodes_are_the_envs_own_under_any_wrappers(lib, stack):
    def game():
        env = Steady(spaces.Discrete(2), (5.0,), length=10)
        return Lives(MONITORS[lib](env)) if stack == "lives" else env

    env = lib.DummyVecEnv([game])
    env = lib.VecNormalize(lib.VecMonitor(env) if stack == "monitor below" else env)
    env = lib.VecMonitor(env) if stack == "monitor above" else env
    agent = small(PPO, env, n_steps=20, n_epochs=1, engine="eager").learn(20)
    assert [(each["r"], each["l"]) for each in agent.ep_info_buffer] == [(50, 10)] * 2
    assert evaluate(agent, env, 2).returns.tolist() == [50, 50]
    assert evaluate_policy(agent, env, 2, return_episode_rewards=True) == ([50, 50], [10, 10])


def test_evaluation_ends_whatever_the_env_and_its_monitor_do():
    class Ends(gym.Wrapper):
        def step(self, action):
            observation, reward, *_ = self.env.step(action)
            return observation, reward, True, False, {}

    def endless():
        return Steady(spaces.Discrete(2), length=-1)

    agent = small(PPO, endless(), engine="eager")
    with pytest.warns(UserWarning, match="2 of the 2 episodes were ended at 7 steps"):
        assert evaluate_policy(agent, endless(), 2, max_episode_steps=7) == (7, 0)
    assert evaluate_policy(agent, make_vec_env(endless, wrapper_class=Ends), 2) == (1, 0)
    with pytest.warns(UserWarning, match="as ClipReward changed them"):
        evaluate_policy(agent, gym.wrappers.ClipReward(Steady(spaces.Discrete(2)), 0, 0.5), 1)


@BOTH
def test_replay_under_vecnormalize_is_raw_and_is_normalised_when_drawn(lib):
    env = lib.VecNormalize(lib.DummyVecEnv([Counter]), clip_obs=1 if lib is ours else 10)
    agent, batches = small(DQN, env, learning_starts=11, engine="eager"), []
    agent.update = lambda batch: batches.append(batch.map(torch.clone))
    replay = agent.learn(12).replay_buffer
    assert replay.observations[:12, 0].tolist() == [[t // 3, t % 3] for t in range(12)]
    np.testing.assert_allclose(replay.next_observations[:12, 0], [[t // 3, t % 3 + 1] for t in range(12)], atol=1e-5)
    assert replay.rewards[:12, 0].tolist() == [1, 2, 3] * 4
    (batch,) = batches
    for name, raw in {"observation": replay.observations, "next_observation": replay.next_observations}.items():
        np.testing.assert_allclose(getattr(batch, name), env.normalize_obs(raw[batch.index, 0]), atol=1e-6)
    np.testing.assert_allclose(batch.reward, env.normalize_reward(replay.rewards[batch.index, 0]))


@BOTH
def test_statistics_come_back_from_either_file(lib, tmp_path):
    def make(lib):
        return lib.DummyVecEnv([lambda: Seeded(list(SPACES)[-1], 3)])

    env = lib.VecNormalize(make(lib), norm_obs_keys=["b"], clip_obs=3, gamma=0.5)
    env.reset()
    observation = [env.step([1])[0] for _ in range(4)][-1]
    env.save(tmp_path / "statistics.pkl")
    loaded = ours.VecNormalize.load(tmp_path / "statistics.pkl", make(ours))
    assert (loaded.clip_obs, loaded.gamma, loaded.ret_rms.var) == (3, 0.5, env.ret_rms.var)
    assert np.allclose(loaded.normalize_obs(env.get_original_obs())["b"], observation["b"])
    assert (tmp_path / "statistics.pkl").read_bytes().startswith(b"PK") == (lib is ours)


def test_a_plain_dummy_vec_env_is_stepped_directly_and_resumes_exactly(tmp_path):
    def make(env):
        return small(PPO, env, n_steps=8, n_epochs=1, engine="eager")

    whole = make(make_vec_env("CartPole-v1", 2)).learn(32)
    assert isinstance(whole.envs, SerialEnvs)
    assert torch.equal(weights(whole), weights(make(make_envs("CartPole-v1", 2)).learn(32)))
    make(make_vec_env("CartPole-v1", 2)).learn(16, out=tmp_path)
    assert torch.equal(weights(whole), weights(paceline.resume(tmp_path, total_timesteps=32)))


@pytest.mark.parametrize("make", [lambda: Counter((5,)), lambda: make_vec_env(lambda: Counter((5,)))])
def test_evaluating_on_the_training_env_cuts_the_open_episode(make):
    env, dones = make(), []
    evaluation = EvalCallback(env, eval_freq=3, n_eval_episodes=1, verbose=0)
    agent = small(DQN, env, engine="eager").learn(8, [evaluation, lambda step, _: dones.extend(step["dones"])])
    assert dones == [False] * 8
    replay = agent.replay_buffer
    assert (replay.next_observations[:8, 0] - replay.observations[:8, 0]).tolist() == [[0, 1]] * 8
    assert replay.timeouts[:8, 0].tolist() == [0, 0, 1, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(("lib", "cls"), [(ours, ours.DummyVecEnv), (sb3, sb3.DummyVecEnv), (ours, ours.SubprocVecEnv)])
def test_masks_come_through_wrappers(lib, cls):
    class Cue(gym.Env):
        observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(5)

        def reset(self, *, seed=None, options=None):
            self.cue = 0
            return np.zeros(1, np.float32), {}

        def step(self, action):
            reward, self.cue = float(action == self.cue), self.cue + 1
            return np.full(1, self.cue, np.float32), reward, False, self.cue == 4, {}

        def action_masks(self):
            return np.arange(5) == self.cue

    env = lib.VecNormalize(lib.VecFrameStack(cls([Cue]), 2))
    agent = small(PPO, env, n_steps=8, n_epochs=1, use_masking=True, engine="eager").learn(8)
    assert [each["r"] for each in agent.ep_info_buffer] == [4, 4]
    if lib is ours:
        assert agent.envs.final_action_mask(0).tolist() == [0, 0, 0, 0, 1]
    env.close()


def test_a_toy_env_masks_only_wrong_choices():
    env = InvalidActionEnvDiscrete(6, n_invalid_actions=4)
    for _ in range(20):
        state = env.step(0)[0]
        assert (sum(env.action_masks()), env.action_masks()[state]) == (2, True)


def test_atari_preprocessing_is_sb3s():
    gym.register_envs(pytest.importorskip("ale_py"))
    pair = [lib.AtariWrapper(gym.make("BreakoutNoFrameskip-v4")) for lib in (atari_wrappers, sb3_atari)]
    assert np.array_equal(*(env.reset(seed=1)[0] for env in pair))
    lives = 0
    for step in range(120):
        mine, theirs = (env.step(3 if step % 50 < 25 else 1) for env in pair)
        assert np.array_equal(mine[0], theirs[0])
        assert mine[1:4] == theirs[1:4]
        if mine[2]:
            lives += 1
            assert np.array_equal(*(env.reset()[0] for env in pair))
    assert lives


def test_envs_are_drawn_side_by_side_and_in_a_window(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = make_vec_env("CartPole-v1", 3)
    env.reset()
    assert np.array_equal(env.render(), sb3.base_vec_env.tile_images(env.get_images()))
    assert env.render("human") is None
    pygame = pytest.importorskip("pygame")
    assert np.array_equal(pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1), env.render())
    env.close()
    with pytest.warns(UserWarning, match="Pass render_mode="):
        make_vec_env(Counter).render()


@pytest.mark.parametrize("order", [None, "first", "last"])
@pytest.mark.parametrize("space", [spaces.Box(0, 255, (1, 5, 6), np.uint8), spaces.Box(-1, 1, (2, 3))])
def test_stacked_observations_have_sb3s_members(space, order):
    def members(lib):
        stacks = lib.StackedObservations(2, 3, spaces.Dict(a=space), order).sub_stacked_observations["a"]
        stacks.reset(np.ones((2, *space.shape), space.dtype))
        stacks.stacked_obs = stacks.stacked_obs * 2
        stacks.update(np.zeros((2, *space.shape), space.dtype), np.zeros(2, bool), [{}, {}])
        form = stacks.channels_first, stacks.stack_dimension, stacks.stacked_shape, stacks.repeat_axis
        return form, stacks.compute_stacking(4, space, order), stacks.observation_space, stacks.stacked_obs.tolist()

    assert members(ours) == members(sb3)
