import json
import shutil
import sys
import threading
import time
import warnings
from pathlib import Path

import filelock
import gymnasium as gym
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline import A2C, Schedule, pools, resume
from paceline.errors import EnvError, FileError, SettingError, WorkerError
from paceline.experiments.studies import grids, leases, spelling, sweep
from paceline.experiments.studies.folders import StudyFolder
from paceline.reporting.tables import read_rows
from tests.experiments.hazards import ID, TINY, ctrl_c_in_mid_run, essence

USUAL = {"seeds": 3, "steps": 128, "eval_every": 64, "eval_episodes": 1, "settings": TINY, "processes": 0}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def small(out="out", algorithms="a2c", envs=ID, **changes):
    return sweep(algorithms, envs, out=out, **USUAL | changes)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return small(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def finished(unbroken):
    """A copy of that sweep, in `out`."""
    return Path(shutil.copytree(unbroken[0].folder.parents[2], "out"))


def model_times(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("model.zip")}


def cells(algorithms=("ppo",), files=(), settings=None, steps=1000, n_seeds=1, **vary):
    options = {"n_seeds": n_seeds, "preset": None, "budget": {"steps": steps}, "eval_every": None, "eval_episodes": 1}
    return grids.lay_out(algorithms, ["CartPole-v1"], files, settings or {}, vary, **options)


def test_a_run_is_the_one_that_learn_gives():
    (result,) = small(envs="CartPole-v1", seeds=[7], preset=False)
    alone = A2C("MlpPolicy", "CartPole-v1", seed=7, **TINY)
    alone.learn(128, eval_env="CartPole-v1", eval_freq=64, n_eval_episodes=1)
    assert result.score == alone.evaluations[-1]["mean_return"]
    torch.testing.assert_close(
        A2C.load(result.folder / "model.zip").policy.state_dict(), alone.policy.state_dict(), rtol=0, atol=0
    )
    assert read_rows(Path("out/scores.csv")) == [
        {"env": "CartPole-v1", "label": "a2c", "seed": "7", "score": str(result.score), "error": ""}
        | {"folder": "CartPole-v1/a2c/seed-7"}
    ]


def test_the_score_is_from_within_the_budget():
    settings = TINY | {"n_steps": 64, "env_kwargs.max_episode_steps": 5}
    (result,) = small(envs="Pendulum-v1", seeds=1, steps=40, eval_every=20, settings=settings, preset=False)
    scores = {row["step"]: float(row["mean_return"]) for row in read_rows(result.folder / "evaluations.csv")}
    assert list(scores) == ["20", "40", "60"]
    assert result.score == scores["40"] != scores["60"]


def test_order_changes_nothing(unbroken):
    assert essence(small(seeds=[2, 0])) == essence([unbroken[2], unbroken[0]])


def test_seeds_share_no_env_stream():
    seeds = []

    class Noting(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            seeds.extend([] if seed is None else [seed])
            return super().reset(seed=seed)

    small(steps=64, settings=TINY | {"n_envs": 4, "env_wrapper": Noting})
    assert len(set(seeds)) == len(seeds) == 3 * (4 + 1)


def test_workers_give_the_same_through_a_crash_and_are_reused(unbroken, capsys, monkeypatch):
    Path("trap").write_text("crash")
    started, start = [], pools.workers._Worker.__init__
    monkeypatch.setattr(pools.workers._Worker, "__init__", lambda *args: started.append(start(*args)))
    results = small(processes=1, checkpoint_every=48, progress_bar=True)
    assert essence(results) == essence(unbroken)
    assert "died of SIGKILL. It goes on from its last checkpoint" in capsys.readouterr().err
    assert len(started) == 2  # for four attempts
    assert not [each for each in psutil.Process().children() if "pools.workers" in " ".join(each.cmdline())]


@pytest.mark.parametrize("processes", [0, 1])
def test_ctrl_c_checkpoints_and_the_rest_follows(unbroken, processes):
    with ctrl_c_in_mid_run(), pytest.raises(KeyboardInterrupt):
        small(processes=processes)
    assert max(Path("out").rglob("step-*.zip")).name == f"step-{70:012}.zip"
    assert essence(small()) == essence(unbroken)


def test_again_it_does_only_what_is_left(finished, unbroken):
    shutil.rmtree(finished / ID / "a2c" / "seed-1")
    before = model_times(finished)
    assert essence(small(settings=TINY | {"gamma": "0.99", "n_steps": 16.0})) == essence(unbroken)
    assert before.items() < model_times(finished).items()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"steps": 256}, "steps was 128, and is now 256"),
        ({"eval_episodes": 2}, "eval_episodes was 1, and is now 2"),
        ({"settings": TINY | {"gamma": 0.5}, "seeds": [9]}, "gamma was unset, and is now 0.5"),
        ({"settings": TINY | {"env_kwargs.broken": True}}, "env_kwargs.broken was unset"),
    ],
)
def test_other_settings_are_never_mixed_in(finished, changes, words):
    before = model_times(finished)
    with pytest.raises(FileError, match=words):
        small(**changes)
    assert model_times(finished) == before


