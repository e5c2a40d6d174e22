import functools
import json
import runpy

import gymnasium as gym
import numpy as np
import pytest
import torch

import paceline as library
from paceline import A2C, DQN, PPO, SAC, Lineup, Sampler, evaluate
from paceline.common.evaluation import evaluate_policy
from paceline.errors import EnvError, SettingError, SpaceError
from paceline.multiagent.league import expected_score
from paceline.reporting import write_report
from paceline.reporting.tables import read_rows
from tests.cli.test_commands import paceline  # noqa: F401
from tests.imitation.test_pretraining import StopAt
from tests.multiagent.games import Ledger, Nim, Shifts, Signals, best_nim
from tests.probes import reloaded, small, weights

HERE = "tests.multiagent.games"
MAPPO = {"policy_kwargs": {"critic_only_keys": ["state"]}}
QUICK = {"n_steps": 32, "batch_size": 128, "learning_rate": 5e-3, "n_envs": 8}


def zeros(observations):
    return np.zeros(len(observations), int)


def rows(env, steps):
    Sampler(env, zeros, buffer := []).collect(steps)
    return [
        (each.observation[i].tolist(), each.reward[i], each.next_observation[i].tolist(), *ends)
        for each in buffer
        for i, ends in enumerate(zip(each.terminated, each.truncated, strict=True))
    ]


@pytest.mark.parametrize("ending", ["terminations", "truncations"])
def test_a_move_earns_what_arrives_until_the_next_turn_and_seats_alternate(ending):
    on, end = (False, False), (ending == "terminations", ending == "truncations")
    assert rows(Ledger(ending), 5) == [
        ([0, 0], 10, [0, 1], *on),
        ([0, 1], 1100, [0, 3], *on),
        ([0, 3], 110_000, [0, 5], *end),
        ([1, 2], 22_220 - 220, [1, 4], *on),  # what came before its first move is no move's
        ([1, 4], 200_000, [1, 5], *end),
    ]


def test_a_match_counts_all_that_a_side_got():
    match = evaluate(zeros, Ledger, 4, against="random")
    assert (sorted(match.returns), match.wins, match.draws, match.losses) == ([111_110] * 2 + [222_220] * 2, 2, 0, 2)
    assert evaluate(zeros, Ledger, 3).returns.tolist() == [166_665] * 3


def test_agents_leave_and_join_and_one_that_never_comes_holds_nothing_up():
    found = rows(Shifts(), 8)
    on = False, False
    assert found[:8] == found[8:] == [
        ([0, 0], 1, [0, 1], *on),
        ([1, 0], 2, [1, 1], *on),
        ([0, 1], 1, [0, 2], *on),
        ([1, 1], 2, [1, 1], True, False),
        ([0, 2], 1, [0, 3], *on),
        ([2, 2], 3, [2, 3], *on),
        ([0, 3], 1, [0, 4], False, True),
        ([2, 3], 3, [2, 4], False, True),
    ]  # fmt: skip
    played = evaluate(zeros, [Shifts, Shifts], 5)
    assert (played.returns.tolist(), played.mean_length) == (pytest.approx([14 / 3] * 5), 4)
    assert evaluate(zeros, Shifts, 2, max_episode_steps=3).capped == 2


def test_values_are_exact_where_agents_come_and_go():
    agent = small(PPO, Shifts, gamma=0.5, **QUICK | {"n_envs": 2}).learn(8000)
    values = agent.policy.predict_values(torch.tensor([[1.0, 0], [1, 1], [0, 3], [0, 4]]))[:, 0].detach()
    assert [values[0], values[1], values[2] - 0.5 * values[3]] == pytest.approx([3, 2, 1], abs=0.15)


