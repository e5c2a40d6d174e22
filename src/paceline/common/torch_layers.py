"""The parts that custom networks are built from."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from paceline.common.paths import submodule_getter
from paceline.common.utils import get_device
from paceline.policies import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from paceline.policies.arguments import split_net_arch
from paceline.policies.families import actor_critic
from paceline.policies.networks.encoders import Activation
from paceline.policies.networks.renormalization import BatchRenorm1d

__getattr__ = submodule_getter(__name__)

__all__ = [
    "BaseFeaturesExtractor",
    "BatchRenorm1d",
    "CombinedExtractor",
    "FlattenExtractor",
    "MlpExtractor",
    "NatureCNN",
    "create_mlp",
    "get_actor_critic_arch",
]

_OfWidth = Sequence[Callable[[int], nn.Module]] | None


class MlpExtractor(actor_critic.MlpExtractor):
    def __init__(self, feature_dim: int, net_arch: Any, activation_fn: Activation, device: Any = "auto") -> None:
        super().__init__(feature_dim, net_arch, activation_fn)
        self.to(get_device(device))


def create_mlp(
    input_dim: int,
    output_dim: int,
    net_arch: Sequence[int],
    activation_fn: Activation = nn.ReLU,
    squash_output: bool = False,
    with_bias: bool = True,
    pre_linear_modules: _OfWidth = None,
    post_linear_modules: _OfWidth = None,
) -> list[nn.Module]:
    """The layers of a perceptron. There is an output layer only if `output_dim` is positive."""

    def linear(inputs: int, outputs: int) -> list[nn.Module]:
        return [*(make(inputs) for make in pre_linear_modules or ()), nn.Linear(inputs, outputs, with_bias)]

    layers: list[nn.Module] = []
    for width in net_arch:
        layers += [*linear(input_dim, width), *(make(width) for make in post_linear_modules or ()), activation_fn()]
        input_dim = width
    layers += linear(input_dim, output_dim) if output_dim > 0 else []
    return [*layers, nn.Tanh()] if squash_output else layers


def get_actor_critic_arch(net_arch: Any) -> tuple[list[int], list[int]]:
    actor, critic = split_net_arch(net_arch, "pi", "qf")
    return list(actor), list(critic)
