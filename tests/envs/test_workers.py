import os
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

from paceline import DQN, PPO, Sampler, WorkerEnvs, resume
from paceline.errors import WorkerError
from tests.probes import small, weights


def faulty(fault=None, marker=None):
    """A factory whose class is local, as one in a script would be, so that workers import no test module."""

    class Faulty(gym.Env):
        observation_space = gym.spaces.Dict(time=gym.spaces.Box(0, 9, (1,)), process=gym.spaces.Discrete(2**31))
        action_space = gym.spaces.Discrete(2)

        def observe(self):
            return {"time": np.array([self.time], np.float32), "process": os.getpid()}

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return self.observe(), {}

        def step(self, action):
            self.time += 1
            if fault and self.time == 3 and not (marker and os.path.exists(marker)):
                if marker:
                    open(marker, "x").close()
                self.misbehave()
            return self.observe(), 1.0, self.time == 5, False, {"time": self.time}

        def misbehave(self):
            if fault == "raises":
                raise ZeroDivisionError("the pump is dry")
            if fault == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(1000)

    return Faulty


def zeros(observation):
    return np.zeros(len(observation["time"]), int)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_train_and_resume_exactly_as_serial_envs(tmp_path):
    expected = weights(small(PPO, "CartPole-v1", n_envs=3).learn(384))
    small(PPO, envs := WorkerEnvs("CartPole-v1", n_envs=3, n_workers=2)).learn(192, out=tmp_path)
    assert envs.method("compute_reward") is None
    envs.close()
    envs = WorkerEnvs("CartPole-v1", n_envs=3, n_workers=1)
    assert torch.equal(weights(resume(tmp_path, envs, total_timesteps=384)), expected)
    envs.close()


@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_goal_functions_are_called_in_a_worker():
    envs = WorkerEnvs("paceline/BitFlipping", 2, 1)
    assert small(DQN, envs, replay_buffer_class="HerReplayBuffer").learn(24).n_updates == 2
    envs.close()
    with pytest.raises(WorkerError, match="have been closed"):
        envs.reset()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"(?s)envs 1 to 2 raised.*in misbehave.*the pump is dry"),
        ("dies", "envs 1 to 2 died of SIGKILL"),
        ("hangs", r"(?s)no answer within 2 s.*in misbehave"),
    ],
)
def test_a_failure_gives_a_prompt_error_with_the_workers_traceback(fault, message):
    envs = WorkerEnvs([faulty(), faulty(), faulty(fault)], n_workers=2, timeout=2)
    sampler = Sampler(envs, zeros)
    step = sampler.step()
    assert step.infos == [{"time": 1}] * 3
    with pytest.raises(WorkerError, match=message):
        sampler.collect(9)
    envs.close()
    assert all(map(is_gone, step.observation["process"].tolist()))


@pytest.mark.parametrize("fault", ["raises", "dies"])
def test_a_restarted_worker_drops_its_open_episode(fault, tmp_path):
    envs = WorkerEnvs([faulty(), faulty(fault, str(tmp_path / "once"))], n_workers=2, restart=True)
    sampler = Sampler(envs, zeros, kept := [])
    with pytest.warns(UserWarning, match="Another worker takes over"):
        sampler.collect(10)
    envs.close()
    assert [step.next_observation["time"][-1, 0] for step in kept if len(step) == 2] == [1, 2, 1, 2, 3, 4, 5, 1, 2]
    assert [(episode.env_index, episode.length) for episode in sampler.episodes] == [(0, 5), (1, 5), (0, 5)]


def test_an_env_that_cannot_be_made_shows_why():
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        WorkerEnvs(lambda: 1 / 0)


PARENT = """
import os, sys, threading, gymnasium as gym, numpy as np
from paceline import WorkerEnvs

class Stuck(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        print(os.getpid(), flush=True)
        {}

start = lambda: WorkerEnvs(Stuck).reset()
{}
"""


@pytest.mark.parametrize(
    "parts",
    [("sum(range(10**15))", "start()"), ("threading.Event().wait()", "threading.Thread(target=start).start()")],
    ids=["stuck in C", "started by a thread"],
)
def test_no_worker_outlives_a_killed_parent(parts):
    with subprocess.Popen([sys.executable, "-c", PARENT.format(*parts)], stdout=subprocess.PIPE) as parent:
        worker = int(parent.stdout.readline())
        parent.kill()
    deadline = time.monotonic() + 10
    while not is_gone(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    survived = not is_gone(worker)
    if survived:
        os.kill(worker, signal.SIGKILL)
    assert not survived
