"""The model files of Stable-Baselines3 and sb3-contrib."""

import math
import re
from typing import Any

import numpy as np

from paceline.common.legacy import sb3_policies, tensors
from paceline.common.legacy.agents import OldAgent, Weights
from paceline.common.legacy.documents import Document
from paceline.common.legacy.gym_spaces import rebuild_space
from paceline.common.legacy.pickles import Inert
from paceline.errors import FileError
from paceline.experience import HerReplayBuffer

_SETTINGS = """
    gamma seed verbose n_steps batch_size n_epochs gae_lambda normalize_advantage ent_coef vf_coef max_grad_norm
    target_kl use_sde sde_sample_freq n_critic_updates cg_max_steps cg_damping line_search_shrinking_factor
    line_search_max_iter sub_sampling_factor buffer_size learning_starts tau gradient_steps optimize_memory_usage
    use_sde_at_warmup target_entropy target_update_interval policy_delay target_policy_noise target_noise_clip
    exploration_fraction exploration_initial_eps exploration_final_eps top_quantiles_to_drop_per_net
""".split()  # noqa: SIM905
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_BUFFERS = (
    ".running_mean",
    ".running_var",
    ".num_batches_tracked",
    ".ra_mean",
    ".ra_var",
    ".steps",
    "exploration_rate",
)
_GOAL_STRATEGIES = {0: "future", 1: "final", 2: "episode"}


def read(members: dict[str, bytes]) -> OldAgent:
    data, weights = Document(members["data"]), tensors.loads(members["policy.pth"])
    text = members.get("_stable_baselines3_version", b"0").decode()
    version = tuple(map(int, re.findall(r"\d+", text)[:2]))
    algorithm = _algorithm(data, weights)
    spaces = rebuild_space(data["observation_space"]), rebuild_space(data["action_space"])
    agent = OldAgent(f"SB3's {algorithm}", None if algorithm == "ARS" else algorithm, *spaces)
    agent.settings = {name: data[name] for name in _SETTINGS if name in data}
    sb3_policies.take_policy(agent, algorithm, data, weights, version)
    if agent.algorithm:
        _take_settings(agent, data, version)
        _take_progress(agent, data, members)
    return agent


def _algorithm(data: Document, weights: Weights) -> str:
    """A file doesn't name its algorithm, so this goes by the settings and weights that only some have."""

    def has(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in weights)

    if "clip_range" in data:
        is_masked = "Mask" in data["policy_class"].name or "Mask" in str(data.get("rollout_buffer_class"))
        return "RecurrentPPO" if has("lstm_actor.") else "MaskablePPO" if is_masked else "PPO"
    if has("actor_target."):
        return "DDPG" if (data["policy_delay"], data["target_noise_clip"]) == (1, 0) else "TD3"
    signs = {
        "TRPO": "cg_damping" in data,
        "A2C": "gae_lambda" in data,
        "ARS": "n_delta" in data,
        "QRDQN": has("quantile_net."),
        "DQN": has("q_net."),
        "TQC": "top_quantiles_to_drop_per_net" in data,
        "SAC": has("critic_target."),
        "CrossQ": has("actor.latent_pi."),
    }
    for name, holds in signs.items():
        if holds:
            return name
    raise FileError("The file is of SB3, but of an algorithm that neither SB3 nor sb3-contrib has.")


def _take_settings(agent: OldAgent, data: Document, version: tuple[int, ...]) -> None:
    settings = agent.settings
    agent.take_schedules(**{name: data[name] for name in _SCHEDULES if name in data})
    settings["stats_window_size"] = data.get("_stats_window_size", 100)
    if agent.algorithm == "A2C":
        settings["use_rms_prop"] = "RMSprop" in str(agent.policy_kwargs.get("optimizer_class"))
    if agent.algorithm == "CrossQ":  # it has the attribute, and no target that would use it
        del settings["tau"]
    if "buffer_size" not in data:
        return
    agent.take_action_noise(data.get("action_noise"))
    match data["train_freq"]:
        case _ if data.get("n_episodes_rollout", -1) > 0:
            settings["train_freq"] = data["n_episodes_rollout"], "episode"
        case Inert(args=(count, unit)):
            settings["train_freq"] = count, _member(unit)
        case frequency:
            settings["train_freq"] = frequency
    if agent.algorithm in ("DQN", "QRDQN") and (1, 4) <= version < (2, 0):  # those saved it divided among the envs
        settings["target_update_interval"] *= data["n_envs"]
    _take_replay(agent, data.get("replay_buffer_class"), data.get("replay_buffer_kwargs") or {})


