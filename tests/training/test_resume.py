import errno
import functools
import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from paceline import (
    A2C,
    DQN,
    PPO,
    SAC,
    TD3,
    Agent,
    Callback,
    HerReplayBuffer,
    OrnsteinUhlenbeckActionNoise,
    RunFolder,
    archive,
    resume,
)
from paceline.common.env_util import make_vec_env
from paceline.common.vec_env import VecNormalize
from paceline.errors import DivergedError, EnvError, FileError
from paceline.reporting.tables import read_numbers
from tests.probes import ALGORITHMS, OFF_POLICY, Counter, name_of, small, usual_env, weights

pytestmark = pytest.mark.filterwarnings("error:The open episodes", "error:The replay is", "error:Results may")


class Crash(BaseException):
    pass


@pytest.fixture
def killed_at(monkeypatch):
    """Ends a run at a step, as SIGKILL would: with no last checkpoint."""

    class Killer(Callback):
        __module__ = "paceline.tests"  # so that resuming doesn't miss it

        def __init__(self, step):
            self.step = step

        def on_step(self, agent, step):
            if agent.num_timesteps >= self.step:
                agent._parts.session.is_sound = False
                raise Crash

    return Killer


def short(env_id):
    return lambda: gym.make(env_id, max_episode_steps=13)


def logs(folder):
    episodes, evaluations = read_numbers(folder / "monitor.csv"), read_numbers(folder / "evaluations.csv")
    return episodes["r"], episodes["l"], evaluations.get("step"), evaluations.get("mean_return")


FEATURES = [(cls, usual_env(cls), {}) for cls in ALGORITHMS] + [
    (
        PPO,
        "Pendulum-v1",
        {"use_sde": True, "normalize": True, "n_envs": 3, "gamma": "lin_0.9", "critic_learning_rate": 1e-2},
    ),
    (DQN, "CartPole-v1", {"prioritized_replay": True, "n_steps": 3, "train_freq": 7, "buffer_size": 50, "n_envs": 2}),
    (
        TD3,
        "Pendulum-v1",
        {"action_noise": OrnsteinUhlenbeckActionNoise(0, 1), "train_freq": (1, "episode"), "gradient_steps": -1},
    ),
    (
        SAC,
        "Pendulum-v1",
        {
            "normalize": True,
            "learning_starts": 55,
            "train_freq": 10,
            "policy_kwargs": {"optimizer_class": torch.optim.Adagrad},
        },
    ),
    (
        DQN,
        "paceline/BitFlipping-v0",
        {"replay_buffer_class": HerReplayBuffer, "buffer_size": 40, "replay_buffer_kwargs": {"energy_based": True}},
    ),
]


@pytest.mark.parametrize(("cls", "env", "settings"), FEATURES, ids=name_of)
@pytest.mark.thinned(4)
def test_a_killed_run_resumes_to_the_weights_and_logs_of_an_unbroken_one(cls, env, settings, tmp_path, killed_at):
    def start(folder, callback=None):
        agent = small(cls, short(env), learning_rate="lin_1e-2", **settings)
        return agent.learn(
            128, callback, eval_env=short(env), eval_freq=60, n_eval_episodes=1, out=folder, checkpoint_freq=53
        )

    whole = start(tmp_path / "whole")
    with pytest.raises(Crash):
        start(tmp_path / "broken", killed_at(70))
    resumed = resume(tmp_path / "broken")
    assert torch.equal(weights(resumed), weights(whole))
    assert torch.equal(weights(Agent.load(tmp_path / "broken" / "model.zip")), weights(whole))
    assert all(torch.equal(resumed.variables[name], value) for name, value in whole.variables.items())
    assert logs(tmp_path / "broken") == logs(tmp_path / "whole")
    for column in (
        read_numbers(tmp_path / "broken" / name)[key]
        for name, key in [("monitor.csv", "t"), ("progress.csv", "time/total_timesteps")]
    ):
        assert column == sorted(column)


