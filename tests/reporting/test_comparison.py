import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from paceline.errors import SettingError
from paceline.reporting.comparison import (
    interquartile_mean,
    normalized,
    performance_profile,
    probability_of_improvement,
)
from paceline.reporting.report import write_report
from paceline.reporting.report.comparing import with_comparisons
from paceline.reporting.report.groups import group_runs
from paceline.reporting.report.runs import find_runs, read_run
from paceline.reporting.report.sections import plan_sections

SEEDS = st.lists(st.integers(-5, 5), min_size=1, max_size=6)
A, B = np.random.default_rng(0).normal([[[0], [3]], [[0.5], [2]]], 1, (2, 2, 9))


def test_statistics_worked_by_hand():
    assert interquartile_mean([[1, 2, 3, 100], [-50, 4, 5, 6]]).value == pytest.approx((2 + 3 + 4 + 5) / 4)
    assert performance_profile([[1, 2], [2, 5]], [0, 1, 2, 5]).value.tolist() == [1, 0.75, 0.25, 0]
    # On the first env 1 beats nothing, and 3 beats 2 and ties with 3. On the second, 9 beats both.
    assert probability_of_improvement([[1, 3], [9]], [[2, 3], [0, 1]]).value == (1.5 / 4 + 1) / 2
    assert normalized([-10, 0, 30], -10, 30).tolist() == [0, 0.25, 1]
    assert normalized([4], 4, 4).tolist() == [0.5]


def test_an_env_with_more_seeds_weighs_no_more():
    assert interquartile_mean([[0, 0], [1] * 10]).value == pytest.approx(0.5)
    assert performance_profile([[0], [1] * 9], [0.5]).value == pytest.approx([0.5])


@given(st.integers(1, 4), st.integers(1, 9), st.integers(0, 99))
def test_the_iqm_is_scipys_trimmed_mean(envs, seeds, seed):
    scores = np.random.default_rng(seed).normal(size=(envs, seeds)).round(1)
    assert interquartile_mean(scores, 1).value == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))


@given(SEEDS, SEEDS)
def test_the_probability_is_mann_and_whitneys_u(x, y):
    u = stats.mannwhitneyu(x, y, method="asymptotic").statistic
    assert probability_of_improvement([x], [y], 1).value == pytest.approx(u / len(x) / len(y))


def trimmed(*envs, axis):
    return stats.trim_mean(np.concatenate(envs, axis), 0.25, axis=axis)


def above_one(*envs, axis):
    return np.mean(np.concatenate(envs, axis) > 1, axis)


def wins(a0, a1, b0, b1, axis):
    return (
        sum(stats.mannwhitneyu(a, b, axis=axis, method="asymptotic").statistic for a, b in ((a0, b0), (a1, b1))) / 162
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "samples"),
    [
        (lambda: interquartile_mean(A, 20_000), trimmed, A),
        (lambda: performance_profile(A, 1, 20_000), above_one, A),
        (lambda: probability_of_improvement(A, B, 20_000), wins, [*A, *B]),
    ],
)
def test_intervals_are_those_of_scipys_bootstrap_of_each_env(ours, theirs, samples):
    low, high = stats.bootstrap(tuple(samples), theirs, method="percentile", rng=1).confidence_interval
    assert ours()[1:] == pytest.approx((low, high), abs=0.03 * (high - low))


def test_an_interval_is_that_of_all_possible_resamples():
    envs = [[0, 1, 5], [2, 3, 11]]
    every = [
        stats.trim_mean(x + y, 0.25) for x, y in itertools.product(*(itertools.product(e, repeat=3) for e in envs))
    ]
    ends = np.round(interquartile_mean(envs, 50_000)[1:], 9)
    assert (np.percentile(every, [2.2, 97.2], method="lower") <= ends).all()
    assert (ends <= np.percentile(every, [2.8, 97.8], method="higher")).all()


def test_resampling_keeps_to_each_env_and_ignores_the_order_of_seeds():
    assert interquartile_mean([[0] * 4, [10] * 4]) == pytest.approx((5, 5, 5))
    assert interquartile_mean(A) == interquartile_mean(A[:, ::-1])


@pytest.mark.parametrize("scores", [[], [[]], [1, 2], [[1, math.nan]]])
def test_scores_of_another_form_are_refused(scores):
    with pytest.raises(SettingError, match="a list for each env"):
        interquartile_mean(scores)


def make_runs(root, algorithm, env, finals, steps=100, seconds=10, first_seed=0):
    """Each run is evaluated twice, and has half its final score at half its steps."""
    for seed, final in enumerate(finals, first_seed):
        folder = root / f"{algorithm}-{env}-{seed}"
        folder.mkdir()
        (folder / "params.json").write_text(json.dumps({"algorithm": algorithm, "env": env, "seed": seed}))
        rows = "".join(f"{steps * share},{seconds * share},{final * share}\n" for share in (0.5, 1))
        (folder / "evaluations.csv").write_text(f"step,seconds,mean_return\n{rows}")


