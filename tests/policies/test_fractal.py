import copy
import io
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from paceline import A2C, DQN, PPO, TRPO, Callback, Evaluator, FractalPolicy, Policy, Variant, evaluate, grow, resume
from paceline.cli import main
from paceline.errors import SettingError, SpaceError
from paceline.reporting.tables import read_rows
from paceline.spaces import Layout, map_tree
from tests.probes import name_of, weights

LIFE = "paceline/GameOfLife-v0"


def life(size=4):
    return gym.make(LIFE, size=size, density=0.5, max_episode_steps=5)


def tiny(cls=PPO, env=life, policy_kwargs=None, **settings):
    quick = {"n_steps": 8, "seed": 0, "engine": "eager"} | ({"n_epochs": 1} if cls is PPO else {})
    quick |= {"cg_max_steps": 2, "n_critic_updates": 1} if cls is TRPO else {}
    return cls(
        "FractalPolicy", env, policy_kwargs={"channels": 3, "levels": 2} | (policy_kwargs or {}), **quick | settings
    )


def boards(count=6, size=4):
    return torch.randint(2, (count, 1, size, size), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def logits(policy, observation):
    return policy.get_distribution(observation).logits


def reloaded(agent, env=None):
    agent.save(file := io.BytesIO())
    return type(agent).load(file, env)


def sharpened(agent):
    """Its actions depend on the path, where an untrained agent's are all but uniform."""
    agent.policy.action_net[0].weight.data *= 300
    return agent


def test_the_loss_sees_each_step_through_the_path_that_acted():
    agent = sharpened(tiny(learning_rate=0, n_steps=32, policy_kwargs={"levels": 3})).learn(32)
    batch = agent.rollout.whole()
    taken, log_prob = batch.extras["sample"], batch.extras["log_prob"]
    assert len(batch.extras["path"].unique(dim=0)) > 3
    agent.gradient_step(batch)
    assert agent.metrics.drain()["approx_kl"] == pytest.approx(0, abs=1e-7) == agent._divergence(batch).item()
    assert (agent.policy.get_distribution(batch.observation).log_prob(taken) - log_prob).abs().max() > 0.2


def test_it_stays_on_the_tape_also_when_grown_and_agrees_with_eager():
    agents = [grow(tiny(engine=engine, use_masking=True).learn(8)) for engine in ("auto", "eager")]
    for agent in agents:
        agent.learn(16, reset_num_timesteps=False)
    assert not any(each.explain().eager_reason for each in agents[0]._parts.feed.captured_functions())
    torch.testing.assert_close(*map(weights, agents), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("cls", "policy_kwargs", "settings"),
    [
        (PPO, {"sharing": "across", "share_features_extractor": False}, {"critic_learning_rate": 0.01}),
        (PPO, {"per_cell": False, "memory": "gru", "lstm_hidden_size": 4, "levels": 1}, {"normalize": True}),
        (A2C, {"sharing": "along", "net_arch": [4], "repeats": 2}, {}),
        (TRPO, {"sharing": "both"}, {}),
    ],
    ids=name_of,
)
def test_a_grown_agent_trains_on_under_masks_as_its_saved_copies_do(cls, policy_kwargs, settings):
    class OnlyDeadCells(Callback):
        def on_step(self, agent, step):
            assert not step.observation[0].ravel()[step.action[0]]

    agent = tiny(cls, life, policy_kwargs, use_masking=True, **settings).learn(16, OnlyDeadCells())
    grown_after_loading, before = grow(reloaded(agent, life)), weights(grow(agent))
    copies = [grown_after_loading, reloaded(agent, life)]
    for each in (agent, *copies):
        each.learn(16, OnlyDeadCells(), reset_num_timesteps=False)
    assert not torch.equal(weights(agent), before)
    assert all(torch.equal(weights(agent), weights(each)) for each in copies)


def test_growth_keeps_the_policy_and_the_optimisers_state_and_then_trains_the_new_column():
    class Stop(Callback):
        interval = 20

        def on_interval(self, agent):
            agent.stop()

    agent = sharpened(tiny()).learn(99, Stop())
    policy, before = agent.policy, logits(agent.policy, boards())
    state = {each: copy.deepcopy(value) for each, value in policy.optimizer.state.items()}
    loaded = grow(reloaded(agent, life))
    torch.testing.assert_close(logits(grow(agent).policy, boards()), before)
    for each, value in state.items():
        torch.testing.assert_close(policy.optimizer.state[each], value)
    new = [each for each in policy.parameters() if each not in state]
    for each in (agent, loaded):  # both were in mid-rollout
        each.learn(8, reset_num_timesteps=False)
    assert [policy.optimizer.state[each]["step"] for each in new] == [1] * 8
    assert torch.equal(weights(agent), weights(loaded))


def test_variants_are_columns_and_repeats_and_can_be_saved():
    policy, x = sharpened(tiny()).policy, boards()
    stem, (a, b1, b2) = policy.features_extractor.stem, policy.fractal.layers.values()
    one, two = lambda x: a(x).relu(), lambda x: b2(b1(x).relu()).relu()
    whole = lambda x: (one(x) + two(x)) / 2  # noqa: E731
    expected = {"depth-1": [one], "Depth-2-repeats-3": [two] * 3, "repeats-2": [whole] * 2, "whole": [whole]}
    for name, blocks in expected.items():
        features = stem(x.float())
        for block in blocks:
            features = block(features)
        scores = torch.einsum("bchw,c->bhw", features, policy.action_net[0].weight[0])
        policy.variant(name).save(file := io.BytesIO())
        torch.testing.assert_close(logits(Policy.load(file), x), scores.flatten(1).log_softmax(1))
    assert list(policy.variants()) == ["depth-1", "depth-2"]
    assert "path" in policy.extras().keys() - policy.variant("whole").extras().keys()


def test_on_a_larger_board_a_pattern_gets_the_same_scores_wherever_it_is():
    small, large = life(9), life(20)
    policy = sharpened(tiny(env=small, normalize=True)).policy
    fitted = policy.fitted_to(large.observation_space, large.action_space)
    x, y = torch.zeros(1, 1, 9, 9), torch.zeros(1, 1, 20, 20)
    x[..., 3:6, 3:6] = y[..., 5:8, 11:14] = boards(1, 3)
    here, there = logits(policy, x).view(9, 9)[3:6, 3:6], logits(fitted, y).view(20, 20)[5:8, 11:14]
    assert here.std() > 0.01
    torch.testing.assert_close(here - here[0, 0], there - there[0, 0])
    with pytest.raises(SpaceError, match="wouldn't fit"):
        policy.fitted_to(spaces.Box(0, 1, (2, 9, 9), np.uint8), small.action_space)


@pytest.mark.parametrize(
    "grid",
    [
        spaces.MultiBinary((5, 6)),
        spaces.Box(0, 255, (5, 6, 3), np.uint8),
        spaces.Box(0, 1, (5, 6, 2)),
        spaces.Box(-3, 900, (5, 6), np.int16),
        spaces.MultiDiscrete(np.full((5, 6), 3)),
        spaces.MultiDiscrete(np.full((5, 6, 2), [2, 3])),
    ],
    ids=str,
)
def test_a_cell_of_any_grid_reaches_its_own_place_beside_other_parts(grid):
    space = spaces.Dict(board=grid, rest=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]))
    policy = FractalPolicy(space, spaces.Discrete(60), channels=8, levels=1)
    observation = map_tree(torch.from_numpy, Layout(space, "observation").allocate(2))
    observation["board"][1, 0, 5] = 1
    before, after = policy.action_net(policy.mlp_extractor.forward_actor(policy.extract_features(observation)))
    changed = (before != after).view(2, 5, 6)
    assert changed[:, :3, 3:].sum() == changed.sum() > 0