class OwnGenerators(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.rng, self.legacy = np.random.default_rng(1), np.random.RandomState(2)

    def observe(self):
        return np.array([self.rng.random() + self.legacy.rand() + np.random.randn() + random.random()], np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action), self.rng.random() < 0.1, False, {}


@pytest.mark.parametrize(
    ("cls", "env"), [(PPO, OwnGenerators), (DQN, OwnGenerators), (SAC, short("Pendulum-v1"))], ids=name_of
)
def test_save_load_and_learn_go_on_bit_for_bit(cls, env, tmp_path):
    expected = weights(
        small(cls, env, normalize=True, **(constant := {"exploration_fraction": 0} if cls is DQN else {})).learn(128)
    )
    first = small(cls, env, normalize=True, **constant).learn(64)
    first.save(tmp_path / "model")
    Agent.load(tmp_path / "model").save(tmp_path / "model")
    np.random.seed(99), random.seed(99)
    second = cls.load(tmp_path / "model", env)
    if cls in OFF_POLICY:
        first.save_replay_buffer(tmp_path / "replay")
        second.load_replay_buffer(tmp_path / "replay")
    assert torch.equal(weights(second.learn(64, reset_num_timesteps=False)), expected)


def test_a_schedule_goes_on_from_where_it_was(tmp_path, killed_at):
    with pytest.raises(Crash):
        small(A2C, "CartPole-v1", learning_rate=lambda left: 1e-3 * left).learn(
            100, killed_at(60), log_interval=1, out=tmp_path, checkpoint_freq=50
        )
    assert A2C.load(tmp_path / "model").policy.optimizer.param_groups[0]["lr"] == pytest.approx(5e-4)
    with pytest.warns(UserWarning, match="learning_rate follows a table"):
        resume(tmp_path)
    rates = read_numbers(tmp_path / "progress.csv")["train/learning_rate"]
    assert rates == pytest.approx(np.linspace(9.5e-4, 0, 20), abs=1e-12)


@pytest.mark.parametrize(
    "make", [lambda: Counter((20,)), lambda: gym.make_vec("CartPole-v1", 2)], ids=["counter", "vector"]
)
def test_an_episode_that_cannot_be_repeated_is_cut_cleanly_and_said_so(make, tmp_path):
    small(DQN, make, n_steps=5).learn(46, out=tmp_path)
    with pytest.warns(UserWarning, match="couldn't be repeated"):
        agent = resume(tmp_path, make, total_timesteps=80)
    store = agent.replay_buffer.store
    slots = store.filled_slots()
    assert len(store) == agent.num_timesteps >= 80
    ended = store.columns["terminated"][slots] | store.columns["truncated"][slots]
    assert (ended | store.continues(slots))[: -store.n_envs].all()
    assert agent.n_envs > 1 or [episode.length for episode in agent._parts.clock.recent] == [20, 20, 20]


def test_only_the_last_checkpoints_stay_and_a_damaged_one_gives_way(tmp_path):
    expected = weights(
        small(SAC, short("Pendulum-v1")).learn(60, RunFolder(tmp_path, 10, keep=2, log_formats=["JSONL"]), 1)
    )
    older, newest = sorted((tmp_path / "checkpoints").iterdir())
    assert (older.name, newest.name) == ("step-000000000050.zip", "step-000000000060.zip")
    newest.write_bytes(newest.read_bytes()[:-300])
    with pytest.warns(UserWarning, match="damaged.* Going back to step-000000000050"):
        assert torch.equal(weights(resume(tmp_path)), expected)
    rows = map(json.loads, (tmp_path / "progress.jsonl").read_text().splitlines())
    assert [row["time/total_timesteps"] for row in rows] == [13, 26, 39, 52, 60]
    for path in (older, newest):
        path.write_bytes(b"")
    with pytest.raises(FileError, match="no whole checkpoint"):
        resume(tmp_path)


def test_a_full_disk_leaves_earlier_files_whole(tmp_path, monkeypatch):
    class FillsTheDisk(Callback):
        def on_step(self, agent, step):
            if agent.num_timesteps == 45:
                patch.setattr(archive.zipfile.ZipFile, "writestr", fail)

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        small(SAC, short("Pendulum-v1")).learn(60, FillsTheDisk(), out=tmp_path, checkpoint_freq=20)
    assert not list(tmp_path.rglob("*.tmp"))
    assert SAC.load(tmp_path / "model").num_timesteps == 40
    with pytest.warns(UserWarning, match="FillsTheDisk callback"):
        assert torch.equal(weights(resume(tmp_path)), weights(small(SAC, short("Pendulum-v1")).learn(60)))


@pytest.mark.parametrize("poisoned", ["loss", "weights"])
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, poisoned):
    class Poison(Callback):
        def on_update_end(self, agent):
            if agent.num_timesteps == (50 if poisoned == "loss" else 60):
                agent.critic.qf0[0].bias.data.fill_(np.nan)

    with pytest.raises(DivergedError):
        small(SAC, "Pendulum-v1").learn(100, Poison(), out=tmp_path, checkpoint_freq=20)
    for file in (tmp_path / "model.zip", max((tmp_path / "checkpoints").iterdir())):
        assert (SAC.load(file).num_timesteps, weights(SAC.load(file)).isfinite().all()) == (40, True)