def test_a_run_that_was_changed_by_hand_is_noticed(finished):
    runs = finished / ID / "a2c"
    with warnings.catch_warnings(action="ignore"):  # this env's constructor draws anew
        resume(runs / "seed-2", total_timesteps=144)
    with pytest.raises(FileError, match="steps was 144"):
        small()
    shutil.rmtree(runs / "seed-2")
    (runs / "seed-1").rename(runs / "seed-2")
    with pytest.raises(FileError, match="seed was 1, and is now 2"):
        small(seeds=[2])
    (runs / "seed-0" / "params.json").write_text(json.dumps({"algorithm": "a2c"}))
    with pytest.raises(FileError, match="no study made"):
        small()


@pytest.mark.parametrize("lost", ["params.json", "evaluations.csv", ".finished"])
def test_a_finished_run_that_lacks_a_file_is_not_trained_again(finished, unbroken, lost):
    run = finished / ID / "a2c" / "seed-0"
    (run / lost).unlink()
    episodes = (run / "monitor.csv").read_text()
    with warnings.catch_warnings(action="ignore"):  # this env's constructor draws anew
        assert essence(small(seeds=1)) == essence(unbroken[:1])
    assert ((run / "monitor.csv").read_text(), (run / lost).exists()) == (episodes, True)


def test_a_run_without_its_params_is_neither_mixed_in_nor_deleted(finished):
    for file in finished.rglob("params.json"):
        file.unlink()
    shutil.rmtree(finished / ID / "a2c" / "seed-1" / "checkpoints")
    before = model_times(finished)
    with warnings.catch_warnings(action="ignore"):
        other, bare = small(seeds=2, settings=TINY | {"gamma": 0.5})
    assert ("gamma was unset" in other.error, "already holds files" in bare.error) == (True, True)
    assert model_times(finished) == before


def test_a_locked_run_is_waited_for_only_while_its_worker_lives(monkeypatch):
    monkeypatch.setattr(leases, "MAX_SILENT_SECONDS", 0.6)
    (run := Path("out", ID, "a2c", "seed-0")).parent.mkdir(parents=True)
    Path("out/study.json").write_text('{"format_version": 1, "kind": "sweep", "purpose": {}}')
    with filelock.FileLock(run / ".job.lock"):
        assert "no sign of life" in small(seeds=1)[0].error
    has_lease = threading.Event()

    def work_on():
        with leases.Lease(run, Path("pulse")):
            has_lease.set()
            time.sleep(1.5)

    threading.Thread(target=work_on).start()
    has_lease.wait()
    assert small(seeds=1)[0].error is None


def test_a_renamed_study_stops_without_making_its_old_folder_again(monkeypatch):
    collect = pools.InlinePool.collect
    monkeypatch.setattr(pools.InlinePool, "collect", lambda *args: (collect(*args), Path("out").rename("new"))[0])
    with pytest.raises(FileError, match="was moved"):
        small()
    assert not Path("out").exists()


def test_a_folder_takes_one_study_at_a_time_and_of_one_kind():
    with StudyFolder(Path("out"), "sweep"), pytest.raises(FileError, match="Another study is running"):
        small()
    with pytest.raises(FileError, match="holds a sweep, not a tuning"), StudyFolder(Path("out"), "tuning"):
        pass
    Path("scores.csv").write_text("mine")
    with pytest.raises(FileError, match="holds files, and no study"):
        small(".")
    with pytest.raises(FileError, match="is a file"):
        small("scores.csv")


def test_a_failed_run_stops_no_other():
    bad, good = small(seeds=1, vary={"env_kwargs.broken": [True, False]})
    assert (bad.score, good.error) == (None, None)
    assert "KeyError: 'no such joint'" in bad.error
    assert "in step" in (bad.folder / "error.txt").read_text()


