import dataclasses
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import paceline as library
from paceline.errors import PacelineError
from paceline.experiments import values
from paceline.experiments.automatic import judging, measuring, recipes
from paceline.experiments.env_plan import EnvPlan
from paceline.experiments.runs import Run
from paceline.experiments.studies import dispatch
from paceline.experiments.studies.setups import Setup
from paceline.pools import InlinePool
from paceline.reporting.tables import read_rows
from tests.cli.test_commands import paceline  # noqa: F401
from tests.probes import UNIT, Bandit, Sampled, small, weights

VECTOR, IMAGE = spaces.Box(-1, 1, (4,), np.float32), spaces.Box(0, 255, (36, 36, 3), np.uint8)
FACTS = measuring.Facts(VECTOR, UNIT, False, 1e-6, 1e-5, None, 16, 100, False, True)


@pytest.fixture
def inline(monkeypatch):
    """Starting workers would take longer than the training."""
    monkeypatch.setattr(dispatch.Dispatcher, "_make_pool", lambda _: InlinePool())


@pytest.mark.parametrize(
    ("changes", "algorithms", "threads"),
    [
        ({}, ["ppo", "sac"], 1),
        ({"step_seconds": 1e-4}, ["sac"], 2),
        ({"step_seconds": 1e-4, "is_sparse": True}, ["ppo"], 2),
        ({"step_seconds": 1e-4, "is_sparse": True, "is_shaped": False}, ["sac"], 2),
        ({"step_seconds": 10.0, "not_compiled": "no"}, ["sac", "ppo"], 1),
        ({"action_space": spaces.Discrete(3), "has_masks": True}, ["ppo", "dqn"], 1),
        ({"action_space": spaces.Discrete(3), "step_seconds": 1e-3}, ["dqn", "ppo"], 1),
        ({"action_space": spaces.MultiDiscrete([2, 3]), "has_masks": True}, ["ppo"], 1),
        ({"action_space": spaces.Box(-np.inf, np.inf, (2,))}, ["ppo"], 1),
        ({"observation_space": spaces.Dict(a=VECTOR, b=spaces.Discrete(3))}, ["ppo", "sac"], 1),
        ({"observation_space": spaces.Dict(a=VECTOR, b=IMAGE)}, ["ppo"], 2),
        ({"observation_space": IMAGE}, ["ppo"], 2),
    ],
)
def test_each_kind_of_env_gets_recipes_that_can_be_built(changes, algorithms, threads):
    facts = dataclasses.replace(FACTS, **changes)
    chosen, its_threads = recipes.choose(facts, 60, cores=2)
    assert ([each.algorithm for each in chosen], its_threads) == (algorithms, threads)
    for each in chosen:
        run = Run(each.algorithm, "Any-v0", settings=values.parse_within("", each.settings), use_preset=False)
        env = Sampled(facts.observation_space, facts.action_space)
        agent = library.algorithms.ALGORITHMS[each.algorithm](
            run.policy, env, **run.agent_settings | {"compile_env": False}
        )
        assert agent.policy.use_masking == facts.has_masks


def test_masks_in_the_info_are_found():
    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    facts = [measuring.measure(EnvPlan(name), 0, may_compile=False) for name in (taxi, "FrozenLake-v1")]
    assert [(each.has_masks, each.time_limit) for each in facts] == [(True, 200), (False, 100)]


def test_an_env_with_mixed_actions_is_measured():
    actions = spaces.Dict(amount=UNIT, gears=spaces.MultiDiscrete([2, 3]))
    gym.register(
        "tests/Mixed-v0", lambda: gym.wrappers.TransformAction(Sampled(UNIT, UNIT), lambda x: x["amount"], actions)
    )
    assert measuring.measure(EnvPlan("tests/Mixed-v0"), 0, may_compile=False).action_space == actions


def test_sparse_inputs_and_shaped_rewards_are_found():
    facts = [measuring.measure(EnvPlan(name), 0, may_compile=False) for name in ("Pendulum-v1", "FrozenLake-v1")]
    assert [(each.is_sparse, each.is_shaped) for each in facts] == [(False, True), (False, False)]


def test_policies_are_judged_on_the_same_episodes(tmp_path):
    files = [tmp_path / f"{name}.zip" for name in "abc"]
    for file, seed in zip(files, (0, 1, 0), strict=True):
        agent = small(library.PPO, "Pendulum-v1", seed=seed)
        agent.policy.log_std.data += files.index(file)  # so the third is no copy, though it acts as the first does
        agent.save(file)
    (copy := tmp_path / "copy.zip").write_bytes(files[0].read_bytes())
    setup = Setup.of(Run("ppo", "Pendulum-v1", settings={"env_kwargs": {"max_episode_steps": 5}}), None, 1)
    ranking = judging.judge([*files, copy], setup, 0, 0.2)
    assert copy not in ranking
    a, b, c = (ranking[file].returns.tolist() for file in files)
    assert a == c != b
    assert len(set(a)) == len(a) == len(b) >= 5
    assert (means := [each.mean_return for each in ranking.values()]) == sorted(means, reverse=True)


def test_one_call_finds_the_best_arm_of_an_env_without_an_id(tmp_path, inline):
    def make():
        return Bandit(spaces.Discrete(4), lambda action: action == 2)

    options = {"out": tmp_path, "seed": 1, "cores": 2, "settings": {"compile_env": False, "gamma": 0.5}}
    agent = library.auto(make, 0.02, **options)
    assert agent.gamma == 0.5
    scores = read_rows(tmp_path / "scores.csv")
    assert {row["model"].split("/")[1] for row in scores} == {"dqn", "ppo"}
    assert float(scores[0]["mean_return"]) == (agent.predict(np.ones(1), deterministic=True)[0] == 2)
    assert (tmp_path / "model.zip").read_bytes() == (tmp_path / scores[0]["model"]).read_bytes()
    assert weights(library.auto(make, 0.02, **options)).equal(weights(agent))
    with pytest.raises(PacelineError, match=r"minutes was 0\.02"):
        library.auto(make, 1, **options)


def test_the_command_leaves_a_run_that_the_others_take(paceline, inline, tmp_path):  # noqa: F811
    code, output, errors = paceline("train auto CartPole-v1 --minutes 0.02 --out run --env-arg max_episode_steps=20")
    assert code == 0, errors
    assert all(words in errors for words in ("µs compiled", "Trying ", "n_envs=", "The best is candidates/"))
    assert "paceline evaluate run" in output
    assert paceline("evaluate run --episodes 2")[0] == paceline("report run")[0] == paceline("resume run")[0] == 0
    assert paceline("train --config run/settings.yml --steps 64 --out again")[0] == 0
    assert json.loads((tmp_path / "again/params.json").read_text())["env_kwargs"] == {"max_episode_steps": 20}
    for command, cure in [
        ("train auto CartPole-v1", "needs an env and --minutes"),
        ("train auto CartPole-v1 --minutes 1 --steps 5", "auto takes no --steps"),
        ("train auto CartPole-v1 --minutes soon", "minutes must be a number"),
        ("train auto CartPole-v1 --minutes 1 --set gama=0.9", "gamma"),
        ("resume run --minutes 3", "resume a run in run/candidates"),
        ("sweep auto --env CartPole-v1 --seeds 1 --out study", "paceline train auto"),
    ]:
        code, _, errors = paceline(command)
        assert (code, cure in errors) == (1, True), errors
