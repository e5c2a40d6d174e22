"""Faults that are planted in tiny envs. benchmarks/diagnosis.py measures the rates on real ones."""

import json
import logging

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paceline as library
from paceline import A2C, DQN, PPO, TD3
from paceline.common.env_util import make_vec_env
from paceline.common.vec_env import VecNormalize
from paceline.errors import FileError
from paceline.reporting import write_report
from paceline.reporting.report import watching
from paceline.training.diagnosis.record import Returns
from tests.cli.test_commands import paceline  # noqa: F401
from tests.probes import UNIT, reloaded, small, weights

STEPS = 3200


class Signs(gym.Env):
    """Pays for an action on the side of the first input. The second is noise, or the time."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Discrete(2)

    def __init__(self, gain=1.0, pay=1.0, terminates=False, clock=False, deaf=False, actions=None):
        self.gain, self.pay, self.terminates, self.clock, self.deaf = gain, pay, terminates, clock, deaf
        self.action_space = actions or self.action_space

    def observe(self):
        self.sign, other = self.np_random.normal(size=2)
        return np.float32([self.sign, self.gain * (self.time / 10 if self.clock else other)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        is_right = (self.np_random.normal() if self.deaf else np.sum(action)) > 0
        reward, self.time = self.pay * float(is_right == (self.sign > 0)), self.time + 1
        return self.observe(), reward, self.time == 10 and self.terminates, self.time == 10 and not self.terminates, {}


gym.register("tests/Signs-v0", Signs)


def trained(cls=PPO, env=None, **settings):
    usual = {"n_envs": 4, "learning_rate": 3e-3, "gamma": 0.8} | (
        {"n_steps": 32, "batch_size": 128} if cls is PPO else {}
    )
    return small(cls, lambda: Signs(**env or {}), **usual | settings).learn(STEPS)


def kinds(agent):
    return [each.kind for each in agent.diagnose()]


@pytest.mark.parametrize(
    ("cls", "env", "settings"),
    [
        (PPO, {}, {}),
        (DQN, {"terminates": True, "clock": True}, {}),
        (A2C, {"gain": 3e4, "pay": 6e4}, {"normalize": True}),
    ],
)
def test_a_healthy_run_has_no_finding(cls, env, settings, caplog):
    assert (trained(cls, env, **settings).diagnose(), caplog.messages) == ([], [])


@pytest.mark.parametrize(
    ("kind", "cls", "env", "settings", "evidence"),
    [
        ("input_scale", PPO, {"gain": 3e4}, {}, "observation[1] is up to 2"),
        ("input_scale", PPO, {"gain": 1e-6}, {}, "range of observation[1]"),
        ("reward_scale", DQN, {"pay": 6e4}, {}, "normalize=True"),
        ("reward_scale", PPO, {"pay": 5e-6}, {}, "Multiply the rewards by 200,000"),
        ("constant_input", PPO, {"gain": 0}, {}, "observation[1] never changed"),
        ("no_reward", PPO, {"pay": 0}, {}, "every episode a return of 0"),
        ("time_limit", A2C, {"terminates": True}, {}, "exactly 10 steps"),
        ("policy_still", PPO, {}, {"learning_rate": 1e-8}, "which is now 1e-08"),
        ("policy_still", DQN, {}, {"learning_starts": 10**4}, "no update"),
        ("policy_jumps", PPO, {"deaf": True}, {"learning_rate": 0.5}, "Lower learning_rate"),
        ("critic_diverges", DQN, {}, {"gamma": 1.0, "target_update_interval": 1, "learning_rate": 0.3}, "no return"),
        ("critic_explains_nothing", PPO, {"deaf": True}, {"critic_learning_rate": 0, "normalize": True}, "explains"),
        ("entropy_collapse", PPO, {"deaf": True}, {"ent_coef": -9, "learning_rate": 0.03}, "stopped exploring"),
        ("actions_at_bounds", PPO, {"deaf": True, "actions": gym.spaces.Box(-0.01, 0.01)}, {}, "RescaleAction"),
        ("action_scale", PPO, {"deaf": True, "actions": gym.spaces.Box(-1e3, 1e3)}, {}, "cover only 0."),
        ("dead_units", TD3, {"actions": UNIT, "deaf": True}, {"learning_rate": 1.0}, "100% of the units of policy."),
        (
            "fall_from_best",
            PPO,
            {},
            {"ent_coef": library.Schedule([(0.5, 0), (0.51, 99)]), "learning_rate": 0.02},
            "fallen",
        ),
        ("no_gain", PPO, {"deaf": True}, {}, "of the untrained agent"),
    ],
)
@pytest.mark.thinned(2)
def test_a_fault_is_named_once_with_its_evidence(kind, cls, env, settings, evidence, caplog):
    found = {each.kind: each.message for each in trained(cls, env, **settings).diagnose()}
    assert evidence in found[kind]
    assert sum(message.endswith(found[kind][-40:]) for message in caplog.messages) == 1


@pytest.mark.parametrize("cls", [A2C, DQN])
def test_watching_changes_no_result_and_can_be_turned_off(cls, caplog):
    watched = trained(cls, {"terminates": True})
    caplog.clear()
    plain = trained(cls, {"terminates": True}, diagnostics=False)
    assert weights(watched).equal(weights(plain))
    assert (kinds(watched), kinds(plain), caplog.messages) == (["time_limit"], ["not_watched"], [])


def test_findings_are_saved_and_not_said_again_and_belong_to_their_env(caplog):
    agent = trained(env={"gain": 3e4})
    loaded = reloaded(agent, env=lambda: Signs(gain=3e4), n_envs=1)
    assert loaded.diagnose() == agent.diagnose() != []
    caplog.clear()
    assert "input_scale" in kinds(loaded.learn(500, reset_num_timesteps=False))
    assert "typical size" not in caplog.text
    loaded.set_env(Signs)
    assert kinds(loaded.learn(500)) == []


def test_an_agent_that_starts_out_perfect_has_no_finding():
    library.Sampler(Signs, lambda x: (x[:, 0] > 0).astype(int), data := []).collect(50)
    agent = small(A2C, lambda: gym.wrappers.TransformReward(Signs(), lambda _: 1.0), n_envs=8)
    assert agent.pretrain(data, epochs=1, critic_updates=0).learn(STEPS).diagnose() == []


def test_what_vec_normalize_scales_is_no_fault():
    env = VecNormalize(make_vec_env(Signs, 2, env_kwargs={"gain": 3e4, "pay": 6e4}))
    assert kinds(small(DQN, env).learn(600)) == []


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=4), min_size=1, max_size=4))
def test_pooled_returns_are_those_of_all_the_episodes(groups):
    pooled = Returns.pooled([Returns(len(each), np.mean(each), np.var(each)) for each in groups])
    every = np.concatenate(groups)
    assert pooled == pytest.approx((len(every), every.mean(), every.var()), abs=1e-3)


def test_the_commands_go_from_a_check_to_a_report(paceline, tmp_path, caplog):  # noqa: F811
    code, output, _ = paceline("check tests/Signs-v0 --env-arg pay=6e-6")
    assert code == 0
    assert all(
        words in output for words in ("largest reward is of size 6e-06", "µs in Python", "It compiles", "length 10.0")
    )
    train = f"train a2c tests/Signs-v0 --steps {STEPS} --set n_envs=4 --seed 0 --env-arg gain=3e4 --out"
    assert "The diagnosis found input_scale" in paceline(f"{train} run")[2]
    assert paceline(f"{train} plain --set diagnostics=false")[0] == 0
    assert weights(A2C.load("run/model.zip")).equal(weights(A2C.load("plain/model.zip")))
    for source in ("run", "run/model.zip"):
        findings = json.loads(paceline(f"diagnose {source} --json")[1])
        assert (findings[0]["kind"], [*findings[0]]) == ("input_scale", ["kind", "message"])
    assert paceline("diagnose plain")[1].startswith("not_watched: ")
    assert json.loads((tmp_path / "run/diagnosis.json").read_text())["baseline"] == pytest.approx(5, abs=1.5)
    page = write_report("run").read_text()
    assert page.index("Input scale") < page.index("Training return")
    assert all(words in page for words in ("random policy", 'class="histogram"', "<td>observation[1]</td>"))
    (tmp_path / "run/diagnosis.json").write_text('{"format_version": 1}')
    assert "is damaged" in paceline("diagnose run")[2]


def test_a_mistake_fails_the_check_but_only_warns_in_training(paceline):  # noqa: F811
    class Narrow(Signs):
        observation_space = gym.spaces.Box(0, 1, (2,))

    gym.register("tests/Narrow-v0", Narrow, disable_env_checker=True)
    code, output, _ = paceline("check tests/Narrow-v0")
    assert (code, "Mistake: " in output) == (1, True)
    with pytest.warns(library.envs.EnvWarning, match="its space allows 0 to 1"):
        assert paceline("train a2c tests/Narrow-v0 --steps 200")[0] == 0


def test_a_watched_page_follows_its_run_and_stops_reloading(tmp_path, monkeypatch):
    agent, out, pages, said = small(A2C, Signs), tmp_path / "page.html", [], []

    def wait(_):
        pages.append(out.read_text() if out.exists() else None)
        if len(pages) == 2:
            raise KeyboardInterrupt
        agent.learn(20, out=tmp_path / "run")

    monkeypatch.setattr(watching.time, "sleep", wait)
    with pytest.raises(KeyboardInterrupt):
        watching.watch_report([tmp_path / "run"], out, said.append)
    assert (pages[0], 'http-equiv="refresh"' in pages[1], "refresh" in out.read_text()) == (None, True, False)
    assert [each.split()[0] for each in said] == ["Waiting.", "Wrote"]


def test_a_notebook_shows_results_and_can_run_a_cell_again(tmp_path):
    class Printer:
        text = (shown := []).append

    agent = small(A2C, Signs).learn(10, out=tmp_path / "run")
    with pytest.raises(FileError, match="overwrite=True"):
        agent.learn(10, out=tmp_path / "run")
    agent.learn(10, out=tmp_path / "run", overwrite=True)
    for result in (library.evaluate(agent, Signs, 2), agent.explain()):
        result._repr_pretty_(Printer, False)
        assert Printer.shown.pop() == str(result)
    report = write_report(tmp_path / "run", tmp_path / "page.html")
    assert (report, report.parent._repr_html_()) == (tmp_path / "page.html", None)
    assert report._repr_html_().startswith('<iframe sandbox srcdoc="&lt;!doctype html&gt;')


def test_the_findings_logger_can_be_silenced(caplog):
    with caplog.at_level(logging.ERROR, "paceline.diagnosis"):
        assert (kinds(small(A2C, lambda: Signs(gain=1e5), n_envs=16).learn(400)), caplog.messages) == (
            ["input_scale"],
            [],
        )
