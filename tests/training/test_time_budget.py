"""Budgets of time. The clock here is the env's: each step takes a hundredth of a second."""

import json
import time
import types

import pytest

import paceline
from paceline import DQN, PPO, Callback, Evaluator, Schedule
from paceline.errors import SettingError
from paceline.experiments.configs import read_config
from paceline.training import clock
from tests.probes import Steady, name_of, reloaded, small, usual_actions


@pytest.fixture
def slow(monkeypatch):
    """Makes an env whose steps are all that takes time."""
    now = [0.0]
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    class Slow(Steady):
        seconds = 0.01

        def step(self, action):
            now[0] += self.seconds
            return super().step(action)

    return lambda: Slow(usual_actions(PPO))


def free():
    return Steady(usual_actions(PPO))


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_update_end(self, agent):
        self.seen.append((agent.seconds, agent.numbers["learning_rate"]))


@pytest.mark.parametrize("cls", [PPO, DQN], ids=name_of)
def test_it_ends_on_time_and_schedules_follow(cls, slow):
    agent, rates = small(cls, slow, learning_rate=Schedule.linear(0.02)), Rates()
    agent.learn(total_seconds=20, callback=rates)
    assert 2000 <= agent.num_timesteps <= 2003
    assert (agent.progress_remaining, agent.stop_reason) == (0, None)
    assert len(rates.seen) > 30
    assert [rate for _, rate in rates.seen] == pytest.approx([0.02 - t / 1000 for t, _ in rates.seen], abs=5e-5)
    assert reloaded(agent).progress_remaining == 0


def test_the_first_limit_ends_it_and_a_later_budget_is_additional(slow):
    agent = small(DQN, slow).learn(50, total_seconds=20)
    assert agent.num_timesteps == 50
    agent.learn(10**9, total_seconds=1, reset_num_timesteps=False)
    assert agent.num_timesteps == pytest.approx(150, abs=3)


def test_fast_steps_at_first_dont_make_it_miss_the_end(slow):
    class Braking(Callback):
        def on_update_end(self, agent):
            env.seconds = 0.1 if agent.n_updates else 1e-6

    agent = small(DQN, env := slow(), learning_starts=3000).learn(total_seconds=1, callback=Braking())
    assert agent.seconds < 1.25


def test_evaluations_by_the_time_and_at_the_end(slow):
    agent = small(PPO, slow).learn(total_seconds=5, callback=Evaluator(free, "2s", 1))
    assert [row["seconds"] for row in agent.evaluations] == pytest.approx([2, 4, 5], abs=0.04)
    agent = small(PPO, slow).learn(total_seconds=4, eval_env=free, eval_freq="2s")
    assert [row["seconds"] for row in agent.evaluations] == pytest.approx([2, 4], abs=0.04)


def test_a_resumed_run_spends_only_what_is_left(slow, tmp_path):
    class Stopper(Callback):
        interval = 100

        def on_interval(self, agent):
            agent.stop()

    small(PPO, slow).learn(total_seconds=3, callback=[Stopper(), Evaluator(free, "2s", 1)], out=tmp_path)
    assert json.loads((tmp_path / "params.json").read_text())["seconds"] == 3
    for total, evaluations in [(None, [2, 3]), (None, [2, 3]), (3, [2, 3]), (5, [2, 3, 4, 5])]:
        agent = paceline.resume(tmp_path, slow, eval_env=free, total_seconds=total)
        assert [row["seconds"] for row in agent.evaluations] == pytest.approx(evaluations, abs=0.1)
        assert agent.num_timesteps == pytest.approx(100 * evaluations[-1], abs=10)
    with pytest.raises(SettingError, match="larger total"):
        paceline.resume(tmp_path, slow, eval_env=free, total_seconds=1)


def test_a_compiled_loop_ends_on_the_real_clock():
    agent = small(DQN, "CartPole-v1", compile_env=True).learn(200)
    start = time.perf_counter()
    agent.learn(total_seconds=0.3)
    assert time.perf_counter() - start >= 0.3
    assert agent.progress_remaining == 0


@pytest.mark.parametrize("seconds", [0, -1, "soon", float("nan"), float("inf"), True, Schedule.linear(1)])
def test_what_is_no_time_is_refused(seconds):
    with pytest.raises(SettingError, match="total_seconds must be a number above 0"):
        small(PPO, free).learn(total_seconds=seconds)


def test_an_override_that_counts_steps_is_refused():
    class Counting(DQN):
        def _update_current_progress_remaining(self, steps, total):
            self._current_progress_remaining = 1 - steps / total

    with pytest.raises(SettingError, match="_update_current_progress_remaining"):
        small(Counting, free).learn(total_seconds=1)


def test_minutes_take_the_place_of_the_presets_steps(tmp_path):
    (file := tmp_path / "ppo.yml").write_text("algorithm: ppo\nenv: CartPole-v1\npreset: true\nminutes: 2\n")
    budgets = [({}, {}), ({"steps": 7}, {}), ({}, {"steps": 7}), ({}, {"minutes": "1e-1"})]
    runs = [read_config(file).run(changes, **options) for changes, options in budgets]
    assert [(run.steps, run.seconds) for run in runs] == [(None, 120), (7, 120), (7, None), (None, 6)]


def test_a_sweep_by_minutes_scores_the_last_weights_and_isnt_repeated(tmp_path):
    arguments = {"seeds": 1, "out": tmp_path, "minutes": 0.005, "eval_episodes": 1, "processes": 0}
    (result,) = paceline.sweep("a2c", "CartPole-v1", **arguments)
    agent = paceline.Agent.load(result.folder / "model.zip")
    assert (agent.evaluations[-1]["step"], agent.evaluations[-1]["mean_return"]) == (agent.num_timesteps, result.score)
    assert paceline.sweep("a2c", "CartPole-v1", **arguments) == [result]
    with pytest.raises(paceline.PacelineError, match=r"minutes was 0\.005"):
        paceline.sweep("a2c", "CartPole-v1", **arguments | {"minutes": 1})