def _take_replay(agent: OldAgent, cls: Inert | None, kwargs: dict[str, Any]) -> None:
    if cls is not None and cls.name == "HerReplayBuffer":
        agent.settings |= {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": hindsight_options(kwargs)}
        if kwargs.get("copy_info_dict"):
            agent.losses["replay_buffer_kwargs"] = "copy_info_dict was on, but here compute_reward gets empty infos."
    elif cls is not None and not cls.module.startswith("stable_baselines3."):
        agent.losses["replay_buffer_class"] = f"replay_buffer_class was {cls}, so training would use a plain Replay."


def hindsight_options(saved: dict[str, Any]) -> dict[str, Any]:
    strategy = _member(saved.get("goal_selection_strategy", "future"))
    return {
        "n_sampled_goal": saved.get("n_sampled_goal", 4),
        "goal_selection_strategy": _GOAL_STRATEGIES.get(strategy, strategy),
    }


def _member(value: Any) -> Any:
    """Of an enum, which Python pickles by its value or by its name."""
    value = value.args[-1] if isinstance(value, Inert) and value.args else value
    return value.lower() if isinstance(value, str) else value


def _take_progress(agent: OldAgent, data: Document, members: dict[str, bytes]) -> None:
    saved = {name: tensors.loads(members[name]) for name in members.keys() - {"policy.pth"} if name.endswith(".pth")}
    variables = saved.get("pytorch_variables.pth") or saved.get("tensors.pth") or {}
    log_alpha = variables.get("log_ent_coef")
    variables = {} if log_alpha is None else {"log_ent_coef": log_alpha.reshape(()).copy()}
    optimizers = {}
    for name in ("policy", "actor", "critic", "ent_coef"):
        if optimizer := saved.get(f"{name}.optimizer.pth") or saved.get(f"{name}_optimizer.pth"):
            states = _states_by_name(optimizer, name, variables if name == "ent_coef" else agent.weights)
            if states is None:
                agent.losses[name] = f"The {name} optimiser's state doesn't fit the weights, so it starts afresh."
            optimizers[name] = {} if "optimizer_class" in agent.losses and name != "ent_coef" else states or {}
    recent = [(float(each["r"]), int(each["l"]), 0, False, False, None) for each in data.get("ep_info_buffer") or []]
    agent.training = {
        "n_envs": data.get("n_envs") or 1,
        "variables": variables,
        "optimizers": optimizers,
        "n_updates": data.get("_n_updates", 0),
        "tally": {"steps": int(data["num_timesteps"]), "episodes": int(data.get("_episode_num", 0)), "recent": recent},
        "budget": {"steps": float(data.get("_total_timesteps") or math.inf)},
        # On-policy agents keep this only under VecNormalize. The others always do, so their files can't tell.
        "was_normalized": data.get("_last_original_obs") is not None if "gae_lambda" in data else None,
    }


def _states_by_name(optimizer: dict[str, Any], owner: str, weights: Weights) -> dict[str, Any] | None:
    """An optimiser counts its parameters in the order of the weights. Which it has depends on the version."""
    numbers = [number for group in optimizer["param_groups"] for number in group["params"]]
    everything = [name for name in weights if not name.endswith(_BUFFERS)]
    own = [name for name in everything if name.startswith((f"{owner}.", "q_net."))]
    for names in (own, [name for name in own if ".features_extractor." not in name], everything):
        if len(names) == len(numbers):
            states = {name: optimizer["state"].get(number, {}) for name, number in zip(names, numbers, strict=True)}
            fits = (
                np.size(value) == weights[name].size or not np.ndim(value)
                for name, state in states.items()
                for value in state.values()
            )
            if all(fits):
                return {name: _tensors(state, weights[name].shape) for name, state in states.items() if state}
    return None


def _tensors(state: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    arrays = {key: np.array(value, np.float32) for key, value in state.items() if value is not None}
    return {key: {"@": "tensor", "values": x.reshape(shape) if x.ndim else x} for key, x in arrays.items()}
