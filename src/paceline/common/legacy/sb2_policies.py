"""The TensorFlow variables of Stable-Baselines 2 as our policies.

Variables come in the order in which they were made, so that and their shapes tell the layers apart.
"""

import warnings
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from paceline import policies, spaces
from paceline.common.legacy import networks
from paceline.common.legacy.agents import OldAgent, Weights, clips_off_centre
from paceline.common.legacy.pickles import Inert
from paceline.errors import FileError
from paceline.policies import Policy

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "selu": nn.SELU, "sigmoid": nn.Sigmoid}
_ACTIVATIONS |= {"softplus": nn.Softplus, "softsign": nn.Softsign}
_UNDERSTOOD = {"layers", "net_arch", "act_fun", "layer_norm", "dueling", "feature_extraction", "reg_weight"}
_NATURE_STRIDES = (4, 2, 1)


class _Layer(NamedTuple):
    weight: np.ndarray
    """[outputs, inputs], as in PyTorch."""
    bias: np.ndarray
    norm: tuple[np.ndarray, np.ndarray] | None
    """The weight and bias of the layer normalisation that follows."""


class _Variables:
    """Hands out the variables a layer or a network at a time."""

    def __init__(self, arrays: list[np.ndarray], agent: OldAgent) -> None:
        self._arrays, self._agent = deque(arrays), agent
        self.has_norms = False

    def next_has(self, dimensions: int) -> bool:
        return bool(self._arrays) and self._arrays[0].ndim == dimensions

    def array(self) -> np.ndarray:
        return self._arrays.popleft()

    def layer(self) -> _Layer:
        weight, bias, norm = self.array().T, self.array(), None
        # Two more vectors and then another layer's matrix: those two are a layer normalisation.
        if self.next_has(1) and len(self._arrays) > 2 and self._arrays[2].ndim > 1:
            offset, gain = self.array(), self.array()
            norm, self.has_norms = (gain, offset), True
        return _Layer(weight, bias, norm)

    def layers(self, count: int) -> list[_Layer]:
        return [self.layer() for _ in range(count)]

    def actor_depth(self, kwargs: dict[str, Any]) -> int:
        """Its hidden layers end at the first with an output for each action, unless `layers` says otherwise."""
        if kwargs.get("layers") is not None:
            return len(kwargs["layers"])
        return [each.shape[1:] for each in self._arrays if each.ndim == 2].index(self._agent.action_space.shape or ())

    def extractor(self) -> Weights:
        """The Nature CNN, if one comes next. TensorFlow has the channels last."""
        if not self.next_has(4):
            return {}
        weights: Weights = {}
        sides = (self._agent.observation_space.shape or ())[:2]
        for i, stride in enumerate(_NATURE_STRIDES):
            kernel, bias = self.array().transpose(3, 2, 0, 1), self.array().ravel()
            weights |= {f"cnn.{2 * i}.weight": kernel, f"cnn.{2 * i}.bias": bias}
            sides = tuple((side - kernel.shape[-1]) // stride + 1 for side in sides)
        weight, bias, _ = self.layer()
        weight = weight.reshape(len(weight), *sides, -1).transpose(0, 3, 1, 2).reshape(weight.shape)
        self._agent.policy_kwargs["features_extractor_class"] = policies.NatureCNN
        self._agent.policy_kwargs["features_extractor_kwargs"] = {"features_dim": len(weight)}
        return weights | {"linear.0.weight": weight, "linear.0.bias": bias}


def take_policy(agent: OldAgent, algorithm: str, data: Mapping[str, Any], arrays: Weights) -> None:
    kwargs = data.get("policy_kwargs") or {}
    if lacking := _unsupported(agent, algorithm, data, arrays):
        raise FileError(f"Paceline can't open a policy of Stable-Baselines 2 with {lacking}.")
    _take_activation(agent, data["policy"], kwargs.get("act_fun"))
    variables = _Variables(list(arrays.values()), agent)
    match algorithm:
        case "DQN":
            _q_values(agent, variables, arrays)
        case "SAC":
            _soft(agent, variables, kwargs)
        case "TD3":
            _twin(agent, variables, kwargs)
        case "DDPG":
            _ddpg(agent, variables, data, list(arrays.values()))
        case _:
            _actor_critic(agent, variables, _depths(kwargs, arrays))


def _unsupported(agent: OldAgent, algorithm: str, data: Mapping[str, Any], arrays: Weights) -> str | None:
    if "Lstm" in data["policy"].name or any("lstm" in name for name in arrays):
        return "an LSTM"
    if algorithm == "DQN" and data.get("param_noise"):
        return "parameter noise"
    if spaces.is_image(agent.observation_space) != any(each.ndim == 4 for each in arrays.values()):
        return "images but no CNN, or a CNN for anything but uint8 images"
    return next((f"the argument {name}" for name in data.get("policy_kwargs") or {} if name not in _UNDERSTOOD), None)


def _take_activation(agent: OldAgent, policy_class: Inert, function: Inert | None) -> None:
    if function is not None:
        is_known = function.module.startswith("tensorflow") and function.name in _ACTIVATIONS
        unsaved = {"@": "unsaved", "repr": repr(function)}
        agent.policy_kwargs["activation_fn"] = _ACTIVATIONS[function.name] if is_known else unsaved
    elif not policy_class.module.startswith("stable_baselines."):
        warnings.warn(
            f"The policy was {policy_class}, which is code. Its layers follow from the weights, and its activation is "
            "taken to be the default. If it was another, give activation_fn in policy_kwargs.",
            stacklevel=1,
        )


def _choose(agent: OldAgent, variables: _Variables, plain: type[Policy], normed: type[Policy]) -> None:
    if variables.has_norms:
        agent.use(normed)
    else:
        agent.use(plain, "CnnPolicy" if "features_extractor_class" in agent.policy_kwargs else "MlpPolicy")


def _put(agent: OldAgent, prefix: str, part: Weights | _Layer | list[_Layer]) -> None:
    """Adds an extractor's weights, a linear layer, or an `nn.Sequential` with activations between its layers."""
    if isinstance(part, _Layer):
        part = {"weight": part.weight, "bias": part.bias}
    elif isinstance(part, list):
        part = _sequential(part)
    agent.weights |= {f"{prefix}.{name}": array for name, array in part.items()}


def _sequential(layers: list[_Layer]) -> Weights:
    weights: Weights = {}
    index = 0
    for layer in layers:
        for weight, bias in filter(None, [(layer.weight, layer.bias), layer.norm]):
            weights |= {f"{index}.weight": weight, f"{index}.bias": bias}
            index += 1
        index += 1  # the activation
    return weights


def _widths(layers: list[_Layer]) -> list[int]:
    return [len(layer.weight) for layer in layers]


def _depths(kwargs: dict[str, Any], arrays: Weights) -> tuple[int, int, int]:
    """How many layers are shared, the actor's own and the critic's own."""
    if any("/" in name for name in arrays):
        weights = [name for name in arrays if name.endswith("/w:0")]
        shared, actor, critic = (sum(x.startswith(f"model/{k}_fc") for x in weights) for k in ("shared", "pi", "vf"))
        return shared, actor, critic
    if any(each.ndim == 4 for each in arrays.values()):
        return 0, 0, 0
    if (net_arch := kwargs.get("net_arch")) is not None:
        own = next((each for each in net_arch if isinstance(each, dict)), {})
        return sum(isinstance(each, int) for each in net_arch), len(own.get("pi", [])), len(own.get("vf", []))
    shapes = [each.shape for each in arrays.values() if each.ndim == 2]
    hidden = shapes[: [outputs for _, outputs in shapes].index(1)]  # the value comes first of the outputs
    return (0, len(hidden) // 2, len(hidden) // 2) if hidden[::2] == hidden[1::2] else (len(hidden), 0, 0)


def _actor_critic(agent: OldAgent, variables: _Variables, depths: tuple[int, int, int]) -> None:
    """The actor's and the critic's layers alternate."""
    shared_depth, actor_depth, critic_depth = depths
    extractor, shared = variables.extractor(), variables.layers(shared_depth)
    actor: list[_Layer] = []
    critic: list[_Layer] = []
    for i in range(max(actor_depth, critic_depth)):
        if i < actor_depth:
            actor.append(variables.layer())
        if i < critic_depth:
            critic.append(variables.layer())
    _put(agent, "features_extractor", extractor)
    _put(agent, "features_extractor.shared_net", shared)
    _put(agent, "mlp_extractor.policy_net", actor)
    _put(agent, "mlp_extractor.value_net", critic)
    _put(agent, "value_net", variables.layer())
    _put(agent, "action_net", variables.layer())
    if hasattr(agent.action_space, "low"):
        agent.weights["log_std"] = variables.array().ravel()
    agent.policy_kwargs |= {"net_arch": {"pi": _widths(actor), "vf": _widths(critic)}}
    agent.policy_kwargs |= clips_off_centre(agent.action_space)
    agent.use(policies.ActorCriticPolicy, "CnnPolicy" if extractor else "MlpPolicy")
    if shared:
        agent.use(networks.SharedLayersPolicy)
        agent.policy_kwargs["shared_arch"] = _widths(shared)


def _q_values(agent: OldAgent, variables: _Variables, arrays: Weights) -> None:
    """ε, then the online and the target network. Each has its advantages and then, if dueling, its value."""
    agent.weights["exploration_rate"] = variables.array().astype(np.float32).reshape(())
    shapes = [each.shape for each in arrays.values() if each.ndim == 2]
    is_convolutional = variables.next_has(4)
    online = shapes[1 if is_convolutional else 0 : len(shapes) // 2]  # without the CNN's own linear layer
    dueling = agent.settings["dueling"] = online[-1][1] == 1 and len(online) > 1
    branches = 2 if dueling else 1
    depth = len(online) - 2 if is_convolutional and dueling else len(online) // branches - 1  # of hidden layers
    for net in ("q_net", "q_net_target"):
        _put(agent, f"{net}.features_extractor", variables.extractor())
        advantages = variables.layers(1 if is_convolutional else depth + 1)
        value = variables.layers(depth + 1 if dueling else 0)
        _put(agent, f"{net}.q_net", advantages)
        if dueling and is_convolutional:
            # There the value alone had hidden layers. It is the same for every action, so acting doesn't need it.
            value = [_Layer(np.zeros_like(advantages[0].weight[:1]), np.zeros(1, np.float32), None)]
            variables.has_norms = False
            agent.losses["value_net"] = "The dueling network's value branch is of another shape here, and starts at 0."
        _put(agent, f"{net}.value_net", value)
    agent.policy_kwargs["net_arch"] = _widths(advantages[:-1])
    _choose(agent, variables, policies.DQNPolicy, networks.LayerNormDQNPolicy)


def _soft(agent: OldAgent, variables: _Variables, kwargs: dict[str, Any]) -> None:
    """The actor, V, two Q-networks, then log α if it was learned. The target was of V, which our SAC lacks."""
    _put(agent, "actor.features_extractor", variables.extractor())
    actor = variables.layers(variables.actor_depth(kwargs))
    _put(agent, "actor.latent_pi", actor)
    _put(agent, "actor.mu", variables.layer())
    _put(agent, "actor.log_std", variables.layer())
    extractor = variables.extractor()
    _value, *critics = (variables.layers(len(actor) + 1) for _ in range(3))
    for net in ("critic", "critic_target"):
        _put_critics(agent, net, extractor, critics)
    if variables.next_has(0):
        agent.training["variables"] = {"log_ent_coef": variables.array().astype(np.float32)}
    agent.policy_kwargs["net_arch"] = _widths(actor)
    _choose(agent, variables, policies.SACPolicy, networks.LayerNormSACPolicy)


def _twin(agent: OldAgent, variables: _Variables, kwargs: dict[str, Any]) -> None:
    for suffix in ("", "_target"):
        _put(agent, f"actor{suffix}.features_extractor", variables.extractor())
        actor = variables.layers(variables.actor_depth(kwargs) + 1)
        _put(agent, f"actor{suffix}.mu", actor)
        _put_critics(agent, f"critic{suffix}", variables.extractor(), [variables.layers(len(actor)) for _ in range(2)])
    agent.policy_kwargs["net_arch"] = _widths(actor[:-1])
    _choose(agent, variables, policies.TD3Policy, networks.LayerNormTD3Policy)


def _put_critics(agent: OldAgent, name: str, extractor: Weights, critics: list[list[_Layer]]) -> None:
    _put(agent, f"{name}.features_extractor", extractor)
    for i, layers in enumerate(critics):
        _put(agent, f"{name}.qf{i}", layers)


def _ddpg(agent: OldAgent, variables: _Variables, data: Mapping[str, Any], arrays: list[np.ndarray]) -> None:
    """Its critic took the action at its second layer, so only the actor carries over."""
    extractor = variables.extractor()
    actor = variables.layers(variables.actor_depth(data.get("policy_kwargs") or {}) + 1)
    for name in ("actor", "actor_target"):
        _put(agent, f"{name}.features_extractor", extractor)
        _put(agent, f"{name}.mu", actor)
    agent.policy_kwargs |= {"net_arch": _widths(actor[:-1]), "n_critics": 1}
    _choose(agent, variables, policies.TD3Policy, networks.LayerNormTD3Policy)
    if not extractor:
        _ddpg_normalizer(agent, data, arrays)
    agent.start_critics_afresh()
    agent.losses["critic"] = "The critic is of another shape here, and starts afresh."


def _ddpg_normalizer(agent: OldAgent, data: Mapping[str, Any], arrays: list[np.ndarray]) -> None:
    """Observations were clipped to `observation_range`, whether or not they had been standardised."""
    low, high = data["observation_range"]
    if low != -high:
        raise FileError(f"Paceline can't open a DDPG agent whose observation_range, {low} to {high}, is off centre.")
    shape: Any = agent.observation_space.shape
    mean, variance, count = np.zeros(shape), np.ones(shape), np.array(1e300)  # so many that they never move
    if data["normalize_observations"]:
        total, squares, count = arrays[-6:-3] if data["normalize_returns"] else arrays[-3:]
        mean = total / count
        variance = np.maximum(squares / count - mean**2, 1e-2)
    agent.settings["normalize"] = {"norm_obs": True, "norm_reward": False, "clip_obs": high}
    moments = {"mean": mean, "var": variance, "count": count}
    agent.weights |= {f"normalizer.observations.0.{name}": np.asarray(x) for name, x in moments.items()}
