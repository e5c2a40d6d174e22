"""SB3's policies as ours: the class, its arguments, and the names of its weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import MultiBinary

from paceline import policies
from paceline.common.legacy import networks
from paceline.common.legacy.agents import OldAgent, Weights, clips_off_centre, renamed, widths
from paceline.common.legacy.pickles import Inert
from paceline.errors import FileError
from paceline.policies import recipes

_THEIRS = ("stable_baselines3.", "sb3_contrib.")
_CLASSES: dict[str, type[policies.Policy]] = {
    "DQN": policies.DQNPolicy,
    "QRDQN": policies.QRDQNPolicy,
    "DDPG": policies.TD3Policy,
    "TD3": policies.TD3Policy,
    "SAC": policies.SACPolicy,
    "TQC": policies.TQCPolicy,
    "CrossQ": policies.CrossQPolicy,
    "ARS": networks.ARSPolicy,
}
_EXTRACTORS = {"Cnn": "NatureCNN", "MultiInput": "CombinedExtractor", "Mlp": "FlattenExtractor"}


def take_policy(
    agent: OldAgent, algorithm: str, data: Mapping[str, Any], weights: Weights, version: tuple[int, ...]
) -> None:
    """Widths come from the weights, because the defaults and the meaning of `net_arch` changed between versions."""
    saved_class, saved_kwargs = data["policy_class"], data["policy_kwargs"]
    kwargs = {name: _argument(value) for name, value in saved_kwargs.items() if name not in ("device", "use_sde")}
    if kwargs.pop("sde_net_arch", None) is not None:
        raise FileError("The policy has an sde_net_arch, which SB3 dropped in version 1.3. Paceline lacks it too.")
    family = next((name for name in _EXTRACTORS if name in saved_class.name), "Mlp")
    memory = "Lstm" if algorithm == "RecurrentPPO" else ""
    kwargs |= {"memory": "lstm"} if memory else {}
    agent.use(_CLASSES.get(algorithm, policies.ActorCriticPolicy), f"{family}{memory}Policy")
    agent.policy_kwargs, agent.weights = dict(kwargs), weights
    _find_optimizer(agent)
    given = dict(agent.policy_kwargs)
    extractor = agent.policy_kwargs.setdefault("features_extractor_class", getattr(policies, _EXTRACTORS[family]))
    if extractor is policies.CombinedExtractor:
        options = kwargs.get("features_extractor_kwargs") or {}
        agent.policy_kwargs["features_extractor_kwargs"] = options | {"embed": False, "only_images": True}
    match algorithm:
        case "DQN" | "QRDQN":
            _q_values(agent, data)
        case "DDPG" | "TD3" | "SAC" | "TQC":
            _actor_and_critics(agent, version)
        case "CrossQ":
            _cross_q(agent)
        case "ARS":
            _ars(agent, is_linear="Linear" in saved_class.name)
        case _:
            _actor_critic(agent)
    if algorithm == "MaskablePPO":
        _masked(agent)
    if not saved_class.module.startswith(_THEIRS):  # a user's class sets its own widths, and may take other arguments
        agent.policy_class, agent.policy_name = f"{saved_class.module}:{saved_class.name}", None
        agent.policy_kwargs = given | (clips_off_centre(agent.action_space) if "gae_lambda" in data else {})


def _argument(value: Any) -> Any:
    """A class is only named, to be looked up among those that are already defined."""
    match value:
        case dict():
            return {key: _argument(item) for key, item in value.items()}
        case list():
            return [_argument(item) for item in value]
        case tuple():
            return {"@": "tuple", "items": _argument(list(value))}
        case Inert(args=None) if value.module.startswith(_THEIRS) and value.name in _EXTRACTORS.values():
            return getattr(policies, value.name)
        case Inert(name="RMSpropTFLike", args=None):
            return {"@": "class", "name": "paceline.common.rmsprop_tf_like:RMSpropTFLike"}
        case Inert(args=None):
            return {"@": "class", "name": f"{value.module}:{value.name}"}
        case Inert():
            return {"@": "unsaved", "repr": repr(value)}
    return value


def _find_optimizer(agent: OldAgent) -> None:
    """An optimiser that can't be found must not keep the agent from acting."""
    kwargs = agent.policy_kwargs
    if "optimizer_class" not in kwargs:
        return
    try:
        kwargs["optimizer_class"] = recipes.decode(kwargs["optimizer_class"], "optimizer_class")
    except FileError:
        name = kwargs["optimizer_class"].get("name", "code")
        kwargs["optimizer_class"], kwargs["optimizer_kwargs"] = torch.optim.Adam, {}
        agent.losses["optimizer_class"] = (
            f"optimizer_class was {name}, which isn't imported, so training would use Adam."
        )


