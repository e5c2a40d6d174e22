"""The folders of a run, a sweep and a tuning study, as the first release wrote them, open and go on."""

import shutil
from pathlib import Path

import pytest

import paceline
from paceline.experiments.opening import open_diagnosis
from paceline.experiments.studies.dispatch import Dispatcher
from paceline.pools import InlinePool
from paceline.reporting.tables import read_numbers, read_table
from paceline.training.callbacks import tracking

TINY = {"engine": "eager", "n_steps": 8, "policy_kwargs": {"net_arch": []}}
STUDY = {"steps": 16, "eval_every": 16, "eval_episodes": 1, "settings": TINY, "preset": False, "processes": 0}

pytestmark = pytest.mark.filterwarnings("ignore:Results may differ in their last bits", "ignore::DeprecationWarning")


@pytest.fixture
def unpack(tmp_path):
    return lambda name: shutil.unpack_archive(Path(__file__).with_name(f"{name}-1.tar.xz"), tmp_path) or tmp_path / name


class Notes(paceline.Callback):
    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_run_resumes_with_its_logs_and_its_callbacks_state(unpack):
    run = unpack("run")
    before = {name: (run / name).read_bytes() for name in ("monitor.csv", "evaluations.csv", "progress.jsonl")}
    rows = read_table(run / "progress.csv")  # which gains columns
    agent = paceline.resume(run, total_timesteps=48, callback=(notes := Notes()))
    assert (agent.num_timesteps, notes.count, agent.best_model) == (48, 4, run / "best_model.zip")
    assert all((now := (run / name).read_bytes()).startswith(data) and now != data for name, data in before.items())
    after = read_table(run / "progress.csv")
    assert len(after) > len(rows)
    assert all(old.items() <= new.items() for old, new in zip(rows, after, strict=False))
    assert read_table(run / "progress.csv")[0]["note|text"] == '=row 1; "a", b'
    assert read_numbers(run / "evaluations.csv")["step"] == [16, 32, 48]


def test_self_play_resumes_with_its_pool(unpack):
    run = unpack("game")
    assert open_diagnosis(run).steps == 70
    assert tracking._ids_in(run / "trackers.json") == {"wandb": "a1b2c3d4"}
    league = paceline.resume(run, total_timesteps=71).envs.company.state_dict()
    assert (league["rating"], [name for name, _ in league["ratings"]]) == (pytest.approx(1201, abs=1), ["#60", "#80"])


def test_a_pretrained_model_goes_on_near_its_clone():
    agent = paceline.A2C.load(Path(__file__).with_name("model-2-pretrained.zip"), "CartPole-v1")
    clone = agent.variables["clone"].clone()
    assert agent.learn(490, reset_num_timesteps=False).variables["clone"].equal(clone)
    assert agent.variables["cloning_share"][0].item() == pytest.approx(0.5**0.1)


def test_a_run_can_be_overwritten_whole(unpack):
    paceline.A2C("MlpPolicy", "CartPole-v1", **TINY).learn(8, paceline.RunFolder(run := unpack("run"), overwrite=True))
    assert not [*run.glob("best_model.zip"), *run.glob("*.jsonl"), *run.glob("checkpoints/*32.zip")]


def test_a_sweep_keeps_its_run_and_adds_another(unpack):
    model = next((study := unpack("sweep")).rglob("model.zip"))
    before = model.read_bytes()
    old, new = paceline.sweep("a2c", "CartPole-v1", seeds=2, out=study, **STUDY)
    assert (old.score, new.error, model.read_bytes()) == (10, None, before)


def test_tuning_keeps_its_trial_and_adds_another(unpack):
    study, space = unpack("tuning"), {"gamma": "uniform(0.8, 0.9)"}
    paceline.tune("a2c", "CartPole-v1", trials=2, seeds=1, confirm=0, space=space, out=study, **STUDY)
    old, new = read_table(study / "trials.csv")
    assert (old["gamma"], old["score"], new["state"]) == ("0.854", "10.0", "complete")


def test_auto_goes_on_with_its_plan(unpack, monkeypatch):
    monkeypatch.setattr(Dispatcher, "_make_pool", lambda _: InlinePool())
    settings = {"compile_env": False, "engine": "eager"}
    agent = paceline.auto("CartPole-v1", 0.01, out=unpack("auto"), seed=0, settings=settings)
    assert (type(agent), agent.n_envs, agent.budget.seconds) == (paceline.DQN, 3, 0.3)
