"""Every version of every format has a stored file, and each opens. README.md says how they were made."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import paceline.algorithms
from paceline import Agent, Policy, Replay, archive
from paceline.common.env_util import make_vec_env
from paceline.common.vec_env import VecNormalize

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("*.zip"))
OPENERS = {
    "model": Agent.load,
    "checkpoint": Agent.load,
    "policy": Policy.load,
    "replay": Replay.load,
    "normalization": lambda file: VecNormalize.load(file, make_vec_env("Pendulum-v1")),
}


def format_of(file):
    """As the file itself says, since an old one could be copied under a new name."""
    with zipfile.ZipFile(file) as members:
        document = json.loads(members.read("paceline.json"))
    return document["kind"], document["version"]


def test_every_version_of_every_format_has_a_stored_file():
    written = {(kind, version + 1) for kind, newest in archive.FORMAT_VERSIONS.items() for version in range(newest)}
    assert set(map(format_of, FILES)) == written, "Store a small file of the new version in tests/formats."


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_stored_file_opens_as_what_its_name_says(file):
    kind, version = format_of(file)
    assert file.stem.split("-")[:2] == [kind, str(version)]
    assert isinstance(OPENERS[kind](file), Agent | Policy | Replay | VecNormalize)


def test_the_stored_statistics_normalise():
    env = OPENERS["normalization"](HERE / "normalization-1.zip")
    np.testing.assert_allclose(env.normalize_obs(np.array([[0.5, 2.5, -0.5]])), [[0, 1, -0.5]], atol=1e-6)


@pytest.mark.filterwarnings("ignore:Results may differ in their last bits")
def test_a_run_resumes_from_the_stored_checkpoint(tmp_path):
    expected = json.loads((HERE / "expected.json").read_text())
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(HERE / "checkpoint-1.zip", tmp_path / "checkpoints" / "step-60.zip")
    agent = paceline.resume(tmp_path, total_timesteps=65, engine="eager")
    assert (agent.num_timesteps, agent.n_updates) == (65, expected["n_updates"] + 5)
    assert [agent.replay_buffer[i].reward for i in range(60)] == expected["rewards"]


def test_version_2_holds_what_a_user_put_on_the_agent():
    agent = Agent.load(HERE / "model-2.zip")
    assert (agent.stage, type(agent.actor.optimizer).__name__) == ({"level": (2, "hard")}, "SGD")
    assert all("momentum_buffer" in agent.actor.optimizer.state[each] for each in agent.actor.parameters())
    assert Policy.load(HERE / "policy-2.zip").actor.mu[1].negative_slope == 0.3