def _actor_critic(agent: OldAgent) -> None:
    kwargs, weights = agent.policy_kwargs, agent.weights
    kwargs |= clips_off_centre(agent.action_space)
    kwargs["net_arch"] = {
        "pi": widths(weights, "mlp_extractor.policy_net"),
        "vf": widths(weights, "mlp_extractor.value_net"),
    }
    prefixes: dict[str, str | None] = {"pi_features_extractor.": None}  # other names of the same weights
    if kwargs.get("share_features_extractor", True):
        prefixes["vf_features_extractor."] = None
    if shared := widths(weights, "mlp_extractor.shared_net"):
        agent.use(networks.SharedLayersPolicy)
        kwargs["shared_arch"] = shared
        prefixes |= {
            "features_extractor.": "features_extractor.inner.",
            "mlp_extractor.shared": "features_extractor.shared",
        }
    agent.weights = renamed(weights, prefixes)


def _masked(agent: OldAgent) -> None:
    """sb3-contrib has a logit for each value of a bit, and we have their difference."""
    agent.settings["use_masking"] = True
    if isinstance(agent.action_space, MultiBinary):
        for name in ("action_net.weight", "action_net.bias"):
            agent.weights[name] = agent.weights[name][1::2] - agent.weights[name][::2]


def _q_values(agent: OldAgent, data: Mapping[str, Any]) -> None:
    names = {name.replace("quantile_net", "q_net"): array for name, array in agent.weights.items()}
    agent.weights = renamed(names, {"features_extractor.": None})
    agent.weights["exploration_rate"] = np.array(data.get("exploration_rate", 0), np.float32)
    agent.policy_kwargs["net_arch"] = widths(agent.weights, "q_net.q_net")[:-1]


def _actor_and_critics(agent: OldAgent, version: tuple[int, ...]) -> None:
    early = {f"{net}.q{i + 1}_net.": f"{net}.qf{i}." for net in ("critic", "critic_target") for i in range(2)}
    weights = agent.weights = renamed(agent.weights, {"features_extractor.": None, **early})
    actor = (
        widths(weights, "actor.mu")[:-1]
        if "actor_target.mu.0.weight" in weights
        else widths(weights, "actor.latent_pi")
    )
    kwargs = agent.policy_kwargs
    kwargs["net_arch"] = {"pi": actor, "qf": widths(weights, "critic.qf0")[:-1]}
    kwargs["n_critics"] = len({name.split(".")[1] for name in weights if name.startswith("critic.qf")})
    kwargs.setdefault("share_features_extractor", version < (1, 6))


def _ars(agent: OldAgent, is_linear: bool) -> None:
    kwargs, weights = agent.policy_kwargs, agent.weights
    kwargs.pop("with_bias", None)
    kwargs.setdefault("squash_output", not is_linear)
    kwargs["net_arch"] = widths(weights, "action_net")[:-1]
    for i, width in enumerate(widths(weights, "action_net")):
        weights.setdefault(f"action_net.{2 * i}.bias", np.zeros(width, np.float32))


def _cross_q(agent: OldAgent) -> None:
    def linear_widths(prefix: str) -> list[int]:
        return [len(x) for name, x in agent.weights.items() if name.startswith(prefix) and name.endswith(".weight")]

    agent.policy_kwargs["net_arch"] = {"pi": linear_widths("actor.latent_pi."), "qf": linear_widths("critic.qf0.")[:-1]}
