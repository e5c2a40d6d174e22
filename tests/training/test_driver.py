"""The compiled driver against the Python loop, whose every stage it may take over."""

import contextlib
import functools
import gc
import io
import os
import signal
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline import A2C, DQN, SAC, Callback, HerReplayBuffer, Sampler, Schedule
from paceline.engine import Captured
from paceline.engine.driver import Routine, Stage
from paceline.envs.protocol import Envs
from paceline.envs.serial import SerialEnvs
from paceline.errors import EnvError, SpaceError
from paceline.policies import NormalActionNoise
from paceline.reporting.logger import Logger
from paceline.training.session import Session
from tests.probes import small, vector, weights
from tests.training.test_combinations import ACTIONS, OBSERVATIONS, Anything

pytestmark = pytest.mark.filterwarnings("error::paceline.engine.EagerWarning")


@contextlib.contextmanager
def in_python():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "_compose", lambda self: None)
        patch.setattr(SerialEnvs, "stage", Envs.stage)
        patch.setattr(Captured, "_as_stage", lambda self, *args: Stage(functools.partial(self, *args)))
        yield


class Rows(Logger):
    def __init__(self):
        super().__init__()
        self.rows = []

    def dump(self, step=0):
        self.rows.append(
            {key: repr(x) for key, x in self.name_to_value.items() if not key.startswith("time/")} | {"": step}
        )
        super().dump(step)


