"""The model files of Stable-Baselines 2: which algorithm it was, and its settings."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline import archive
from paceline.common.legacy import sb2_policies
from paceline.common.legacy.agents import OldAgent
from paceline.common.legacy.documents import Document
from paceline.common.legacy.gym_spaces import rebuild_space
from paceline.errors import FileError
from paceline.schedules import Schedule

_SIGNS = {
    "kfac_clip": "ACKTR",
    "replay_ratio": "ACER",
    "noptepochs": "PPO2",
    "optim_epochs": "PPO1",
    "max_kl": "TRPO",
    "exploration_fraction": "DQN",
    "actor_lr": "DDPG",
    "policy_delay": "TD3",
    "tau": "SAC",
    "vf_coef": "A2C",
}
"""A file doesn't name its algorithm. It is the first of these whose setting the file has."""
_OURS = {"PPO1": "PPO", "PPO2": "PPO", "ACKTR": None, "ACER": None}
_SAME_NAME = """
    gamma seed verbose n_steps vf_coef ent_coef max_grad_norm cg_damping buffer_size learning_starts train_freq
    batch_size tau target_entropy policy_delay target_policy_noise target_noise_clip double_q prioritized_replay
    prioritized_replay_alpha exploration_fraction exploration_final_eps
""".split()  # noqa: SIM905
_RENAMED = {
    "lam": "gae_lambda",
    "noptepochs": "n_epochs",
    "optim_epochs": "n_epochs",
    "optim_batchsize": "batch_size",
    "timesteps_per_actorbatch": "n_steps",
    "timesteps_per_batch": "n_steps",
    "entcoeff": "ent_coef",
    "epsilon": "rms_prop_eps",
    "max_kl": "target_kl",
    "cg_iters": "cg_max_steps",
    "vf_iters": "n_critic_updates",
    "target_network_update_freq": "target_update_interval",
    "critic_lr": "critic_learning_rate",
    "nb_rollout_steps": "train_freq",
    "nb_train_steps": "gradient_steps",
}
_SCHEDULES = dict.fromkeys(["learning_rate", "actor_lr", "vf_stepsize", "optim_stepsize"], "learning_rate")
_SCHEDULES |= dict.fromkeys(["cliprange", "clip_param"], "clip_range")


def read_zip(members: dict[str, bytes]) -> OldAgent:
    arrays = archive.read_npz(members["parameters"])
    return read(Document(members["data"]), {name: arrays[name] for name in json.loads(members["parameter_list"])})


def read(data: Mapping[str, Any], parameters: dict[str, Any] | list[Any]) -> OldAgent:
    """Before version 2.6 the parameters have no names."""
    name = next((algorithm for setting, algorithm in _SIGNS.items() if setting in data), None)
    if name is None:
        raise FileError("The file is of Stable-Baselines 2, but its settings fit none of the algorithms known here.")
    spaces = rebuild_space(data["observation_space"]), rebuild_space(data["action_space"])
    agent = OldAgent(f"Stable-Baselines 2's {name}", _OURS.get(name, name), *spaces)
    if agent.algorithm:
        _take_settings(agent, name, data)
    named = parameters if isinstance(parameters, dict) else {str(i): each for i, each in enumerate(parameters)}
    sb2_policies.take_policy(agent, name, data, {key: np.asarray(each) for key, each in named.items()})
    return agent


def _take_settings(agent: OldAgent, name: str, data: Mapping[str, Any]) -> None:
    names = dict(zip(_SAME_NAME, _SAME_NAME, strict=True)) | _RENAMED
    settings = agent.settings = {ours: data[theirs] for theirs, ours in names.items() if data.get(theirs) is not None}
    agent.take_schedules(**{ours: data[theirs] for theirs, ours in _SCHEDULES.items() if theirs in data})
    agent.take_action_noise(data.get("action_noise"))
    agent.training["n_envs"] = n_envs = data.get("n_envs") or 1
    if name == "PPO2":
        settings["batch_size"] = data["n_steps"] * n_envs // data["nminibatches"]
        value_range = data["cliprange"] if data.get("cliprange_vf") is None else data["cliprange_vf"]
        agent.take_schedules(
            clip_range_vf=None if isinstance(value_range, int | float) and value_range < 0 else value_range
        )
    elif name == "TD3":  # the file leaves it out, and by default the two are equal
        settings["gradient_steps"] = -1
    elif name == "DQN":
        settings.setdefault("double_q", True)
    shape = data.get("lr_schedule") or data.get("schedule") or "constant"
    if shape == "linear":
        settings["learning_rate"] = Schedule.linear(settings["learning_rate"])
    elif shape != "constant":
        agent.losses["learning_rate"] = f"learning_rate followed the schedule {shape!r:.50}, and is now constant."
