"""A run loses nothing to ordinary life: other people's files, exceptions, and the process around it."""

import collections
import errno
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

from paceline import A2C, BaseFeaturesExtractor, Callback, Evaluator, RunFolder, Variant, archive, evaluate, resume
from paceline.common.callbacks import BaseCallback, CallbackList, EvalCallback, StopTrainingOnRewardThreshold
from paceline.common.vec_env import DummyVecEnv
from paceline.errors import EnvError, FileError, SettingError
from paceline.reporting import CsvOutput, Logger
from paceline.reporting.tables import read_numbers
from paceline.training.callbacks import run_folder
from tests.probes import weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def tiny(env="CartPole-v1", seed=0, **settings):
    return A2C(
        "MlpPolicy", env, seed=seed, **{"n_steps": 8, "policy_kwargs": {"net_arch": []}} | settings, engine="eager"
    )


def steps_in(file):
    return A2C.load(file).num_timesteps


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


class At(Callback):
    __module__ = "paceline.tests"  # so that resuming doesn't miss it

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, agent, step):
        if agent.num_timesteps == self.step:
            self.action()


def fail(*_):
    raise ConnectionError


class Pays(gym.Wrapper):
    """Each episode is one step with the next of `rewards`, and with `info`."""

    def __init__(self, rewards, info=None):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=1))
        self.rewards, self.info = itertools.chain(rewards, itertools.repeat(rewards[-1])), info or {}

    def step(self, action):
        if (reward := next(self.rewards)) is None:
            fail()
        return self.env.step(action)[0], reward, False, True, dict(self.info)


class Counts(Callback):
    def __init__(self):
        self.state = {"updates": 0}

    def on_update_end(self, agent):
        self.state["updates"] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class TestOverwriting:
    def test_only_the_earlier_runs_files_go_also_behind_a_link(self, run, tmp_path):
        (tmp_path / "disk").mkdir(), run.mkdir()
        (run / "checkpoints").symlink_to(tmp_path / "disk")
        tiny(seed=1).learn(32, [Evaluator("CartPole-v1", 16, 1), RunFolder(run, 8)])
        mine = ["checkpoints/best.zip", "recordings/talk.mp4", "results.csv", "report.html", "progress.jsonl"]
        for name in [*mine, "recordings/episode-000000.mp4"]:
            (run / name).parent.mkdir(exist_ok=True)
            (run / name).write_text("mine")
        tiny(seed=2).learn(8, RunFolder(run, overwrite=True))
        assert all((run / name).exists() for name in mine)
        assert sorted(os.listdir(tmp_path / "disk")) == ["best.zip", f"step-{0:012}.zip", f"step-{8:012}.zip"]
        assert [*run.rglob("*.replaced"), *run.rglob("episode*"), *run.glob("best*")] == []
        assert resume(run).seed == 2

    @pytest.mark.parametrize("name", ["params.json", "model.zip", f"checkpoints/step-{5:012}.zip"])
    def test_a_folder_is_no_run_just_for_a_files_name(self, run, name):
        (run / name).parent.mkdir(parents=True)
        (run / name).write_text('{"run": 1}')
        with pytest.raises(FileError, match="Choose an empty one"):
            tiny().learn(8, RunFolder(run, overwrite=True))
        assert [*files_in(run)] == [run / name]

    @pytest.mark.parametrize("fault", ["state", "env", "disk"])
    def test_the_earlier_run_stays_if_the_new_one_cannot_start(self, run, fault, monkeypatch):
        tiny().learn(16, out=run)
        before, counts = files_in(run), Counts()
        counts.state["odd"] = object() if fault == "state" else None
        if fault == "disk":
            monkeypatch.setattr(run_folder, "write_params", fail)
        with pytest.raises((FileError, ConnectionError)):
            tiny(Pays([1, None])).learn(16, [counts, RunFolder(run, overwrite=True)])
        assert files_in(run) == before

    def test_an_agent_does_not_take_up_another_run_in_its_old_folder(self, run):
        first = tiny().learn(16, out=run)
        tiny(seed=1).learn(8, RunFolder(run, overwrite=True))
        with pytest.raises(FileError, match="already holds files"):
            first.learn(8, reset_num_timesteps=False, out=run)


