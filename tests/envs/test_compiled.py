"""Compiled envs, against Gymnasium's `SyncVectorEnv` and against the same agent in Python."""

import collections
import random
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import paceline
from paceline import DQN, PPO, PacelineError, compile_env
from paceline.common.env_util import make_vec_env
from paceline.common.vec_env import VecNormalize
from paceline.errors import SpaceError
from paceline.translator.program import LIBRARY

BONUS = 0.0


class Walk(gym.Env):
    observation_space, action_space = spaces.Box(-99, 99, (1,)), spaces.Discrete(3)
    length = 7

    def __init__(self):
        self.settings, self.history = {"stride": 1.0}, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(), 0
        return np.float32([self.x]), {}

    def move(self, action):
        return (action - 1) * self.settings["stride"]

    def step(self, action):
        self.x, self.t = self.x + self.move(action), self.t + 1
        self.history.append(self.x)
        return np.float32([self.x]), self.x + BONUS, False, self.t >= self.length, {}

    def set_stride(self, stride):
        self.settings["stride"] = stride


class Depot(gym.Env):
    """Nested spaces, masks, infos of many kinds, and every source of random numbers."""

    observation_space = spaces.Dict(queue=spaces.Box(0, 99, (3,)), at=spaces.Tuple([spaces.Discrete(4, start=1)] * 2))
    action_space = spaces.Dict(load=spaces.Discrete(3), speed=spaces.Box(0, 1, (1,)))

    def __init__(self):
        self.old, self.info = np.random.RandomState(1), {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.queue, self.day = collections.deque([0, 0, 0], maxlen=3), 0
        self.info.clear()
        self.info["cost"] = 1
        return self._observe(), self.info

    def _observe(self):
        return {"queue": np.array(self.queue), "at": (self.day % 4 + 1, 2)}

    def action_masks(self):
        return [True, self.day % 2 == 0, self.queue[-1] < 3]

    def step(self, action):
        self.queue.append(self.old.poisson(2) + action["load"])
        self.day += 1
        cost = action["speed"][0] * self.np_random.normal() + np.random.rand() + random.gauss(0, 1)
        self.info.update(cost=cost, mood="busy" if self.day % 2 else None, queue=np.array(self.queue))
        if self.day % 5 == 0:
            self.info["report"] = {"days": [self.day]}
        return self._observe(), -cost, bool(sum(self.queue) > 11), self.day == 9, self.info


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def assert_same(mine, its):
    if isinstance(its, dict):
        assert mine.keys() == its.keys()
        mine, its = [mine[key] for key in its], [*its.values()]
    if isinstance(its, tuple | list) or getattr(its, "dtype", None) == np.dtype(object):
        for one, other in zip(mine, its, strict=True):
            assert_same(one, other)
    else:
        np.testing.assert_array_equal(mine, its)


def play(envs, steps, between=lambda envs, step: None):
    np.random.seed(0), random.seed(0), envs.action_space.seed(0)
    results = [envs.reset(seed=3)]
    for step in range(steps):
        results += [between(envs, step), result := envs.step(envs.action_space.sample())]
        if envs.autoreset_mode is AutoresetMode.DISABLED and (ended := result[2] | result[3]).any():
            results.append(envs.reset(options={"reset_mask": ended}))
    return [*results, np.random.rand(), random.gauss(0, 1)]


def assert_in_lockstep(make, n_envs=3, steps=60, mode=AutoresetMode.NEXT_STEP, **options):
    compiled = compile_env(make, n_envs, autoreset_mode=mode)
    plain = SyncVectorEnv([make] * n_envs, autoreset_mode=mode)
    assert_same(play(compiled, steps, **options), play(plain, steps, **options))
    return compiled


@pytest.mark.parametrize("name", ["Pendulum-v1", "Blackjack-v1"])
def test_gymnasiums_own_source_gives_the_same_bits(name):
    assert not assert_in_lockstep(lambda: gym.make(name), steps=220)._seats._escapes


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.thinned(2)
def test_nested_spaces_infos_and_generators_in_each_autoreset_mode(mode):
    def make():
        env = Depot()
        return env if mode is not AutoresetMode.SAME_STEP else CopiesInfo(env)

    compiled = assert_in_lockstep(make, mode=mode, between=lambda envs, _: envs.call("action_masks"))
    assert not compiled._seats._escapes


class CopiesInfo(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, dict(info)


def test_wrappers_and_actions_of_another_dtype():
    def make():
        env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=9), -1, 1)
        env = gym.wrappers.TransformObservation(env, lambda x: x * scale, env.observation_space)
        return gym.wrappers.FrameStackObservation(gym.wrappers.NormalizeObservation(Doubled(env)), 2)

    scale, actions = 0.5, np.random.default_rng(0).uniform(-1, 1, (30, 2, 1))
    pair = compile_env(make, 2), SyncVectorEnv([make] * 2)
    assert_same(*([envs.reset(seed=0), *map(envs.step, actions)] for envs in pair))