class Meddler(Callback):
    """Changes something that the driver has built in, at every fourth episode's end and 25th update."""

    interval = 101

    def __init__(self):
        self.seen, self.episodes, self.updates = [], 0, 0

    def on_episode_end(self, agent, episode):
        self.episodes += 1
        self.seen.append((agent.num_timesteps, agent.n_updates, episode))
        if self.episodes % 4 == 0:
            self.meddle(agent, self.episodes // 4)

    def on_update_end(self, agent):
        self.updates += 1
        if self.updates % 25 == 0:
            self.meddle(agent, self.updates // 25)

    def on_interval(self, agent):
        self.seen.append((agent.num_timesteps, agent.n_updates))

    def meddle(self, agent, turn):
        match turn % 5:
            case 0:
                agent.gamma = 0.9 - turn / 100
            case 1:
                agent.policy.optimizer.param_groups[0]["lr"] = 1e-3 * turn
            case 2:
                agent.sampler.reset()
            case 3:
                agent.policy.optimizer = type(agent.policy.optimizer)(
                    agent.policy.optimizer.param_groups[0]["params"], agent.learning_rate
                )
            case 4:
                weight = next(agent.policy.parameters())
                weight.data = weight.data * 0.9


def anything(observations, actions, is_masked=False):
    return lambda: Anything(OBSERVATIONS[observations], ACTIONS[actions], is_masked)


def next_step_mode():
    return vector([lambda: gym.make("CartPole-v1")] * 2, gym.vector.AutoresetMode.NEXT_STEP)


HINDSIGHT = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 200, "policy": "MultiInputPolicy"}
CASES = {
    "replay that wraps": lambda: small(DQN, "CartPole-v1", buffer_size=100, n_steps=3, target_update_interval=50),
    "priorities": lambda: small(DQN, "CartPole-v1", prioritized_replay=True, n_envs=3, gradient_steps=2),
    "hindsight": lambda: small(DQN, "paceline.envs:paceline/BitFlipping-v0", **HINDSIGHT),
    "nested and masked": lambda: small(DQN, anything("nested", "discrete", True), use_masking=True, normalize=True),
    "schedules": lambda: small(DQN, "CartPole-v1", gamma=Schedule.linear(0.5, 0.9), tau=Schedule.linear(1, 0.5)),
    "noise": lambda: small(SAC, "Pendulum-v1", action_noise=NormalActionNoise(np.zeros(1), np.ones(1)), train_freq=4),
    "rollouts": lambda: small(A2C, anything("box", "mixed"), n_steps=3, n_envs=2, gamma=Schedule.linear(0.5, 0.9)),
    "memory": lambda: small(A2C, "CartPole-v1", n_steps=4, policy_kwargs={"memory": "gru", "lstm_hidden_size": 8}),
    "steps spent on resets": lambda: small(A2C, next_step_mode(), n_steps=2),
}


def outcome(make, callback=None, steps=600):
    agent = make()
    agent.logger = Rows()
    agent.learn(steps, callback, log_interval=3)
    counts = agent.num_timesteps, agent.n_updates, [*agent.sampler.episodes]
    return weights(agent).tolist(), counts, agent.logger.rows, callback and callback.seen


@pytest.fixture
def driven(monkeypatch):
    """For each time that the driver ran, how many steps it took."""
    steps, drive = [], Session._drive

    def counting(session, *args):
        before = session._clock.steps
        try:
            return drive(session, *args)
        finally:
            steps.append(session._clock.steps - before)

    monkeypatch.setattr(Session, "_drive", counting)
    return steps


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thinned(4)
def test_the_driver_gives_the_bits_and_logs_of_the_python_loop(case, driven):
    with in_python():
        expected = outcome(CASES[case])
    assert not any(driven)
    assert outcome(CASES[case]) == expected
    assert sum(driven) > 200


@pytest.mark.parametrize("cls", [DQN, A2C])
@pytest.mark.slow
def test_what_a_callback_changes_takes_effect_at_the_same_step(cls, driven):
    make = functools.partial(small, cls, "CartPole-v1", **({"n_steps": 3} if cls is A2C else {"train_freq": 3}))
    with in_python():
        expected = outcome(make, Meddler(), 1200)
    assert outcome(make, Meddler(), 1200) == expected
    assert sum(driven) > 200


def test_an_update_that_is_assigned_in_mid_run_is_the_one_that_is_called(driven):
    class Swaps(Callback):
        def on_update_end(self, agent):
            if agent.num_timesteps == 300:
                agent.update = lambda batch: calls.append(agent.num_timesteps)

    calls = []
    small(DQN, "CartPole-v1").learn(400, Swaps())
    assert calls == [*range(301, 401)]
    assert sum(driven) > 200


@pytest.mark.parametrize("cls", [DQN, A2C])
@pytest.mark.thinned(4)
def test_a_run_that_stops_within_the_driver_goes_on_exactly(cls, driven):
    class Stops(gym.Wrapper):
        def step(self, action):
            if agent.num_timesteps == 402:
                agent.stop()
            return super().step(action)

    make = functools.partial(small, cls, **({"n_steps": 4} if cls is A2C else {}))
    agent = make(Stops(gym.make("CartPole-v1")))
    agent.learn(600).save(model := io.BytesIO())
    assert (agent.num_timesteps, driven[-1] > 100) == (403, True)
    resumed = cls.load(model, gym.make("CartPole-v1"))
    if cls is DQN:
        agent.save_replay_buffer(replay := io.BytesIO())
        resumed.load_replay_buffer(replay, truncate_last_traj=False)
    resumed.learn(reset_num_timesteps=False)
    assert torch.equal(weights(resumed), weights(make(gym.make("CartPole-v1")).learn(600)))


@pytest.mark.usefixtures("ctrl_c_works")
def test_ctrl_c_ends_a_routine_that_runs_no_python():
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        Routine([functools.partial(time.sleep, 0)]).repeat(sys.maxsize)


class Gives(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, observation, reward=1.0, flag=False, form=tuple):
        self.observation_space, self.result = space, form([observation, reward, flag, flag, {"kept": [1]}])

    def reset(self, **arguments):
        super().reset(**arguments)
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.result


PAIR, CHOICES = spaces.Box(-9, 9, (2, 2)), spaces.MultiDiscrete([3, 4], start=[-1, 1])
SQUARE = np.array([[1.1, 2], [3, 4]])
OBSERVED = [
    *((PAIR, x) for x in (SQUARE, SQUARE.T, SQUARE.astype("f4"), SQUARE.astype("f4").T, SQUARE.astype(">f4"))),
    *((PAIR, x) for x in (SQUARE.astype(int), SQUARE.tolist(), SQUARE.ravel(), SQUARE[:1], SQUARE * 1e300, 1, None)),
    *(
        (spaces.Discrete(3, start=-1), x)
        for x in (-1, np.int64(1), np.array(1), 2, -2, 10**30, 0.5, True, np.ones(1, int))
    ),
    *((CHOICES, x) for x in (np.array([1, 4]), np.array([1, 5]), np.array([-2, 1]), np.array([1, 4], np.int32), 1)),
    *((spaces.Dict(a=spaces.Tuple([PAIR])), x) for x in ({"a": (SQUARE,)}, {"a": [SQUARE]}, {"a": ()}, {}, SQUARE)),
]
RESULTS = [{"space": space, "observation": observation} for space, observation in OBSERVED]
RESULTS += [
    {"reward": x} for x in (2, np.float32(0.1), np.int64(3), True, np.ones(1), torch.ones(()), 10**400, np.nan, None)
]
RESULTS += [{"flag": x} for x in (np.False_, np.True_, 0, 1, None, np.zeros(1))] + [
    {"form": list},
    {"form": lambda x: (*x[:4],)},
]


@pytest.mark.filterwarnings("ignore:overflow", "ignore:Conversion of an array")
@pytest.mark.parametrize("result", RESULTS, ids=range(len(RESULTS)))
def test_the_kernel_takes_what_an_env_gives_as_python_does(result):
    def step():
        env = Gives(**{"space": PAIR, "observation": SQUARE} | result)
        try:
            return repr(Sampler(env, lambda _: np.zeros(1, int)).step())
        except (EnvError, SpaceError, OverflowError) as error:
            return repr(error)

    with in_python():
        expected = step()
    assert step() == expected


def test_the_driver_keeps_no_reference_to_what_an_env_gives_or_raises():
    env = Gives(spaces.Dict(a=PAIR), observation := {"a": SQUARE.copy()})
    sampler = Sampler(env, lambda _: np.zeros(1, int))
    objects = env, env.result, observation, observation["a"], env.result[4], sampler.envs.envs

    def counts():
        env.step = lambda action: 1 / 0
        with pytest.raises(ZeroDivisionError):
            sampler.collect(1)
        del env.step
        sampler.collect(50)
        gc.collect()
        return [*map(sys.getrefcount, objects)]

    assert counts() == counts()