@pytest.mark.parametrize(("cls", "in_info", "self_play"), [(PPO, False, {"snapshot_every": 500}), (DQN, True, False)])
def test_nim_is_solved(cls, in_info, self_play):
    settings = QUICK if cls is PPO else {"learning_rate": 5e-3, "target_update_interval": 50, "n_envs": 4}
    game = functools.partial(Nim, masks_in_info=in_info)
    agent = small(cls, game, gamma=1.0, self_play=self_play, **settings).learn(4000)
    for stones in (1, 2, 4, 5, 7):
        (env := game(stones=stones)).reset()
        observation, *_, info = env.last()
        assert agent.predict(observation, deterministic=True, action_masks=info.get("action_mask"))[0] == stones % 3
    match = evaluate(agent, functools.partial(game, stones=7), 10, against=best_nim)
    assert (match.wins, match.losses, match.distinct <= 2, "games differ" in str(match)) == (5, 5, True, True)
    assert agent.diagnose() == []
    if cls is DQN:
        assert agent.q_net(torch.tensor([2, 3]))[:, 1:].tolist() == pytest.approx(
            np.array([[-1, 1], [-1, -1]]), abs=0.3
        )


def test_predict_obeys_the_mask_in_the_observation(tmp_path):
    agent = small(A2C, Nim())
    masks = np.eye(3, dtype=np.int8)
    assert agent.predict({"observation": [3, 3, 3], "action_mask": masks})[0].tolist() == [0, 1, 2]
    agent.policy.export(tmp_path / "nim.py")
    assert [runpy.run_path(tmp_path / "nim.py")["act"]([3], mask)[0] for mask in masks] == [0, 1, 2]


def test_the_critic_sees_the_state_and_the_actor_needs_none():
    agent = small(PPO, Signals, **QUICK | {"n_envs": 2}, **MAPPO).learn(3000, eval_env=Signals, eval_freq=3000)
    seen = {"observation": torch.zeros(2, 1), "state": torch.tensor([[-1.0], [1.0]])}
    assert agent.policy.predict_values(seen)[:, 0].tolist() == pytest.approx([0, 2], abs=0.15)
    assert [reloaded(agent).predict(np.float32([bit]), deterministic=True)[0] for bit in (0, 1)] == [0, 1]
    assert set(evaluate_policy(agent, Signals(), 20, return_episode_rewards=True, warn=False)[0]) == {0, 2}
    with pytest.raises(SpaceError, match="has no state"):
        small(PPO, Shifts, **MAPPO)


LEAGUE = {"self_play": {"snapshot_every": 100, "pool_size": 2}}