def test_the_live_state_can_be_read_and_changed(monkeypatch):
    def curriculum(envs, step):
        monkeypatch.setitem(globals(), "BONUS", float(step > 20) + step // 30)
        monkeypatch.setattr(Walk, "length", 7 if step < 25 else 3)
        if step == 38:
            monkeypatch.setattr(type(envs.envs[0].unwrapped), "length", 2)
        if step == 5:
            envs.call("set_stride", 2)
        elif step == 10:
            envs.set_attr("x", [0, 1.5, np.float32(2)])
        elif step == 15:
            envs.envs[1].settings["stride"] = -1.0
        elif step == 35:
            envs.envs[2].move = lambda action: 0.25
        return (envs.get_attr("t"), [*envs.envs[0].history]) if step % 4 == 0 else None

    classes = (type("Stroll", (Walk,), {}) for _ in range(2))
    pair = compile_env(next(classes), 3), SyncVectorEnv([next(classes)] * 3)
    assert_same(*(play(envs, 45, curriculum) for envs in pair))


def test_an_env_that_is_touched_at_every_step_is_left_to_python_for_a_while():
    compiled = assert_in_lockstep(Walk, steps=100, between=lambda envs, _: envs.get_attr("x"))
    assert compiled._seats.machine._runs_to_rest > 0


def test_a_change_that_compiled_code_cannot_see_is_an_error():
    envs = compile_env(Walk, 2)
    envs.reset(seed=0)
    kept = envs.envs[1].settings
    envs.step(np.zeros(2, int))
    kept["stride"] = 5.0
    with pytest.raises(PacelineError, match=r"'stride': 5.0} was changed from outside"):
        envs.step(np.zeros(2, int)), envs.get_attr("x")


def test_an_env_is_copied_as_it_stands_and_the_trial_leaves_no_trace():
    (env := Walk()).set_stride(3.0)
    envs = compile_env(env, 2)
    assert (envs.envs[0], envs.get_attr("history"), envs.get_attr("settings")) == (
        env,
        ([], []),
        ({"stride": 3.0},) * 2,
    )


class Opens(Walk):
    def move(self, action):
        return len(open(__file__).read(1))


class Timed(Walk):
    def move(self, action):
        return time.time() % 1


class Wide(Walk):
    def step(self, action):
        return np.zeros(2 if self.history else 1), *super().step(action)[1:]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Opens, r"test_compiled.py, line \d+: `return len\(open.*io.open isn't among .* Write it with"),
        (Timed, r"At step 1 of Timed \(env 0\), .* depends on the clock"),
        (Wide, r"gave observation of shape \(2,\)"),
        (3, "takes an id"),
    ],
)
def test_what_cannot_be_compiled_is_refused(env, message):
    with pytest.raises(PacelineError, match=message):
        compile_env(env)


class Rounds(Walk):
    def move(self, action):
        self.spare = np.trace(np.eye(2)) if len(self.history) > self.start else 0
        return 0

    start = 10_000


def test_a_difference_from_python_names_the_step_and_the_attribute(monkeypatch):
    monkeypatch.setitem(LIBRARY, np.trace, lambda a: a.sum() + 1)  # a fault in the translator
    envs = compile_env(Rounds)
    envs.reset(seed=0)
    with pytest.raises(
        PacelineError, match=r"At step [\d,]+ of Rounds \(env 0\), spare is .*3.0.* compiled, but .*2.0"
    ):
        all(envs.step(np.zeros(1, int)) for _ in range(2_000_000))
    monkeypatch.setattr(Rounds, "start", 3)
    with pytest.raises(PacelineError, match=r"At step 5 of Rounds"):
        compile_env(Rounds)


class Fragile(Walk):
    fault = None

    def move(self, action):
        assert self.fault != "assertion", "broken"
        if self.fault == "rare":
            print("rare")
        return [0, 1][2 if self.fault == "index" else 0] + 2.0 ** (1e4 if self.fault == "overflow" else self.t)


