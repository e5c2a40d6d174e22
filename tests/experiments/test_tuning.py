import errno
import sys
from pathlib import Path

import optuna
import pytest
import torch

from paceline import NormalActionNoise, Schedule, from_config
from paceline.algorithms import ALGORITHMS
from paceline.errors import FileError, MissingExtraError, SettingError
from paceline.experiments.runs import Run
from paceline.experiments.studies import best_file, sweep, tune, tuning
from paceline.experiments.studies.jobs import Job
from paceline.experiments.studies.search_spaces import DEFAULT_SPACES, read_space
from paceline.experiments.studies.setups import Setup
from paceline.reporting.tables import read_numbers, read_rows
from tests.experiments.hazards import ID, TINY, ctrl_c_in_mid_run, essence

SPACE = {"env_kwargs.x": "uniform(0, 1)"}
USUAL = {"steps": 16, "eval_every": 8, "eval_episodes": 1, "settings": TINY, "processes": 0, "seeds": 1, "confirm": 0}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dial(out="out", **changes):
    return tune("a2c", "Dial-v0", out=out, **USUAL | {"space": SPACE} | changes)


def trials(out="out"):
    return read_rows(Path(out, "trials.csv"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return dial(tmp_path_factory.mktemp("odd?name%20#"), trials=11, confirm=2, finalists=1)


def test_the_best_trial_is_written_down_and_confirmed(unbroken):
    rows = trials(unbroken.file.parent)
    best = min((float(row["env_kwargs.x"]) for row in rows), key=lambda x: abs(x - 0.7))
    assert unbroken.settings == {"env_kwargs.x": best}
    assert unbroken.score == unbroken.trial_score == pytest.approx(-abs(best - 0.7))
    assert [each.seed for each in unbroken.confirmation] == [3, 4]
    agent = from_config(unbroken.file)
    assert (agent.envs.recipe["kwargs"], agent.n_steps, agent.budget.steps) == ({"x": best}, 16, 16)


def test_trials_below_the_median_stop_at_their_first_evaluation(unbroken):
    complete, pruned = [], 0
    for row in trials(unbroken.file.parent):
        score = float(row["score"])
        is_behind = len(complete) >= 5 and score < torch.tensor(complete).quantile(0.5)
        episodes = read_numbers(unbroken.file.parent / "trials" / row["trial"] / "seed-0" / "monitor.csv")["r"]
        assert (row["state"], len(episodes)) == (("pruned", 8) if is_behind else ("complete", 16))
        complete += [] if is_behind else [score]
        pruned += is_behind
    assert pruned


def test_an_interrupted_study_goes_on_as_an_unbroken_one(unbroken):
    with ctrl_c_in_mid_run(), pytest.raises(KeyboardInterrupt):
        dial(trials=11)
    assert trials()[-1]["state"] == "running"
    dial(trials=6)
    assert trials() == trials(unbroken.file.parent)[:6]
    with pytest.raises(FileError, match=r"space.env_kwargs.x was uniform\(0.0, 1.0\)"):
        dial(space={"env_kwargs.x": "uniform(0, 2)"})


def test_a_trial_scores_the_mean_of_its_seeds_and_pauses_change_nothing():
    options = USUAL | {"steps": 96, "eval_every": 40, "seeds": 2, "trials": 1, "confirm": 1, "eval_episodes": 2}
    tuned = tune("a2c", ID, out="paused", space={"gamma": "uniform(0.8, 0.9)"}, **options)
    plain = sweep(configs=tuned.file, seeds=2, out="plain", eval_every=40, eval_episodes=2, processes=0)
    assert tuned.trial_score == (plain[0].score + plain[1].score) / 2
    assert essence(each._replace(folder=Path(f"paused/trials/0/seed-{each.seed}")) for each in plain) == essence(plain)


def test_further_seeds_pick_the_winner_and_yet_others_confirm_it(monkeypatch):
    def score(job):
        x = job.setup.settings["env_kwargs"]["x"]
        return x if job.seed == 0 else -x - job.seed  # the trials' seed flatters

    monkeypatch.setattr(Job, "known_score", score)
    tuned = dial(trials=4, confirm=2)
    third = sorted(float(row["score"]) for row in trials())[-3]
    assert (tuned.settings, tuned.trial_score) == ({"env_kwargs.x": third}, third)
    assert tuned.score == pytest.approx(-third - 3.5)


def test_failed_trials_are_noted_and_end_the_study_only_in_a_row():
    assert dial(trials=4, space={"env_kwargs.x": [0.5, 2]}).settings == {"env_kwargs.x": 0.5}
    assert {(row["state"], "off the dial" in row["error"]) for row in trials()} == {("complete", False), ("fail", True)}
    with pytest.raises(SettingError, match=r"5 trials in a row failed.*off the dial"):
        dial("hopeless", space={"env_kwargs.x": "int(2, 9)"})


@pytest.mark.parametrize("stage", ["trials", "finalists"])
def test_a_full_disk_stops_the_study_and_judges_no_trial(monkeypatch, stage):
    train = Job._train

    def train_on_a_full_disk(job, *arguments):
        if stage in job.folder.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return train(job, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "_train", train_on_a_full_disk)
        with pytest.raises(FileError, match="No space left"):
            dial(trials=2, confirm=1)
    assert not Path("out/best.yml").exists()
    dial(trials=2, confirm=1)
    assert [row["state"] for row in trials()] == ["complete", "complete"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_accepts_its_whole_space(algorithm):
    for key, dimension in read_space(DEFAULT_SPACES[algorithm]).items():
        for value in dimension.extremes():
            assert getattr(ALGORITHMS[algorithm].Settings(**{key: value}), key) == value


def test_ranges_give_what_they_say():
    space = read_space({"a": "LOG(1e-4, 1e-2)", "b": "1-log(.001,.1)", "c": "pow2(8,32)", "d": {"e": "[1,2],[3]"}})
    trial = optuna.trial.FixedTrial({"a": 0.00123456, "1-b": 0.00123456, "log2(c)": 4, "d.e": "[1,2]"})
    assert [each.suggest(trial, key) for key, each in space.items()] == [0.00123, 0.99877, 16, [1, 2]]
    assert [each.log for each in trial.distributions.values() if hasattr(each, "log")] == [True, True, False]
    narrow = read_space({"a": "uniform(0.9990, 0.9995)"})["a"]
    assert narrow.suggest(optuna.trial.FixedTrial({"a": 0.99923456}), "a") == 0.999235


def test_a_user_changes_replaces_and_fixes_the_space():
    Path("space.toml").write_text('gamma = [0.9, 0.99]\n[policy_kwargs]\nactivation_fn = ["ReLU", "Tanh"]')
    own = tuning._space("ppo", "space.toml", {"n_epochs": "int(1,2)"}, {})
    assert list(own) == ["gamma", "n_epochs", "policy_kwargs.activation_fn"]
    assert own["policy_kwargs.activation_fn"].extremes() == [torch.nn.ReLU, torch.nn.Tanh]
    changed = tuning._space("ppo", None, {"Gamma": "0.5,0.6"}, {"n_epochs": 3})
    assert changed.keys() == DEFAULT_SPACES["ppo"].keys() - {"n_epochs"}
    assert changed["gamma"].extremes() == [0.5, 0.6]


def test_the_file_holds_classes_schedules_noise_and_tuples():
    settings = {
        "learning_rate": Schedule.linear(0.00123456789),
        "action_noise": NormalActionNoise([0.0], sigma=0.25),
        "train_freq": (1, "episode"),
        "policy_kwargs": {"activation_fn": torch.nn.ELU},
        "env_kwargs": {"g": (1, "1e3")},
    }
    setup = Setup.of(Run("td3", "Pendulum-v1", settings=settings), None, 1, 1)
    best_file.write(Path("best.yml"), setup, "")
    assert Setup.of(best_file.read_config("best.yml").run({}), None, 1, 1).identity == setup.identity


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ({"gamma": "uniform(0.9, 1.1)"}, "gamma must be"),
        ({"gamma": "uniform(1, 0)"}, "two rising numbers"),
        ({"gamma": "log(0, 1)"}, "above 0"),
        ({"gamma": "unifrom(0, 1)"}, "Choose from: uniform, log"),
        ({"n_envs": "pow2(3, 8)"}, "powers of two"),
        ({"n_envs": "int(1, 2.5)"}, "whole numbers"),
        ({"gamma": "0.9"}, "One value goes in --set"),
        ({"gama": "0.9,1"}, "Did you mean 'gamma'"),
        ({"n_steps": "4,8"}, "both set and searched"),
        ({"steps": "4,8"}, "can't be searched"),
        ({}, "nothing to search"),
    ],
)
def test_a_wrong_space_is_refused_before_any_trial(space, words):
    with pytest.raises(SettingError, match=words):
        dial(space=space)
    assert not Path("out").exists()


def test_optuna_is_an_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(MissingExtraError, match=r"\[tune\]"):
        dial()