class TestTheSameRun:
    def test_an_early_stop_is_final_unless_a_new_total_is_given(self, run):
        tiny().learn(64, Evaluator("CartPole-v1", 8, 1, patience=1, min_gain=1000), out=run)
        agent = resume(run)
        assert (agent.num_timesteps, agent.stop_reason) == (16, "the last 1 evaluations brought no gain")
        assert resume(run, total_timesteps=64).num_timesteps == 24

    def test_after_an_exception_the_weights_are_kept_and_the_run_goes_back(self, run):
        with pytest.raises(ConnectionError):
            tiny().learn(48, At(30, fail), 2, out=run, checkpoint_freq=24)
        assert steps_in(run / "model.zip") == 30
        assert torch.equal(weights(resume(run)), weights(tiny().learn(48)))
        assert read_numbers(run / "progress.csv")["time/iterations"] == [2, 4, 6]

    def test_an_env_that_always_fails_at_one_step_is_got_past(self, run):
        with pytest.raises(ConnectionError):
            tiny(Pays([1] * 12 + [None])).learn(16, out=run)
        with pytest.raises(ConnectionError):
            resume(run, Pays([1] * 12 + [None]))
        with pytest.warns(UserWarning, match="cut short by ConnectionError"):
            assert resume(run, Pays([1] * 12 + [None])).num_timesteps == 16

    @pytest.mark.parametrize("rewards", [[1, None], [1, 2, None]], ids=["middle", "last"])
    def test_rather_than_repeat_much_it_goes_on_and_makes_up_the_evaluation(self, run, rewards, monkeypatch):
        monkeypatch.setattr(run_folder, "_MAX_SECONDS_TO_REPEAT", 0)
        with pytest.raises(ConnectionError):
            tiny().learn(24, Evaluator(Pays(rewards), 8, 1), out=run)
        with pytest.warns(UserWarning, match="cut short by ConnectionError"):
            resume(run, eval_env=Pays([9]))
        assert read_numbers(run / "evaluations.csv")["step"] == [8, 16, 24]
        assert steps_in(run / "best_model.zip") == 8 * len(rewards)

    def test_a_best_model_from_after_the_checkpoint_goes_with_its_evaluation(self, run):
        with pytest.raises(ConnectionError):
            tiny().learn(32, [At(28, fail), Evaluator(Pays([1, 5, 9]), 8, 1)], out=run, checkpoint_freq=16)
        assert steps_in(resume(run, eval_env=Pays([2])).best_model) == 16

    def test_a_state_waits_in_the_checkpoint_for_its_callback(self, run):
        tiny().learn(16, Counts(), out=run)
        for total in (None, 24):
            with pytest.warns(UserWarning, match="had a Counts callback"):
                resume(run, total_timesteps=total)
        resume(run, total_timesteps=32, callback=(counts := Counts()))
        assert counts.state == {"updates": 3}

    def test_every_resume_says_what_is_missing_until_it_is_given(self, run):
        def evaluator():
            return Evaluator("CartPole-v1", 8, 1, variants={"own": Variant(policy=lambda x: x)}, best_model_path="best")

        tiny(learning_rate=(rate := lambda left: left / 1000)).learn(8, evaluator(), out=run)
        for total in (16, 24):
            with pytest.warns(UserWarning, match="Pass") as caught:
                resume(run, total_timesteps=total)
            said = " ".join(str(each.message) for each in caught)
            assert all(words in said for words in ("learning_rate", "variant 'own'", "best model went to best"))
        resume(run, total_timesteps=32, callback=evaluator(), learning_rate=rate)

    def test_sb3_style_callbacks_get_back_what_training_changed(self, run):
        class Collects(BaseCallback):
            def __init__(self, option):
                super().__init__()
                self.option, self.seen = option, collections.defaultdict(int)

            def _on_training_start(self):
                self.last, self.norm = collections.deque(maxlen=20), torch.nn.BatchNorm1d(1)

            def _on_step(self):
                self.seen[0] += 1
                self.norm(torch.ones(2, 1))
                self.last.append(self.n_calls)
                return True

        def callbacks(reward, option):
            places = {"best_model_save_path": "best", "log_path": "best", "verbose": 0, "warn": False}
            return [EvalCallback(Pays([reward]), eval_freq=12, n_eval_episodes=1, **places), Collects(option)]

        tiny().learn(16, CallbackList(callbacks(9, "old")), out=run)
        resume(run, total_timesteps=24, callback=(again := callbacks(1, "new")))
        assert (steps_in("best/best_model.zip"), np.load("best/evaluations.npz")["timesteps"].tolist()) == (
            12,
            [12, 24],
        )
        assert (again[1].option, again[1].seen, list(again[1].last)) == ("new", {0: 24}, list(range(5, 25)))
        assert again[1].norm.num_batches_tracked == 24

    def test_an_sb3_style_early_stop_is_final_too(self, run):
        def callback():
            return EvalCallback(Pays([9]), StopTrainingOnRewardThreshold(5), eval_freq=12, verbose=0, warn=False)

        tiny().learn(32, callback(), out=run)
        assert resume(run, callback=callback()).num_timesteps == 12


