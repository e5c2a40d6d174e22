"""One estimate of the memory and the time that training needs, checked before either is spent.

It counts the tensors that are really built and the rows that an update really reads, so it holds for any setting and
for users' own networks. It errs on the low side: what it refuses could not have run.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline.errors import TooLargeError
from paceline.experience.memory import available_memory
from paceline.spaces import Layout
from paceline.training.learning.learner import Learner
from paceline.training.settings import repeats_in

_COPIES = 4
"""Of each weight: itself, its gradient, and the optimiser's two moments."""
_MAX_TENSORS = 10_000  # each takes its own calls in every update, however small it is
_SMALL_BYTES, _SMALL_TENSORS = 2**25, 1000
_MAX_SECONDS_AN_UPDATE = 24 * 3600  # training can neither checkpoint nor stop within one
_SECONDS_A_PASS, _FLOPS_A_SECOND, _GPU_SPEEDUP = 1e-4, 1e11, 1000
_SMALLER_NETWORKS = "Ask for fewer or narrower layers or networks in policy_kwargs."
_PYTORCHS_WORDS = ("can't allocate memory", "not enough memory", "calculation overflowed", "Overflow when unpacking")


class _Weights:
    """Counts those that this thread registers with a module."""

    def __init__(self, available: int) -> None:
        self.bytes = self.tensors = 0
        self._available = available

    @property
    def is_small(self) -> bool:
        return self.bytes < _SMALL_BYTES and self.tensors < _SMALL_TENSORS

    def add(self, weights: nn.Parameter) -> None:
        self.bytes, self.tensors = self.bytes + weights.nbytes, self.tensors + 1
        if self.tensors > _MAX_TENSORS:
            raise TooLargeError(f"The networks have over {_MAX_TENSORS:,} tensors of weights. {_SMALLER_NETWORKS}")
        _require(_COPIES * self.bytes, self._available, "Training these networks", _SMALLER_NETWORKS)


class _Weightless(TorchFunctionMode):
    """Layers get their weights on the meta device, which holds only shapes. Other tensors follow when they meet one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        if func is torch.empty:
            kwargs |= {"device": "meta"}
        elif any(isinstance(each, Tensor) and each.is_meta for each in args[1:]):
            args = [each.to("meta") if isinstance(each, Tensor) else each for each in args]
        return func(*args, **kwargs)


@contextlib.contextmanager
def building(rehearse: Callable[[], object]) -> Iterator[None]:
    """Stops the block's networks from outgrowing the memory.

    Once they prove to be large, `rehearse` builds them whole without their weights, to see how large.
    """
    thread, available = threading.get_ident(), available_memory()
    real, rehearsed = _Weights(available), _Weights(available)
    counter = real

    def count(module: nn.Module, name: str, weights: nn.Parameter | None) -> None:
        nonlocal counter
        if threading.get_ident() != thread or weights is None or nn.parameter.is_lazy(weights):
            return
        was_small = real.is_small
        counter.add(weights)
        if was_small and not real.is_small:
            counter = rehearsed
            try:
                with torch.random.fork_rng(devices=[]), _Weightless():
                    rehearse()
            except TooLargeError:
                raise
            except Exception:  # a user's network may need real numbers, and is then counted as it is built
                pass
            counter = real

    with nn.modules.module.register_module_parameter_registration_hook(count), explaining_lack_of_memory():
        yield


def require_feasible_update(learner: Learner, n_envs: int) -> None:
    policy, device, (rows, passes) = learner.policy, learner.device, _size_of_update(learner.settings, n_envs)
    trained = [each for each in policy.parameters() if each.requires_grad and not nn.parameter.is_lazy(each)]
    on_cpu = device.type == "cpu"
    # Each row has its inputs, at a byte each or more, and each layer's outputs.
    layers = [each for each in policy.modules() if isinstance(each, nn.Linear)]
    inputs = sum(
        math.prod(leaf.shape or ()) for leaf in Layout(learner.observation_space, "observation").leaves.values()
    )
    outputs = sum(each.out_features for each in layers if each.weight.requires_grad) if on_cpu else 0
    cure = "Lower batch_size, or for an algorithm without one n_steps or n_envs."
    _require(rows * (inputs + 4 * outputs + 8), available_memory(), f"An update on {rows:,} transitions at once", cure)
    flops = 6 * rows * sum(each.numel() for each in trained)
    seconds = passes * (_SECONDS_A_PASS + flops / _FLOPS_A_SECOND / (1 if on_cpu else _GPU_SPEEDUP))
    if seconds > _MAX_SECONDS_AN_UPDATE:
        raise TooLargeError(
            f"One update would make {passes:,} passes over {rows:,} transitions, and take over "
            f"{seconds / 86_400:,.0f} days with no checkpoint. Ask for fewer passes."
        )


def _size_of_update(settings: Any, n_envs: int) -> tuple[int, int]:
    """The transitions that it takes through the networks at once, and how many times it does that."""
    repeats = repeats_in(settings)
    if hasattr(settings, "buffer_size"):
        return settings.batch_size, repeats
    rollout = getattr(settings, "n_steps", 1) * n_envs
    rows = min(getattr(settings, "batch_size", None) or rollout, rollout)
    return rows, repeats * (rollout // rows)


def _require(needed: int, available: int, what: str, cure: str) -> None:
    if needed > available:
        raise TooLargeError(
            f"{what} needs over {needed / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB are available. {cure}"
        )


@contextlib.contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """For what the estimate missed. PyTorch has no class of error for it."""
    try:
        yield
    except (MemoryError, RuntimeError, TypeError) as error:
        is_lack = isinstance(error, MemoryError) or any(words in str(error) for words in _PYTORCHS_WORDS)
        if isinstance(error, TooLargeError) or not is_lack:
            raise
        said = str(error).partition("\n")[0]
        raise TooLargeError(
            f"The settings ask for more than the memory holds, so lower the sizes among them. {said:.200}"
        ) from error
