import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import paceline as library
from paceline import A2C, DQN, PPO, PQN, SAC, TD3, Replay, Sampler, evaluate
from paceline.algorithms import ALGORITHMS
from paceline.errors import DataError, FileError, SettingError
from paceline.imitation.demonstrations import read_demonstrations
from tests.cli.test_commands import paceline  # noqa: F401
from tests.probes import UNIT, reloaded, small, weights

BRIEF = {"epochs": 4, "learning_rate": 0.01, "critic_updates": 30, "batch_size": 64}
TWO = gym.spaces.Discrete(2)


class Echo(gym.Env):
    """Pays for an action near the sign of the input, which lies far from 0. It times out after five steps."""

    observation_space = gym.spaces.Box(90, 110, (1,))

    def __init__(self, actions=UNIT, pay=None, terminates=False):
        self.action_space, self.pay, self.terminates = actions, pay, terminates

    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([100 + self.sign * self.np_random.uniform(1, 2)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time, value = self.time + 1, 2 * action - 1 if self.action_space == TWO else action[0]
        reward = float(self.sign * value) if self.pay is None else self.pay
        return self.observe(), reward, self.time == 5 and self.terminates, self.time == 5 and not self.terminates, {}


gym.register("tests/Echo-v0", Echo)


def rule(actions):
    return lambda x: (x[:, 0] > 100).astype(int) if actions == TWO else 0.5 * np.sign(x - 100)


def shown(env, policy=None, steps=300, **options):
    Sampler(env, policy or rule(env.action_space), data := [], seed=0, **options).collect(steps)
    return data


def as_arrays(data):
    names = {"observations": "observation", "actions": "action", "rewards": "reward"}
    names |= {"next_observations": "next_observation", "terminated": "terminated", "truncated": "truncated"}
    return {key: np.concatenate([getattr(each, name) for each in data]) for key, name in names.items()}


def every_algorithm():
    for name, cls in ALGORITHMS.items():
        for space in (UNIT, TWO):
            if name not in ("maskableppo", "recurrentppo") and any(fits(space) for fits in cls.action_spaces.values()):
                is_usual = name in ("ppo", "dqn", "sac", "pqn")
                yield pytest.param(cls, space, id=f"{name} {space}", marks=[] if is_usual else pytest.mark.slow)


@pytest.mark.parametrize(("cls", "space"), [*every_algorithm()])
def test_every_algorithm_clones_and_keeps_the_clone(cls, space):
    options = {"policy_kwargs": {"embedding_dim": 16}} if cls is library.TD7 else {}
    agent = small(cls, Echo(space), normalize=True, **options).pretrain(shown(Echo(space)), **BRIEF)
    rules = 5 if space == TWO else 2.5
    assert evaluate(agent, Echo(space), seed=0).mean_return == pytest.approx(rules, abs=0.3)
    assert evaluate(agent.learn(150), Echo(space), seed=0).mean_return > 0.9 * rules
    assert ".common." not in type(agent.policy).__module__  # which would leave the fast loop


def test_the_statistics_stand_still_and_learning_then_beats_the_rule():
    settings = {"n_steps": 128, "batch_size": 128, "cloning_half_life": 100, "gamma": 0.5}
    agent = small(PPO, Echo(), normalize=True, learning_rate=0, **settings).pretrain(shown(Echo()), **BRIEF)
    probe = np.float32([[98.5], [101]])
    before = agent.predict(probe, deterministic=True)[0]
    assert np.array_equal(agent.learn(256).predict(probe, deterministic=True)[0], before)
    agent.learning_rate = 3e-3
    assert evaluate(agent.learn(3000), Echo()).mean_return > 4.5
    assert "clone" not in agent.variables


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize(("cls", "space"), [(PPO, UNIT), (TD3, UNIT)])
@pytest.mark.thinned(4)
def test_the_critic_learns_the_datas_values_and_a_time_out_is_no_ending(cls, space, terminates):
    env = Echo(space, pay=1.0, terminates=terminates)
    agent = small(cls, env, gamma=0.6, normalize={"norm_reward": False}, learning_rate=0.01)
    policy, seen = agent.pretrain(shown(env), **BRIEF | {"critic_updates": 400}).policy, torch.tensor([[101.5]])
    value = policy.predict_values(seen) if cls is PPO else policy.critic(seen, torch.tensor([[0.5]]))[0]
    assert value.item() == pytest.approx(1 / (1 - 0.6 * (0.8 if terminates else 1)), abs=0.2)


class Cue(gym.Env):
    """Shows a cue, and three steps later pays for repeating it. The last choice is never legal."""

    observation_space = gym.spaces.Dict(cue=gym.spaces.Discrete(3), time=gym.spaces.Box(0, 4, (1,)))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return {"cue": self.cue, "time": np.float32([0])}, {}

    def action_masks(self):
        return np.array([True, True, False])

    def step(self, action):
        assert action < 2
        self.time += 1
        return (
            {"cue": 2, "time": np.float32([self.time])},
            float(self.time == 4 and action == self.cue),
            self.time == 4,
            False,
            {},
        )


@pytest.mark.parametrize("cls", [PPO, *(pytest.param(each, marks=pytest.mark.slow) for each in (DQN, PQN))])
def test_masks_dicts_and_memory(cls):
    data = shown(env := Cue(), lambda _, action_masks: [env.cue], use_masking=True)
    agent = small(
        cls, Cue(), use_masking=True, policy_kwargs={"memory": "gru", "lstm_hidden_size": 8}, sequence_length=4
    )
    assert evaluate(agent.pretrain(data, **BRIEF), Cue(), 20).mean_return == 1
    assert evaluate(agent.learn(100), Cue(), 20).mean_return == 1


def test_mixed_actions():
    env = Echo(gym.spaces.Tuple([UNIT, gym.spaces.MultiDiscrete([2, 3], start=[1, 1])]), pay=0.0)
    data = shown(env, lambda x: (rule(UNIT)(x), np.where(x > 100, [2, 1], [1, 3])))
    amount, choices = (
        small(A2C, env, normalize=True).pretrain(data, **BRIEF).learn(20).predict([101.5], deterministic=True)[0]
    )
    assert (amount[0], choices.tolist()) == (pytest.approx(0.5, abs=0.1), [2, 1])


class StopAt(library.Callback):
    def __init__(self, step):
        self.interval = step

    def on_interval(self, agent):
        agent.stop()


@pytest.mark.parametrize(
    ("cls", "is_offline"), [(A2C, False), pytest.param(DQN, False, marks=pytest.mark.slow), (DQN, True)]
)
def test_a_resumed_run_is_the_unbroken_one(cls, is_offline, tmp_path):
    def pretrained():
        place = {"env": None, "observation_space": Echo.observation_space, "action_space": TWO}
        agent = small(cls, **place if is_offline else {"env": Echo(TWO)}, normalize=True, cloning_half_life=300)
        return agent.pretrain(shown(Echo(TWO)), **BRIEF | {"epochs": 1})

    pretrained().learn(1100, StopAt(570), out=tmp_path)
    resumed = library.resume(tmp_path, None if is_offline else Echo(TWO), callback=StopAt(None))
    assert weights(resumed).equal(weights(pretrained().learn(1100)))


@pytest.mark.parametrize("cls", [TD3, pytest.param(SAC, marks=pytest.mark.slow)])
def test_offline_learning_beats_the_logs(cls):
    noise = np.random.default_rng(0)
    data = shown(Echo(), lambda x: noise.uniform(-1, 1, x.shape), 1000)
    agent = small(
        cls,
        None,
        observation_space=Echo.observation_space,
        action_space=UNIT,
        normalize=True,
        gamma=0.5,
        learning_rate=3e-3,
    )
    assert abs(evaluate(agent.pretrain(data, **BRIEF), Echo()).mean_return) < 1.5
    agent.learn(600, eval_env=Echo, eval_freq=300)
    assert ([row["step"] for row in agent.evaluations], agent.evaluations[-1]["mean_return"] > 3) == ([300, 600], True)
    with pytest.raises(SettingError, match="has no env"):
        reloaded(agent).learn(10)


def read(data, env=None, with_masks=False):
    env = env or Echo()
    return read_demonstrations(data, env.observation_space, env.action_space, with_masks).steps


def same(one, other):
    return all(np.array_equal(getattr(one, name), getattr(other, name)) for name in [*vars(one)][:6])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_form_gives_the_same_transitions(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    arrays = as_arrays(data := shown(Echo(), steps=10))
    Sampler(Echo(), rule(UNIT), replay := Replay(99, Echo.observation_space, UNIT), seed=0).collect(10)
    replay.save(tmp_path / "replay.pkl")
    sb3s = {
        "Obs": arrays["observations"][:, 0],
        "actions": arrays["actions"].tolist(),
        "rewards": arrays["rewards"][:, None],
    }
    sb3s |= {
        "next_obs": arrays["next_observations"],
        "dones": 1.0 * arrays["truncated"],
        "timeouts": arrays["truncated"],
    }
    np.savez(tmp_path / "data.npz", **sb3s)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [as_arrays(each) for each in (data[:5], data[5:])]
    buffers = [
        EpisodeBuffer(
            observations=np.vstack([x["observations"], x["next_observations"][-1:]]),
            actions=x["actions"],
            rewards=x["rewards"],
            terminations=x["terminated"],
            truncations=x["truncated"],
        )
        for x in episodes
    ]
    dataset = minari.create_dataset_from_buffers(
        "echo/rule-v0", buffers, observation_space=Echo.observation_space, action_space=UNIT
    )
    forms = (
        arrays,
        replay,
        [replay[i] for i in range(10)],
        tmp_path / "replay.pkl",
        str(tmp_path / "data.npz"),
        dataset,
        "echo/rule-v0",
    )
    assert [same(read(each), read(data)) for each in forms] == [True] * len(forms)
    assert read(data).truncated.nonzero()[0].tolist() == [4, 9]


def test_the_steps_of_several_envs_are_sorted_into_episodes():
    Sampler([Echo, Echo], rule(UNIT), data := []).collect(7)
    steps = read(data)
    assert (steps.truncated.nonzero()[0].tolist(), steps.terminated.any()) == ([4, 6, 11, 13], False)


@given(st.lists(st.sampled_from(["on", "on", "terminated", "truncated"]), min_size=1, max_size=12))
def test_without_next_observations_only_known_successors_are_kept(ends):
    ends, rows = np.array(["on", *ends]), np.arange(len(ends) + 1)
    flags = {name: ends == name for name in ("terminated", "truncated")}
    steps = read({"observations": 90 + rows, "actions": 0 * rows, "rewards": rows} | flags)
    kept = [row for row in rows if ends[row] == "terminated" or (ends[row] == "on" and row < rows[-1])]
    assert steps.reward.tolist() == kept
    assert steps.terminated.tolist() == [ends[row] == "terminated" for row in kept]
    assert steps.truncated.tolist() == [ends[row] == "on" and row + 1 not in kept for row in kept]
    assert (steps.next_observation - steps.observation)[~steps.terminated].tolist() == [[1]] * (~steps.terminated).sum()


def with_row(name, value):
    return lambda arrays: arrays | {name: [*arrays[name][:7], value, *arrays[name][8:]]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_row("actions", [1.5]), r"Row 7 of actions, counted from 0, has 1.5 at \[0\], outside its space"),
        (with_row("observations", [80]), "Row 7 of observations.* outside its space"),
        (with_row("observations", [100, 100]), r"Row 7 of observations.* needs the shape \(1,\)"),
        (with_row("rewards", np.nan), "Row 7 of rewards.* no finite number"),
        (with_row("rewards", "1,5"), "Row 7 of rewards.* numeric"),
        (with_row("terminated", 2), "Row 7 of terminated.* neither 0 nor 1"),
        (lambda x: x | {"actions": np.zeros((10, 2))}, r"Row 0 of actions.* has the shape \(2,\)"),
        (lambda x: x | {"rewards": x["rewards"][:-1]}, "rewards has 9 rows, and observations has 10, so row 9"),
        (lambda x: x | {"rewrds": x["rewards"]}, "Did you mean 'rewards'"),
        (lambda x: x | {"obs": x["observations"]}, "observations twice"),
        (
            lambda x: {key.replace("terminated", "dones"): x[key] for key in [*x][:5]},
            "can't tell an ending from a time-out",
        ),
        (lambda x: {"observations": x["observations"]}, "need observations and actions"),
        (lambda x: [], "empty"),
        (lambda x: 7, "not 7"),
    ],
)
def test_bad_data_is_refused_with_its_row_and_changes_nothing(change, words):
    agent = small(TD3, Echo(), normalize=True)
    with pytest.raises(DataError, match=words):
        agent.pretrain(change(as_arrays(shown(Echo(), steps=10))))
    assert (len(agent.replay_buffer), agent.policy.normalizer.is_blank, agent.variables) == (0, True, {})


def test_other_refusals(tmp_path):
    data = shown(env := Cue(), lambda _, action_masks: [env.cue], 4, use_masking=True)
    data[2].action[0] = 2
    with pytest.raises(DataError, match=r"Row 2 of actions.* action_masks rules out"):
        read(data, Cue(), with_masks=True)
    with pytest.raises(DataError, match="needs action_masks"):
        small(DQN, Cue(), use_masking=True).pretrain(shown(Cue(), lambda _: [0], 4))
    with pytest.raises(SettingError, match="Raise buffer_size"):
        small(TD3, Echo(), buffer_size=100).pretrain(shown(Echo()))
    with pytest.raises(SettingError, match="cloning_weight needs demonstrations"):
        small(A2C, Echo(), cloning_weight=2).learn(5)
    with pytest.raises(SettingError, match="needs data in the replay"):
        small(TD3, Echo(), offline=True).learn(5)
    np.savez(tmp_path / "objects.npz", observations=np.array([{}]))
    with pytest.raises(FileError, match="plain arrays"):
        read(tmp_path / "objects.npz")


def test_the_command_clones_and_learns_offline(paceline, tmp_path):  # noqa: F811
    np.savez(tmp_path / "data.npz", **as_arrays(shown(Echo())))
    train = (
        "train td3 tests/Echo-v0 --set policy_kwargs.net_arch=[16] --set batch_size=16 --set normalize=true --seed 0"
    )
    code, _, said = paceline(f"{train} --demonstrations data.npz --offline --steps 100 --eval-every 50 --out run")
    assert (code, "Cloned 300 transitions" in said) == (0, True)
    assert paceline("resume run --steps 150")[0] == 0
    assert json.loads(paceline("evaluate run --json")[1])["mean_return"] > 2
    assert "needs --demonstrations" in paceline(f"{train} --offline")[2]
    assert "no file other.npz" in paceline(f"{train} --demonstrations other.npz")[2]