def test_errors_are_pythons_own_and_a_rare_line_is_left_to_it(capsys):
    envs, action = compile_env(Fragile), np.zeros(1, int)
    envs.reset(seed=0)
    for fault, error in {"assertion": AssertionError, "index": IndexError, "overflow": OverflowError}.items():
        envs.set_attr("fault", fault)
        with pytest.raises(error):
            envs.step(action)
    envs.set_attr("fault", "rare")
    envs.step(action)
    assert (capsys.readouterr().out, envs.get_attr("t")) == ("rare\n", (1,))
    with pytest.raises(SpaceError, match="shape"):
        envs.step(np.zeros(2, int))


def test_mujoco_on_threads():
    pytest.importorskip("mujoco")
    compiled = assert_in_lockstep(lambda: gym.make("Hopper-v5"), n_envs=4, steps=50)
    twins = compiled._seats.machine._twins
    assert twins.can_run_apart or len(twins.lanes) == 1 == paceline.envs.compiling._cores()


class GloballyNoisy(gym.RewardWrapper):
    def reward(self, reward):
        return reward + np.random.random()


@pytest.mark.parametrize("is_noisy", [False, True])
def test_an_agents_mujoco_envs_share_threads_unless_they_draw_from_a_global_generator(is_noisy, monkeypatch):
    pytest.importorskip("mujoco")

    def make():
        env = gym.make("InvertedPendulum-v5")
        return GloballyNoisy(env) if is_noisy else env

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    compiled, plain = (
        paceline.A2C("MlpPolicy", make, n_envs=4, seed=0, compile_env=setting).learn(200) for setting in (True, False)
    )
    assert compiled.envs.innermost()._seats.machine._twins.can_run_apart != is_noisy
    assert weights(compiled).equal(weights(plain))


def weights(agent):
    return torch.cat([each.flatten() for each in agent.policy.state_dict().values()])


def test_an_agent_and_its_evaluations_get_the_same_results_as_in_python():
    def train(setting):
        agent = DQN("MlpPolicy", "CartPole-v1", seed=0, learning_starts=50, buffer_size=999, compile_env=setting)
        agent.learn(600, eval_env="CartPole-v1", eval_freq=300, n_eval_episodes=2)
        returns = [row["mean_return"] for row in agent.evaluations]
        return agent, (returns, agent.get_env().env_method("get_episode_rewards"), weights(agent).tolist())

    (compiled, result), (_, expected) = train(True), train(False)
    assert result == expected
    assert not compiled.envs._seats._escapes


class Masked(Walk):
    def action_masks(self):
        return np.array([self.x > 0, True, self.x < 2])

    def move(self, action):
        assert self.action_masks()[action]
        return super().move(action) + np.random.rand()


def test_resuming_is_exact_with_masks_and_global_draws(tmp_path):
    def agent(setting):
        return DQN(
            "MlpPolicy", Masked, seed=0, learning_starts=20, buffer_size=999, use_masking=True, compile_env=setting
        )

    class Stop(paceline.Callback):
        interval = 101

        def on_interval(self, agent):
            agent.stop()

    agent(True).learn(200, Stop(), out=tmp_path)
    with pytest.warns(UserWarning, match="goes on without"):
        resumed = paceline.resume(tmp_path, Masked)
    assert type(resumed.envs).__name__ == "CompiledEnvs"
    assert weights(resumed).equal(weights(agent(False).learn(200)))


@pytest.mark.filterwarnings("error:.*leaves a step to Python")
def test_a_curriculum_through_sb3s_wrappers():
    class Curriculum(paceline.Callback):
        def on_episode_end(self, agent, episode):
            if agent.num_timesteps % 5 == 0:
                agent.get_env().env_method("set_stride", agent.num_timesteps / 100)

    def train(setting):
        env = VecNormalize(make_vec_env(Walk, 2))
        return weights(
            PPO("MlpPolicy", env, seed=0, n_steps=32, n_epochs=1, compile_env=setting).learn(192, Curriculum())
        )

    assert train(True).equal(train(False))


def test_auto_falls_back_with_one_line():
    with pytest.warns(UserWarning, match=r"^Opens can't be compiled\..*open.*It runs in Python\.$"):
        agent = PPO("MlpPolicy", Opens, compile_env="auto", n_steps=8, batch_size=8, engine="eager")
    assert agent.learn(8).num_timesteps == 8
    with pytest.raises(PacelineError, match="a batch that steps itself"):
        PPO("MlpPolicy", gym.make_vec("CartPole-v1", 2), compile_env=True)
