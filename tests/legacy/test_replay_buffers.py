import io

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from paceline import SAC, HerReplayBuffer, Replay
from tests.legacy.old_files import CHOICE, IMAGE, OFF_CENTRE, VECTOR, Noise, made_by_sb3
from tests.probes import small

PARTS = spaces.Dict([("z", VECTOR), ("count", spaces.Discrete(3))])
COMPACT = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}


def filled(cls, env, steps, policy="MlpPolicy", **settings):
    agent = made_by_sb3(cls, env, policy, learning_starts=1000, train_freq=1, **settings).learn(steps)
    agent.save_replay_buffer(file := io.BytesIO())
    return file


def assert_holds(transition, step):
    observation, action, reward, following, terminated, truncated = step
    np.testing.assert_equal((transition.observation, transition.next_observation), (observation, following))
    np.testing.assert_allclose(transition.action, action, atol=1e-6)
    assert (transition.reward, transition.terminated, transition.truncated) == (reward, terminated, truncated)


@pytest.mark.parametrize("steps", [10, 30], ids=["part full", "wrapped"])
@pytest.mark.parametrize(
    ("cls", "observed", "actions", "n_envs"),
    [(sb3.SAC, VECTOR, OFF_CENTRE, 1), (sb3.DQN, spaces.Discrete(9), CHOICE, 3), (sb3.TD3, PARTS, OFF_CENTRE, 2)],
)
def test_a_replay_holds_what_the_envs_did(cls, observed, actions, n_envs, steps):
    envs = [Noise(observed, actions) for _ in range(n_envs)]
    policy = "MultiInputPolicy" if observed is PARTS else "MlpPolicy"
    file = filled(
        cls, DummyVecEnv([lambda env=env: env for env in envs]), steps * n_envs, policy, buffer_size=12 * n_envs
    )
    replay = Replay.load(file)
    expected = [step for row in zip(*(env.steps[-12:] for env in envs), strict=True) for step in row]
    assert len(replay) == len(expected)
    for i, step in enumerate(expected):
        assert_holds(replay[i], step)


def test_a_compact_replay_loses_only_what_sb3_overwrote():
    replay = Replay.load(filled(sb3.DQN, env := Noise(), 24, buffer_size=10, **COMPACT))
    assert [replay[i].reward for i in range(len(replay))] == list(range(16, 25))
    for i in (0, 1, 2, 3, 5, 6, 7):
        assert_holds(replay[i], env.steps[15 + i])
    assert replay[4].terminated  # such a buffer has no time-outs, and no last observations
    assert replay[-1].truncated
    np.testing.assert_array_equal(replay[-1].next_observation, env.steps[-1][3])


@pytest.mark.parametrize(("observed", "policy"), [(VECTOR, "MlpPolicy"), (IMAGE, "CnnPolicy")])
def test_an_agent_takes_it_whatever_its_size_and_layout(observed, policy, tmp_path):
    file = filled(sb3.SAC, env := Noise(observed, OFF_CENTRE), 10, policy, n_steps=3 if observed is VECTOR else 1)
    (tmp_path / "buffer.pkl").write_bytes(file.getvalue())
    agent = small(SAC, Noise(observed, OFF_CENTRE), policy, buffer_size=30)
    agent.load_replay_buffer(tmp_path / "buffer")
    assert len(agent.replay_buffer) == 10
    for i, step in enumerate(env.steps):
        assert_holds(agent.replay_buffer[i], step)


def test_hindsight_goes_on_with_sb3s_options_and_episodes():
    env, options = BitFlippingEnv(4, continuous=True, max_steps=4), {"goal_selection_strategy": "final"}
    settings = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": options | {"n_sampled_goal": 2}}
    theirs = made_by_sb3(sb3.SAC, env, "MultiInputPolicy", learning_starts=30, **settings).learn(30)
    theirs.save(model := io.BytesIO())
    theirs.save_replay_buffer(buffer := io.BytesIO())
    options = HerReplayBuffer.load(buffer).state_dict()["class_options"]["HerReplayBuffer"]
    assert options["goal_selection_strategy"] == "final"
    ours = SAC.load(model, env, engine="eager")
    ours.load_replay_buffer(buffer)
    assert (ours.replay_buffer_class, ours.replay_buffer_kwargs) == (HerReplayBuffer, settings["replay_buffer_kwargs"])
    ends = [ours.replay_buffer[i].terminated or ours.replay_buffer[i].truncated for i in range(29)]
    np.testing.assert_array_equal(ends, theirs.replay_buffer.dones[:29, 0])
    assert ours.learn(2, reset_num_timesteps=False).n_updates == 2