def test_a_run_that_kills_every_worker_is_given_up(monkeypatch):
    attempts = []

    def lose(pool, timeout):
        attempts.append(pool._waiting.popitem()[0])
        return {attempts[-1]: WorkerError("It died.")}

    monkeypatch.setattr(pools.InlinePool, "collect", lose)
    assert [each.error for each in small(seeds=1)] == ["It died. That was the last of 3 attempts."]
    assert len(attempts) == 3


def test_a_worker_that_lacks_the_folder_says_so(monkeypatch):
    monkeypatch.setattr(StudyFolder, "pulse", lambda folder, key: folder.path / ".live-elsewhere" / str(key))
    assert "Every machine needs it" in small(seeds=1)[0].error


def test_a_schedule_function_becomes_a_table():
    (cell,) = cells(settings={"learning_rate": lambda remaining: remaining / 2})
    assert cell.setup.settings["learning_rate"] == Schedule.linear(0.5)


@pytest.mark.parametrize(
    ("key", "listing", "expected"),
    [
        ("gamma", "0.9, 99e-2", [0.9, 0.99]),
        ("policy_kwargs.net_arch", "[64,64]", [[64, 64]]),
        ("policy_kwargs.net_arch", "[64,64],[8],dict(pi=[1,2],vf=[])", [[64, 64], [8], {"pi": [1, 2], "vf": []}]),
        ("train_freq", "4,(1,episode)", [4, (1, "episode")]),
        ("env_kwargs.name", "'a,b',\"[\",c", ["a,b", "[", "c"]),
        ("policy_kwargs.activation_fn", "ReLU,tanh", [torch.nn.ReLU, torch.nn.Tanh]),
    ],
)
def test_only_outer_commas_part_values(key, listing, expected):
    assert spelling.choices(key, listing) == expected


@given(st.lists(st.recursive(st.integers() | st.text("a,[]() "), st.lists, max_leaves=4), min_size=1, max_size=3))
def test_any_literals_survive_being_listed(values):
    assert [eval(part) for part in spelling._split("key", ",".join(map(repr, values)))] == values


def test_a_grid_has_every_combination_under_a_plain_name():
    Path("wide.yml").write_text("n_steps: 8")
    grid = cells(["ppo", "A2C"], ["wide.yml"], gamma="0.9,1.0", **{"policy_kwargs.net_arch": [[8, 8]]})
    assert [cell.path.as_posix() for cell in grid] == [
        f"CartPole-v1/{algorithm}_wide_gamma={gamma}_policy_kwargs.net_arch=8,8"
        for algorithm in ("ppo", "a2c")
        for gamma in (0.9, 1)
    ]
    assert grid[2].setup.settings == {"n_steps": 8, "gamma": 0.9, "policy_kwargs": {"net_arch": [8, 8]}}


@given(st.text(min_size=1))
def test_a_name_stays_within_its_folder(text):
    name = grids.slug(f"ppo {text}")
    assert Path(name).name == name
    assert len(name.encode()) < 120


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vary": {"gamma": "0.9,,1"}}, "Is a value or a bracket missing"),
        ({"vary": {"gamma": 0.9}}, "needs a list of values"),
        ({"vary": {"gamma": "[0.9,0.99]"}}, "gamma must be"),
        ({"vary": {"gamma": "0.9,0.90"}}, "are the same runs"),
        ({"vary": {"seed": [1, 2]}}, "are the same runs"),
        ({"vary": {"gama": [0.9]}}, "Did you mean 'gamma'"),
        ({"vary": {"n_steps": [4, 8]}}, "both set and varied"),
        ({"vary": {"gamma": range(101), "ent_coef": range(100)}}, "30,300 runs"),
        ({"vary": {"gamma": range(10**30)}}, "more than 10,000 values"),
        ({"settings": {"env_kwargs": {"broken": object()}}}, "able to resume"),
        ({"seeds": [1, 1]}, "all different"),
        ({"seeds": 0}, "seeds must be"),
        ({"eval_every": 129}, "never evaluated"),
        ({"algorithms": []}, "Name an algorithm"),
        ({"envs": "CartPol-v1"}, "CartPol"),
        ({"scheduler": "tcp://127.0.0.1:1"}, "Leave processes out"),
        ({"scheduler": "", "processes": None}, "tcp://HOST:PORT"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(changes, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)  # whatever happens, nothing connects
    with pytest.raises((SettingError, EnvError), match=words):
        small(**changes)
    assert not Path("out").exists()
