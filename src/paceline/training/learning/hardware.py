"""Which device an agent trains on."""

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from paceline.engine.devices import CPU
from paceline.errors import SettingError
from paceline.spaces import Layout, map_tree
from paceline.training import kinds

_WORTH_A_GPU = 10**8
"""Multiplications in a batch's forward pass. Below, a CPU's update is over before a GPU's has been launched."""


def device_name(device: Any) -> str:
    """A setting's value, from text or a `torch.device`. A backend that is registered with PyTorch counts as a GPU."""
    name = str(device).lower()
    registered = torch.device("privateuseone").type
    if not re.fullmatch(rf"auto|cpu|(cuda|{registered})(:\d+)?", name):
        raise kinds.Unacceptable
    return name


def has_gpu() -> bool:
    return torch.cuda.is_available()


def choose(name: str, policy: Any, batch_size: int) -> torch.device:
    if name == "auto":
        name = "cuda" if has_gpu() and multiplications(policy) * batch_size >= _WORTH_A_GPU else "cpu"
    return find(name)


def explain_choice(device: torch.device) -> None:
    """Says what `device="auto"` has picked, on a machine where it had a choice."""
    if device.type != "cpu":
        print(
            f"paceline: training on {device}. Paceline's GPU path is untested: it has not yet run on a real GPU. "
            "Pass device='cpu' for the tested path, or device='cuda' to hide this line.",
            file=sys.stderr,
        )
    elif has_gpu():
        print(
            "paceline: training on the CPU, which should be faster than the GPU for networks this small. "
            "Pass device='cuda' to use the GPU, or device='cpu' to hide this line.",
            file=sys.stderr,
        )


def find(name: str) -> torch.device:
    if name == "cpu":
        return CPU
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise SettingError(f"There is no device {name!r} here: {reason}. Pass device='cpu' or 'auto'.") from None


@torch.no_grad()
def multiplications(policy: Any) -> int:
    """For one observation, roughly: each trained weight counts once, and a convolution's at each of its positions."""
    counts = [weights.numel() for weights in policy.parameters() if weights.requires_grad]

    def count(layer: Any, _: Any, output: Tensor) -> None:
        counts.append(layer.weight.numel() * (output[0, 0].numel() - 1))

    layers = [each for each in policy.modules() if isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    try:
        if layers:
            carry = {name: torch.zeros(1, *shape) for name, shape in policy.carry_shapes().items()}
            policy.act(
                map_tree(torch.from_numpy, Layout(policy.observation_space, "observation").lowest(1)), carry, True
            )
    finally:
        for hook in hooks:
            hook.remove()
    return sum(counts)