@pytest.mark.parametrize("actions", [spaces.Discrete(4), spaces.MultiBinary((4, 4)), spaces.Dict(a=spaces.Box(-1, 1))])
def test_other_actions(actions):
    policy = FractalPolicy(life().observation_space, actions, channels=2)
    policy._seed_predict(0, eager=True)
    assert policy.predict(boards()[0].numpy())[0] in actions


def test_evaluation_scores_each_column_on_each_board_through_growth_and_resuming(tmp_path, capsys, monkeypatch):
    variants = {"big": Variant(env=life(6)), "twice": Variant(policy="repeats-2"), "own": Variant(policy=lambda x: x)}
    agent = tiny(policy_kwargs={"levels": 1}).learn(8, Evaluator(life, 8, 1, variants=variants), out=tmp_path)
    with pytest.warns(UserWarning, match="variant 'own'"):
        agent = resume(tmp_path, total_timesteps=16, grow=True)
    rows = read_rows(tmp_path / "evaluations.csv")
    later = ["default", "depth-1", "depth-2", "big", "big/depth-1", "big/depth-2", "twice"]
    assert [row["variant"] for row in rows][-len(later) :] == later
    assert [row["step"] for row in rows if row["variant"] == "big/depth-1"] == ["8", "16"]

    name = "depth-2-repeats-2"
    options = ["--env-arg", "size=7", "--variant", name, "--episodes", "3", "--json"]
    monkeypatch.setattr("sys.argv", ["paceline", "evaluate", str(tmp_path), *options])
    with pytest.raises(SystemExit, match="0"):
        main()
    expected = evaluate(agent.policy.variant(name), life(7), 3, seed=0).mean_return
    assert json.loads(capsys.readouterr().out)["mean_return"] == expected


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: tiny(policy_kwargs={"levels": 99}), "at most 8"),
        (lambda: tiny(policy_kwargs={"sharing": "acros"}), "Did you mean 'across'"),
        (lambda: tiny(policy_kwargs={"global_drop": 50}), "probability"),
        (lambda: tiny(policy_kwargs={"memory": "lstm"}), "per_cell=False"),
        (lambda: tiny(env="CartPole-v1"), "needs a grid"),
        (lambda: tiny().policy.variant("depth-4"), r"depths are \[1, 2\]"),
        (lambda: tiny().learn(8, Evaluator(life, variants={"x": Variant(policy="deep")})), "depth-1, depth-2"),
        (lambda: DQN("FractalPolicy", life), "PPO, A2C and TRPO"),
        (lambda: grow(PPO("MlpPolicy", life)), "Only a FractalPolicy"),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    with pytest.raises((SettingError, SpaceError), match=message):
        mistake()