@pytest.mark.parametrize(
    ("cls", "game", "settings"),
    [
        (
            PPO,
            Nim,
            LEAGUE | {"policy_kwargs": {"memory": "gru", "lstm_hidden_size": 4}, "n_steps": 8, "batch_size": 24},
        ),
        pytest.param(DQN, Nim, LEAGUE, marks=pytest.mark.slow),
        pytest.param(A2C, functools.partial(Signals, 7), LEAGUE | MAPPO | {"normalize": True}, marks=pytest.mark.slow),
        pytest.param(A2C, Shifts, {}, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(cls, game, settings, tmp_path):
    whole = small(cls, game, n_envs=3, **settings).learn(700)
    small(cls, game, n_envs=3, **settings).learn(700, StopAt(333), out=tmp_path)
    resumed = library.resume(tmp_path, [game] * 3, callback=StopAt(None))
    assert weights(resumed).equal(weights(whole))
    assert resumed.envs.company.statistics() == whole.envs.company.statistics()


def test_the_league_keeps_its_size_and_its_ratings_add_up():
    fixed = {"opponents": {"best": best_nim}, "fixed_share": 0.4, "latest_share": 0.1}
    agent = small(A2C, functools.partial(Nim, 6), n_envs=4, self_play=LEAGUE["self_play"] | fixed).learn(90)
    state = agent.envs.company.state_dict()
    assert state["rating"] + state["ratings"][0][1] == pytest.approx(2400)
    state, logged = agent.learn(500).envs.company.state_dict(), agent.envs.company.statistics()
    assert [name for name, _ in state["ratings"]] == ["#500", "#600"]
    assert logged["self_play/score_against_best"] < 0.5
    assert expected_score(logged["self_play/elo_over_best"], 0) == pytest.approx(
        logged["self_play/score_against_best"], abs=0.01
    )


def test_unlike_agents_get_learners_of_their_own(tmp_path):
    game = functools.partial(Signals, are_unlike=True)
    with pytest.raises(SettingError, match="Lineup"):
        PPO("MlpPolicy", game)
    learners = {
        "red": functools.partial(small, DQN, learning_rate=0.01),
        "blue_0": functools.partial(small, SAC, learning_rate=0.01),
    }
    Lineup(game, learners).learn(400, turn=150).save(tmp_path)
    lineup = Lineup.load(tmp_path, game)
    assert [each.num_timesteps for each in lineup.values()] == [400, 400]
    assert [lineup.predict(agent, np.float32([1]), deterministic=True)[0] > 0 for agent in ("red_1", "blue_0")] == [
        1,
        1,
    ]
    assert [set(each.returns) for each in lineup.evaluate(20).values()] == [{0, 2}] * 2
    with pytest.raises(SettingError, match="blue_0 has no learner"):
        Lineup(game, {"red": learners["red"]})


class Vanishing(Shifts):
    def step(self, actions):
        seen, rewards, *_ = super().step(actions)
        return seen, rewards, {}, {}, {}


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: small(A2C, Vanishing).learn(20), EnvError, "worker_1 left shifts neither terminated nor truncated"),
        (lambda: small(SAC, Nim), SettingError, "masks, which this algorithm can't apply"),
        (lambda: small(A2C, "CartPole-v1", self_play=True), SettingError, "needs a PettingZoo game"),
        (lambda: small(A2C, Nim, self_play={"pool": 3}), SettingError, "Did you mean 'pool_size'"),
        (lambda: small(A2C, Nim, self_play={"latest_share": 1}), SettingError, "add up to over 1"),
        (lambda: evaluate(zeros, "CartPole-v1", against="random"), SettingError, "needs a PettingZoo game"),
        (lambda: evaluate(zeros, Ledger, against=small(A2C, Nim)), SpaceError, "seat's observation"),
        (lambda: library.make_wrapped(f"{HERE}:Signals", frame_stack=2), SettingError, "PettingZoo's wrappers"),
        (lambda: gym.register("tests/Nim-v0", lambda: Nim()) or small(A2C, "tests/Nim-v0"), EnvError, "module:name"),
        (lambda: library.make_wrapped(f"{HERE}:Box"), EnvError, "no environment"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_the_commands_take_a_game(paceline, tmp_path):  # noqa: F811
    train = f"train a2c {HERE}:Nim --set n_envs=4 --seed 0 --env-arg stones=7 --set self_play.snapshot_every=200"
    assert paceline(f"{train} --steps 600 --eval-every 300 --record-every 50 --out run")[0] == 0
    assert paceline(f"resume run --steps 1200 --allow {HERE}")[0] == 0
    assert len([*tmp_path.glob("run/recordings/*.ttyrec")]) > 3
    assert float(read_rows(tmp_path / "run/progress.csv")[-1]["self_play/elo"]) != 1200
    assert "Score against random" in write_report("run").read_text()
    assert ", against random: won " in paceline(f"evaluate run --allow {HERE}")[1]
    match = json.loads(paceline(f"evaluate run --against run/best_model.zip --allow {HERE} --json --out run")[1])
    assert (match["wins"] + match["losses"], match["against"].split()[0]) == (100, "best_model")
    assert "workers can't step" in paceline(f"{train} --workers 1")[2]
    assert "move 1" in paceline(f"play run --episodes 1 --speed inf --allow {HERE}")[1]
    assert "The checker is for one agent" in paceline(f"check {HERE}:Nim")[1]


@pytest.mark.parametrize("name", ["classic/tictactoe_v3", "mpe2.simple_spread_v4:env"])
def test_pettingzoos_own_games_need_no_import(name, paceline):  # noqa: F811
    assert paceline(f"train a2c {name} --steps 60 --set n_envs=2 --out run")[0] == 0
    assert paceline("resume run --steps 120")[0] == 0
    assert json.loads(paceline("evaluate run --episodes 2 --json")[1])["episodes"] == 2
    assert A2C.load("run/model.zip").n_envs == (2 if "classic" in name else 6)