def test_a_run_is_never_overwritten_unasked_nor_entered_while_live(tmp_path):
    class Intruder(Callback):
        def on_update_end(self, agent):
            for attempt in (
                lambda: resume(tmp_path),
                lambda: small(PPO, Counter()).learn(1, RunFolder(tmp_path, overwrite=True)),
            ):
                with pytest.raises(FileError, match="Another process"):
                    attempt()

    agent = small(PPO, Counter()).learn(64, Intruder(), out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileError, match="already holds files"):
        small(PPO, Counter()).learn(64, out=tmp_path)
    agent.learn(64, reset_num_timesteps=False, out=tmp_path)
    assert sum(read_numbers(tmp_path / "monitor.csv")["l"]) == 126
    small(PPO, Counter()).learn(64, RunFolder(tmp_path, overwrite=True))
    assert sum(read_numbers(tmp_path / "monitor.csv")["l"]) == 63
    assert (tmp_path / "notes.txt").read_text() == "mine"


class Tallies(Callback):
    steps = 0

    def __init__(self, signal_at=None, number=None):
        self.signal_at, self.number = signal_at, number

    def on_step(self, agent, step):
        self.steps += len(step)
        if self.steps == self.signal_at:
            signal.raise_signal(self.number)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.usefixtures("ctrl_c_works")
@pytest.mark.parametrize(("number", "exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_checkpoints_at_once_and_callbacks_get_their_state_back(tmp_path, number, exception):
    with pytest.raises(exception):
        small(PPO, "CartPole-v1").learn(128, Tallies(77, number), out=tmp_path)
    assert PPO.load(tmp_path / "model").num_timesteps == 77
    agent = resume(tmp_path, callback=(tallies := Tallies()))
    assert tallies.steps == 128
    assert torch.equal(weights(agent), weights(small(PPO, "CartPole-v1").learn(128)))


def test_params_have_every_setting_and_progress_has_no_cell_that_viskit_would_read_as_zero(tmp_path):
    agent = small(SAC, short("Pendulum-v1")).learn(
        60, log_interval=1, eval_env="Pendulum-v1", eval_freq=50, n_eval_episodes=1, out=tmp_path
    )
    params = json.loads((tmp_path / "params.json").read_text())
    assert {*agent.settings.kinds(), "versions"} <= params.keys()
    assert (params["seed"], params["env_kwargs"]) == (0, {"max_episode_steps": 13})
    assert params["layers"][0] == {"name": "actor.latent_pi.0", "type": "Linear", "shape": [16, 3], "parameters": 64}
    cells = [
        float(cell) for line in (tmp_path / "progress.csv").read_text().splitlines()[1:] for cell in line.split(",")
    ]
    assert np.isnan(cells).any()


@pytest.mark.slow
def test_real_kills():
    script = Path(__file__).parents[2] / "benchmarks" / "kill.py"
    result = subprocess.run([sys.executable, script, "--kills", "3", "--only", "dqn"], capture_output=True, text=True)
    assert (result.returncode, "identical" in result.stdout) == (0, True), result.stdout + result.stderr


def test_params_hold_no_address_that_would_part_the_seeds_of_one_setting(tmp_path):
    rate = functools.partial(lambda start, left: start * left, 1e-3)
    small(A2C, Counter(), learning_rate=rate, engine="eager").learn(5, RunFolder(tmp_path, log_formats="jsonl"))
    assert json.loads((tmp_path / "params.json").read_text())["learning_rate"].endswith("<lambda>>, 0.001)")
    with pytest.raises(FileError, match="is a file"):
        small(A2C, Counter()).learn(5, out=tmp_path / "progress.jsonl")


def test_a_run_under_vec_normalize_resumes_with_its_statistics(tmp_path):
    first, second = VecNormalize(make_vec_env(Counter)), VecNormalize(make_vec_env(Counter), training=False)
    small(A2C, first, engine="eager").learn(10, out=tmp_path)
    with pytest.raises(EnvError, match="trained under VecNormalize"):
        resume(tmp_path, Counter())
    resume(tmp_path, second, total_timesteps=15)
    assert (second.obs_rms.mean.tolist(), second.ret_rms.var) == (first.obs_rms.mean.tolist(), first.ret_rms.var)
