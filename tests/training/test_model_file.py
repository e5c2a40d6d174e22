import dataclasses
import io
import json
import random
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from paceline import (
    DQN,
    PPO,
    SAC,
    Agent,
    BaseFeaturesExtractor,
    NormalActionNoise,
    PacelineError,
    Policy,
    Replay,
    archive,
)
from paceline.errors import FileError
from tests.policies.test_masks import Few
from tests.probes import ALGORITHMS, OFF_POLICY, name_of, small, usual_env, weights

FORMATS = Path(__file__).parents[1] / "formats"


def edited(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    document = json.loads(members["paceline.json"])
    change(document)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name, data in (members | {"paceline.json": json.dumps(document)}).items():
            new.writestr(name, data)
    return file


@pytest.mark.parametrize("cls", ALGORITHMS, ids=name_of)
@pytest.mark.thinned(6)
def test_a_loaded_agent_takes_the_update_that_the_saved_one_would(cls, tmp_path):
    agent = small(cls, usual_env(cls), normalize=True, learning_rate=lambda left: 1e-3 * (1 + left**2)).learn(128)
    agent.save(tmp_path / "new" / "model")
    loaded = Agent.load(tmp_path / "new" / "model.zip")
    assert (type(loaded), loaded.num_timesteps, loaded.n_updates) == (cls, agent.num_timesteps, agent.n_updates)
    assert loaded._parts.clock.means() == agent._parts.clock.means()
    assert loaded.learning_rate(0.37) == pytest.approx(1e-3 * (1 + 0.37**2))
    if cls in OFF_POLICY:
        batch = agent.replay_buffer._draw_batch(32).tensors
        agent.update(batch), loaded.update(batch)
    else:
        loaded.rollout, stream = agent.rollout, agent._parts.feed._stream.copy()
        agent.update()
        agent._parts.feed._stream[:] = stream
        loaded.update()
    assert torch.equal(weights(loaded), weights(agent))
    assert all(torch.equal(loaded.variables[name], value) for name, value in agent.variables.items())


def test_loading_takes_an_env_of_any_size_and_overrides(tmp_path):
    small(SAC, "Pendulum-v1", action_noise=NormalActionNoise(0, 0.1)).learn(40).save(tmp_path / "model")
    loaded = SAC.load(tmp_path / "model", "Pendulum-v1", custom_objects={"learning_rate": 2e-3}, gamma=0.5, n_envs=3)
    assert (loaded.actor.optimizer.param_groups[0]["lr"], loaded.gamma, loaded.n_envs) == (2e-3, 0.5, 3)
    assert isinstance(loaded.action_noise, NormalActionNoise)
    with pytest.warns(UserWarning, match="replay is nearly empty"):
        loaded.learn(30, reset_num_timesteps=False)
    assert (loaded.num_timesteps, loaded.n_updates) == (70, 20 + 4)
    loaded.set_env(["Pendulum-v1"])
    assert (loaded.n_envs, len(loaded.learn(5, reset_num_timesteps=False).replay_buffer)) == (1, 35)


def test_mistakes_in_loading_are_named(tmp_path):
    agent = small(PPO, "CartPole-v1")
    agent.save(path := tmp_path / "model.pkl")
    agent.policy.save(tmp_path / "policy")
    for attempt, error, message in [
        (lambda: PPO.load(path, learning_rat=1), TypeError, "mean 'learning_rate'"),
        (lambda: SAC.load(path), FileError, "Open it with PPO.load"),
        (lambda: PPO.load(tmp_path / "policy"), FileError, "is a policy file, not a model"),
        (lambda: PPO.load(tmp_path / "gone.zip"), FileNotFoundError, r"no file .*gone\.zip\.$"),
        (lambda: PPO.load(path, "Acrobot-v1"), PacelineError, "observation space"),
        (lambda: PPO.load(path).learn(1), PacelineError, "no env"),
        (lambda: PPO.load(edited(path, lambda d: d.update(version=99))), FileError, "newer Paceline"),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    with pytest.warns(UserWarning, match="leaves this one as it is"):
        agent.load(path)


class Mine(BaseFeaturesExtractor):
    def __init__(self, observation_space, width, activation=nn.ELU):
        super().__init__(observation_space, width)
        self.net = nn.Sequential(nn.Linear(4, width), activation())

    def forward(self, observation):
        return self.net(observation)


def test_a_users_classes_are_found_but_never_imported(tmp_path, monkeypatch):
    kwargs = {"features_extractor_class": Mine, "features_extractor_kwargs": {"width": 5, "activation": nn.SiLU}}
    small(PPO, "CartPole-v1", policy_kwargs=kwargs).save(path := tmp_path / "model.zip")
    assert isinstance(PPO.load(path).policy.features_extractor.net[1], nn.SiLU)

    (tmp_path / "lodger.py").write_text("class Other: pass")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("lodger:Other", "subprocess:Popen", "torch.nn.modules.linear:Linear"):

        def rename(document, name=name):
            document["content"]["settings"]["policy_kwargs"]["features_extractor_class"]["name"] = name

        with pytest.raises(FileError, match="never imports"):
            PPO.load(edited(path, rename))
    assert "lodger" not in sys.modules


def test_what_a_file_cannot_hold_is_asked_for_on_loading(tmp_path):
    kwargs = {"net_arch": [4], "activation_fn": lambda: nn.LeakyReLU(0.2)}
    PPO("MlpPolicy", "CartPole-v1", policy_kwargs=kwargs).save(tmp_path / "model")
    with pytest.raises(FileError, match=r"activation_fn was .* Pass it again"):
        PPO.load(tmp_path / "model")
    assert PPO.load(tmp_path / "model", policy_kwargs=kwargs).policy.mlp_extractor.policy_net[1].negative_slope == 0.2


def test_an_interrupted_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    agent = small(PPO, "CartPole-v1")
    agent.save(tmp_path / "model")
    before = (tmp_path / "model.zip").read_bytes()

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(archive.os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        agent.learn(64).save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(("name", "load"), [("model", Agent.load), ("policy", Policy.load), ("replay", Replay.load)])
def test_cut_and_altered_files_give_a_clear_error(name, load):
    data, rng = (FORMATS / f"{name}-1.zip").read_bytes(), random.Random(0)
    for _ in range(40):
        at = rng.randrange(100, len(data) - 200)
        for damaged in (data[:at], data[:at] + bytes(byte ^ 0xFF for byte in data[at : at + 90]) + data[at + 90 :]):
            with pytest.raises(FileError):
                load(io.BytesIO(damaged))


JUNK = [None, True, -1, 0, 10**12, 1e308, "x", [], [10**9], {}, {"$array": "x"}, {"@": "class", "name": "os:system"}]


def places(value):
    """Every (container, key) in a JSON document, but only the first few of a long list."""
    keys = value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@pytest.mark.parametrize(("name", "load"), [("model", Agent.load), ("policy", Policy.load), ("replay", Replay.load)])
@pytest.mark.thinned(6)
def test_a_whole_zip_with_altered_content_opens_or_gives_a_clear_error(name, load):
    rng, refused = random.Random(0), 0

    def alter(document):
        container, key = rng.choice(places(document))
        container[key] = rng.choice(JUNK)

    for _ in range(250):
        try:
            loaded = load(edited(FORMATS / f"{name}-1.zip", alter))
            if name == "replay":
                loaded.sample(8)
        except PacelineError:
            refused += 1
    assert refused > 50


def test_oversized_and_foreign_files_are_refused_at_once(tmp_path):
    def widen(document):
        document["content"]["settings"]["policy_kwargs"]["net_arch"] = [30_000, 30_000]

    with pytest.raises(FileError, match="far larger networks"):
        Agent.load(edited(FORMATS / "model-1.zip", widen))
    with zipfile.ZipFile(bomb := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("paceline.json", b" " * 30_000_000)
    with pytest.raises(PacelineError, match="would unpack to 30,000,000 bytes"):
        Agent.load(bomb)
    torch.save({"weights": torch.zeros(1)}, tmp_path / "foreign.zip")
    with pytest.raises(FileError, match="not one that Paceline wrote"):
        Agent.load(tmp_path / "foreign.zip")
    with pytest.raises(FileError, match="not a Paceline file"):
        Agent.load(io.BytesIO(b"cos\nsystem\n(S'true'\ntR."))


def test_large_arrays_are_written_in_pieces(monkeypatch):
    monkeypatch.setattr(archive, "_SHARD_BYTES", 100)
    arrays = {
        "long": np.arange(999.0).reshape(-1, 3),
        "wide": np.ones((2, 99)),
        "scalar": np.array(True),
        "none": np.ones(0),
    }
    archive.write(file := io.BytesIO(), "replay", arrays)
    with archive.reading(file, "replay") as content:
        np.testing.assert_equal(content, arrays)
    assert len(zipfile.ZipFile(file).namelist()) > 80


def test_files_of_every_format_version_open():
    """tests/formats/README.md says how they were made."""
    expected = json.loads((FORMATS / "expected.json").read_text())
    agent = SAC.load(FORMATS / "model-1.zip", "Pendulum-v1")
    for policy in (agent, Policy.load(FORMATS / "policy-1.zip")):
        actions = policy.predict(expected["observations"], deterministic=True)[0]
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    assert len(SAC.load(FORMATS / "checkpoint-1.zip").replay_buffer) == 60
    agent.load_replay_buffer(FORMATS / "replay-1.zip")
    assert [agent.replay_buffer[i].reward for i in range(60)] == expected["rewards"]
    assert agent.learn(5, reset_num_timesteps=False).n_updates == expected["n_updates"] + 5


def test_a_replay_for_other_spaces_is_refused():
    with pytest.raises(PacelineError, match="saved observation space"):
        small(DQN, "CartPole-v1").load_replay_buffer(FORMATS / "replay-1.zip")


def stacked_few():
    """Each frame is filled with its step's number."""
    frame = gym.spaces.Box(0, 255, (16, 16), np.uint8)
    env = gym.wrappers.TransformObservation(Few(), lambda x: np.full(frame.shape, x[0], np.uint8), frame)
    return gym.wrappers.FrameStackObservation(env, 2)


def test_stored_files_with_memory_masks_and_single_frames_open():
    agent = DQN.load(FORMATS / "model-1-memory.zip", stacked_few(), engine="eager")
    agent.load_replay_buffer(FORMATS / "replay-1-stacked.zip")
    last = agent.replay_buffer[-1]
    assert last.next_observation[:, 0, 0].tolist() == [3, 4]
    assert (last.extras["next_action_mask"] == Few().mask_at(4)).all()
    state = agent.predict(last.observation, action_masks=last.extras["action_mask"])[1]
    np.testing.assert_allclose(state[0].ravel(), [0.184293, -0.171709], atol=1e-5)
    assert agent.learn(2, reset_num_timesteps=False).n_updates == 6


def test_an_algorithm_whose_settings_are_a_nested_class_is_found():
    class Nested(PPO):
        @dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
        class Settings(PPO.Settings):
            bonus: float = 0.0

    Nested("MlpPolicy", "CartPole-v1", bonus=2.0).save(file := io.BytesIO())
    assert (type(loaded := Agent.load(file)), loaded.bonus) == (Nested, 2.0)