def comparisons(root):
    sections = with_comparisons(plan_sections(group_runs([read_run(*each) for each in find_runs([root])])))
    return {section.env: topic for section in sections for topic in section.topics if topic.title == "Comparison"}


def bars(chart):
    return {bar.label: bar.estimate for bar in chart.bars}


def test_a_report_compares_on_each_env_and_across_them(tmp_path):
    make_runs(tmp_path, "ppo", "Small-v0", [6, 7, 8, 9, 10], seconds=40)
    make_runs(tmp_path, "a2c", "Small-v0", [0, 1, 2, 3, 4])
    make_runs(tmp_path, "ppo", "Large-v0", [0, 250, 500, 750, 1000], steps=1000)
    make_runs(tmp_path, "a2c", "Large-v0", [0, 250, 500, 750, 1000], steps=1000)
    make_runs(tmp_path, "dqn", "Large-v0", [5000], steps=1000)
    found = comparisons(tmp_path)
    means, chances, _, by_steps, by_time = found["Small-v0"].charts
    assert [each.mean for each in bars(means).values()] == pytest.approx([8, 2])
    assert bars(chances) == {"PPO over A2C": (1, 1, 1)}
    assert found["Small-v0"].caption.startswith("PPO beats A2C")
    assert by_steps.lines[1].curve.mean == pytest.approx([4, 8])
    assert [line.curve.steps[[0, -1]].tolist() for line in by_time.lines] == [[5, 10], [20, 40]]
    assert "can't tell A2C from PPO" in found["Large-v0"].caption
    assert "DQN has too few seeds to tell" in found["Large-v0"].caption

    means, chances, _, by_steps, _ = found["Across 2 envs"].charts
    assert bars(means)["PPO"].mean == pytest.approx((0.5 + 0.6 + 0.7 + 0.75 + 0.8 + 0.9) / 6)
    assert bars(chances)["PPO over A2C"].mean == 0.75
    assert by_steps.across == "Percent of each env's steps"
    page = write_report(tmp_path, tmp_path / "report.html").read_text()
    assert page.index("<h1>Large-v0, Small-v0</h1>") < page.index("Across 2 envs") < page.index("IQM return by time")


def test_too_few_seeds_get_no_interval_and_no_verdict(tmp_path):
    make_runs(tmp_path, "ppo", "Toy-v0", [9])
    make_runs(tmp_path, "a2c", "Toy-v0", [1])
    assert comparisons(tmp_path)["Toy-v0"][1:3] == ("One seed is too few to tell which is better. It takes 5.", [])
    make_runs(tmp_path, "ppo", "Toy-v0", [7, 8, 10], first_seed=1)
    make_runs(tmp_path, "a2c", "Toy-v0", [0, 2, 3], first_seed=1)
    topic = comparisons(tmp_path)["Toy-v0"]
    assert topic.caption.startswith("Every method has too few seeds to tell")
    assert bars(topic.charts[0])["PPO"] == pytest.approx((8.5, 8.5, 8.5))


def test_methods_are_compared_at_the_same_step_and_short_runs_are_named(tmp_path):
    make_runs(tmp_path, "ppo", "Toy-v0", [20, 20], steps=200)
    make_runs(tmp_path, "a2c", "Toy-v0", [12, 12], steps=100)
    make_runs(tmp_path, "a2c", "Toy-v0", [99], steps=40, first_seed=2)
    make_runs(tmp_path, "a2c", "Toy-v0", [99], steps=400, first_seed=3)
    topic = comparisons(tmp_path)["Toy-v0"]
    assert {label: each.mean for label, each in bars(topic.charts[0]).items()} == {"A2C": 12, "PPO": 10}
    assert "at 100 steps. 2 runs of A2C on Toy-v0 had no score there" in topic.caption


def test_one_slow_start_hides_no_curve(tmp_path):
    make_runs(tmp_path, "ppo", "Toy-v0", [8, 8, 8])
    make_runs(tmp_path, "ppo", "Toy-v0", [8], seconds=1000, first_seed=3)
    make_runs(tmp_path, "a2c", "Toy-v0", [2, 2])
    curve = comparisons(tmp_path)["Toy-v0"].charts[-1].lines[1].curve
    assert (curve.steps[0], *curve.mean[:2]) == pytest.approx((5, 4, 8))


def test_without_evaluations_training_returns_count(tmp_path):
    make_runs(tmp_path, "ppo", "Toy-v0", [0, 0])
    make_runs(tmp_path, "a2c", "Toy-v0", [0, 0])
    for folder in tmp_path.iterdir():
        (folder / "monitor.csv").write_text(f"#{{}}\nr,l,t\n1,10,1\n{5 if 'ppo' in folder.name else 3},10,2\n")
        if "a2c" in folder.name:
            (folder / "evaluations.csv").unlink()
    topic = comparisons(tmp_path)["Toy-v0"]
    assert "training return at 20 steps" in topic.caption
    assert [line.curve.mean[-1] for line in topic.charts[-1].lines] == [3, 5]
