"""Exports are slow, so these few combine many features. benchmarks/export.py has every kind of policy."""

import json
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box

from paceline import PPO, Policy, cli
from paceline.common.env_util import make_vec_env
from paceline.common.vec_env import VecNormalize
from paceline.errors import FileError, MissingExtraError, SettingError
from paceline.policies import Decision
from tests.probes import small

onnx = pytest.importorskip("onnx")
from benchmarks.export import TOLERANCE, largest_difference, random_policy  # noqa: E402


class Branching(Policy):
    def act(self, observation, carry, deterministic):
        return Decision(observation if observation.sum() > 0 else -observation)


def test_nested_spaces_memory_masks_and_statistics_act_as_in_predict_without_the_critic(tmp_path):
    policy = random_policy("everything")
    description = policy.export(tmp_path / "policy.onnx")
    assert largest_difference(policy, tmp_path / "policy.onnx") < TOLERANCE

    model = onnx.load(tmp_path / "policy.onnx")
    onnx.checker.check_model(model)
    assert {each.key: json.loads(each.value) for each in model.metadata_props} == {"paceline": description}
    entries = {each.pop("name"): each for each in description["inputs"] + description["outputs"]}
    assert [*entries] == [each.name for each in (*model.graph.input, *model.graph.output)]
    assert "observation.secret" not in entries
    assert entries["action.gear"] == {"dtype": "int64", "shape": ["batch"], "space": "Discrete", "low": -2, "high": 2}
    assert (entries["action.force"]["low"], entries["state.h"]["shape"]) == ([2, -10], ["batch", 1, 8])
    stored = (tmp_path / "policy.onnx").read_bytes()
    assert not any(word in stored for word in (b"critic", b"value_net", b"vf_features", b".py"))


def test_an_onnx_file_that_would_act_otherwise_is_refused(tmp_path):
    class Shy(Policy):
        def act(self, observation, carry, deterministic):
            return Decision(observation)

        def predict(self, *args):
            return super().predict(*args)[0] / 2, None

    with pytest.raises(SettingError, match="ONNX model gave other actions than predict"):
        Shy(Box(-1, 1, (1,)), Box(-1, 1, (1,))).export(tmp_path / "policy.onnx")
    assert not [*tmp_path.iterdir()]


def test_the_command_exports_a_users_extractor(tmp_path, monkeypatch, capsys):
    policy = random_policy("user's extractor")
    policy.save(tmp_path / "policy.zip")
    monkeypatch.setattr(sys, "path", list(sys.path))
    cli.app(["export", str(tmp_path / "policy.zip"), str(tmp_path / "policy.onnx")], standalone_mode=False)
    assert "observation: float32[batch, 5]" in capsys.readouterr().out
    assert largest_difference(policy, tmp_path / "policy.onnx") < TOLERANCE


def test_the_statistics_of_vec_normalize_are_never_left_out_unasked(tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    wrapper = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    agent = small(PPO, wrapper).learn(8)
    agent.save("model")
    agent.policy.save("policy")
    for policy in (agent.policy, PPO.load("model").policy, Policy.load("model"), Policy.load("policy")):
        with pytest.raises(SettingError, match="stats="):
            policy.export("policy.onnx")
    with pytest.raises(FileError, match="--stats"):
        cli.app(["export", "policy.zip", "policy.onnx"], standalone_mode=False)
    with pytest.warns(UserWarning, match="now learns without it"):
        PPO.load("model", "Pendulum-v1").learn(1)

    agent.policy.export("policy.onnx", stats=wrapper)
    raw = np.float32([[0.6, 0.8, -1], [1, 0, 5]])
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": raw})
    np.testing.assert_allclose(actions, agent.predict(wrapper.normalize_obs(raw), deterministic=True)[0], atol=1e-6)
    assert not agent.policy.normalizer.is_active


def test_what_cannot_be_exported_says_why_and_spares_the_old_file(tmp_path, monkeypatch):
    policy, file = Branching(Box(-np.inf, np.inf, (1,)), Box(-np.inf, np.inf, (1,))), tmp_path / "policy.onnx"
    file.write_bytes(b"old")
    with pytest.raises(SettingError, match=r"test_onnx.py:\d+.*branch on a tensor's values"):
        policy.export(file)
    with pytest.raises(FileError, match=r"ends in \.onnx"):
        policy.export(tmp_path / "model.zip")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(MissingExtraError, match=r"\[onnx\]"):
        policy.export(file)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