class TestOneFailure:
    def test_a_state_that_cannot_be_saved_costs_neither_the_weights_nor_other_states(self, run):
        class Odd(Counts):
            def on_update_end(self, agent):
                self.state[1] = 2

        with pytest.warns(UserWarning, match="lacks the state of the callback .*Odd"):
            tiny().learn(16, [Odd(), Counts()], out=run)
        with pytest.warns(UserWarning, match="Odd callback whose state couldn't be saved"):
            agent = resume(run, callback=(counts := Counts()))
        assert (agent.num_timesteps, counts.state) == (16, {"updates": 2})

    def test_a_users_exception_is_not_blamed_on_the_file(self, run, monkeypatch):
        class Eyes(BaseFeaturesExtractor):
            def __init__(self, space):
                super().__init__(space, 4)

            def forward(self, observations):
                return observations

        tiny(policy_kwargs={"features_extractor_class": Eyes}).learn(8, Counts(), out=run)
        for owner, name in [(Counts, "load_state_dict"), (Eyes, "__init__")]:
            monkeypatch.setattr(owner, name, lambda self, argument: {}["typo"])
            with pytest.raises(KeyError, match="typo"):
                resume(run, callback=Counts())

    def test_a_failing_disk_does_not_condemn_a_checkpoint(self, run, monkeypatch):
        def fail_to_read(*_):
            raise OSError(errno.EIO, "Input/output error")

        tiny().learn(8, out=run)
        monkeypatch.setattr(archive, "_member", fail_to_read)
        with pytest.raises(OSError, match="Input/output"):
            resume(run)

    def test_one_output_or_value_spoils_no_other(self, tmp_path):
        broken = type("Broken", (), {"write": fail})()
        logger = Logger([broken, CsvOutput("log.csv")])
        logger.record(7, 1)
        with pytest.raises(ConnectionError):
            logger.dump()
        with pytest.raises(SettingError, match="'many'"):
            logger.record_mean("many", [1, 2])
        assert ((tmp_path / "log.csv").read_text(), logger.name_to_value) == ("7\n1\n", {})

    @pytest.mark.parametrize("info", [{"is_success": np.ones(2)}, {"episode": {"r": None, "l": 1}}, {"big": 10**400}])
    def test_an_odd_info_is_refused_by_its_key(self, info):
        with pytest.raises(EnvError, match=next(iter(info))):
            tiny(DummyVecEnv([lambda: Pays([1], info)]), info_interval=1).learn(8)

    def test_infinities_of_both_signs_have_no_mean(self, run):
        envs = DummyVecEnv([lambda x=x: Pays([1], {"bound": x}) for x in (np.inf, -np.inf)])
        tiny(envs, info_interval=1).learn(8, out=run)
        assert np.isnan(read_numbers(run / "progress.csv")["info/bound"]).all()


class TestTheProcessAround:
    def test_a_change_of_directory_moves_nothing(self, tmp_path):
        (tmp_path / "elsewhere").mkdir()
        sb3 = EvalCallback(Pays([1]), eval_freq=8, best_model_save_path="a", log_path="a", verbose=0, warn=False)
        callbacks = [At(2, lambda: os.chdir("elsewhere")), sb3, Evaluator(Pays([1]), 8, 1, best_model_path="b")]
        tiny().learn(8, callbacks, out="run")
        assert (os.listdir(), steps_in(tmp_path / "run" / "model.zip"), steps_in(tmp_path / "b")) == ([], 8, 8)

    def test_a_renamed_run_stops_and_goes_on_in_its_new_place(self, run, tmp_path):
        with pytest.raises(FileError, match="was moved"):
            tiny().learn(24, [At(10, lambda: run.rename("new")), Evaluator("CartPole-v1", 16, 1)], out=run)
        assert not run.exists()
        assert torch.equal(weights(resume("new")), weights(tiny().learn(24)))

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
    def test_a_forked_child_obeys_sigterm(self):
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
        with warnings.catch_warnings(action="ignore"):
            tiny().learn(8, At(1, lambda: (child.start(), child.join())))
        assert child.exitcode == -signal.SIGTERM

    def test_seeding_in_another_thread_leaves_an_agents_weights_alone(self):
        meanwhile = []

        class Slow(BaseFeaturesExtractor):
            def __init__(self, space):
                super().__init__(space, 4)
                for thread in meanwhile:
                    thread.start(), thread.join(0.3)

        def build():
            return weights(tiny(policy_kwargs={"features_extractor_class": Slow}))

        alone, other = build(), tiny()
        meanwhile += [threading.Thread(target=each) for each in (tiny, lambda: evaluate(other, Pays([1]), 1, seed=1))]
        assert torch.equal(build(), alone)
        [thread.join() for thread in meanwhile]

    def test_a_pickled_agent_is_a_saved_one(self):
        twin = pickle.loads(pickle.dumps(agent := tiny().learn(8)))
        assert (torch.equal(weights(twin), weights(agent)), twin.num_timesteps) == (True, 8)
