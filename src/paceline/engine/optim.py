"""Optimisers that can be captured, with the arguments, results and saved state of `torch.optim`'s."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.engine import primitives
from paceline.engine.devices import CPU, Mirror
from paceline.engine.internals import foreach_norm

_UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "momentum", "centered", "differentiable")
"""A group or a saved state may ask for these. `foreach`, `fused` and `capturable` change no result."""
_NOT_FINITE = "the loss is NaN or infinite, so this step was not taken"
_WAS_NOT_FINITE = "a loss was NaN or infinite, which has spoilt the weights"


class CapturableOptimizer(Optimizer):
    """Reads `param_groups` before every run of a tape, so a new learning rate needs no new capture."""

    _averages: ClassVar[tuple[str, ...]]
    _options: ClassVar[tuple[str, ...]]
    """The keys of a group that `_numbers` reads."""

    # The wrappers that these come in import torch._dynamo, which takes over a second.
    state_dict = inspect.unwrap(Optimizer.state_dict)
    _add_param_group = inspect.unwrap(Optimizer.add_param_group)
    _load_state_dict = inspect.unwrap(Optimizer.load_state_dict)

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if any(not 0 <= number < float("inf") for number in self._numbers(defaults)):
            raise ValueError(f"{type(self).__name__}'s settings must be finite and not negative: {defaults}")
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._allocate()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._add_param_group(param_group)
        self._allocate()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weights in parameters_of(self):
            if set_to_none:
                weights.grad = None
            elif weights.grad is not None:
                weights.grad.detach().zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._refuse_unsupported_options()
        if self._device() != self._mirror.device or len(self.param_groups) != len(self._settings):
            self._allocate()  # after module.to(), or an edit of the list of groups
        primitives.before_each_run(self._read_settings, self._sources)
        with torch.no_grad():
            for group, settings in zip(self.param_groups, self._settings, strict=True):
                rows = [self._row(weights) for weights in group["params"] if weights.grad is not None]
                self._update_group(rows, group, settings)
        return loss

    def _row(self, weights: Tensor) -> tuple[Any, ...]:
        state = self._state_of(weights)
        return weights, *(state[name] for name in self._averages), state["step"], weights.grad

    def _update_group(self, rows: list[tuple[Tensor, ...]], group: dict[str, Any], settings: Tensor) -> None:
        for row in rows:
            self._update(*row, settings)

    def _device(self) -> torch.device:
        return next((weights.device for group in self.param_groups for weights in group["params"]), CPU)

    def _refuse_unsupported_options(self) -> None:
        for group in self.param_groups:
            for name in _UNSUPPORTED_OPTIONS:
                if group.get(name):
                    raise ValueError(f"{type(self).__name__} has no option {name}: use the optimiser in torch.optim")

    def _allocate(self) -> None:
        """State is made ahead of the first step: a tape can only use tensors that already exist."""
        self._refuse_unsupported_options()
        for weights in parameters_of(self):
            self._state_of(weights)
        self._mirror = Mirror(self._device())
        self._cells = [np.array(self._numbers(group), np.float64) for group in self.param_groups]
        self._settings = [*map(self._mirror.add, self._cells)]
        self._last_read: tuple[tuple[float, ...], ...] = ()

    def _state_of(self, weights: Tensor) -> dict[str, Tensor]:
        """Makes good what is missing after `state.clear()`, or left behind by `module.to()`."""
        state = self.state[weights]
        step = state.get("step", 0)
        if not isinstance(step, Tensor) or (step.dtype, step.device) != (torch.float32, weights.device):
            state["step"] = torch.tensor(float(step), dtype=torch.float32, device=weights.device)
        for name in self._averages:
            if name not in state:
                state[name] = torch.zeros_like(weights)
            elif (state[name].dtype, state[name].device) != (weights.dtype, weights.device):
                state[name] = state[name].to(weights.device, weights.dtype)
        return state

    def _read_settings(self) -> bool:
        """Copies the settings to where the kernels find them. Says whether any had changed."""
        numbers = (*map(self._numbers, self.param_groups),)
        if numbers == self._last_read:
            return False
        for cells, group in zip(self._cells, numbers, strict=True):
            cells[:] = group
        self._mirror.upload()
        self._last_read = numbers
        return True

    def _sources(self) -> list[Callable[[], Any]]:
        """Another tape may have read other settings in between, which `_last_read` shows."""
        settings = [functools.partial(group.get, name) for group in self.param_groups for name in self._options]
        return [*settings, functools.partial(getattr, self, "_last_read")]

    @staticmethod
    def _numbers(group: dict[str, Any]) -> tuple[float, ...]:
        raise NotImplementedError

    def _update(self, *tensors: Tensor) -> None:
        raise NotImplementedError


class Adam(CapturableOptimizer):
    """As `torch.optim.Adam`, without `amsgrad` and `maximize`."""

    _averages = ("exp_avg", "exp_avg_sq")
    _options = ("lr", "betas", "eps", "weight_decay")
    _decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        if max(betas) >= 1:
            raise ValueError(f"betas must be below 1, not {betas}")
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay})

    @staticmethod
    def _numbers(group: dict[str, Any]) -> tuple[float, ...]:
        return (*map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])),)

    def _update_group(self, rows: list[tuple[Tensor, ...]], group: dict[str, Any], settings: Tensor) -> None:
        """On a GPU, PyTorch's fused kernel takes the whole group. Only the rate is a tensor to it."""
        decoupled = bool(group.get("decoupled_weight_decay", self._decoupled))
        if settings.is_cpu or not rows:
            return primitives.adam_steps(rows, settings, decoupled)
        weights, means, squares, steps, grads = map(list, zip(*rows, strict=True))
        (beta1, beta2), eps, decay = group["betas"], group["eps"], group["weight_decay"]
        options = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": decay, "amsgrad": False}
        fused: Any = torch._fused_adamw_ if decoupled else torch._fused_adam_
        torch._foreach_add_(steps, 1)
        fused(weights, grads, means, squares, [], steps, lr=settings[0].float(), maximize=False, **options)


class AdamW(Adam):
    """As `torch.optim.AdamW`, without `amsgrad` and `maximize`."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As in PyTorch, it stays AdamW when it loads the state of an Adam."""
        super().__setstate__(state)
        for group in self.param_groups:
            group.pop("decoupled_weight_decay", None)


class RMSprop(CapturableOptimizer):
    """As `torch.optim.RMSprop`, without `momentum`, `centered` and `maximize`."""

    _averages = ("square_avg",)
    _options = ("lr", "alpha", "eps", "weight_decay")

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay})

    @staticmethod
    def _numbers(group: dict[str, Any]) -> tuple[float, ...]:
        return (*map(float, (group["lr"], group["alpha"], group["eps"], group["weight_decay"])),)

    def _update(self, *tensors: Tensor) -> None:
        primitives.rmsprop_(*tensors)


EQUIVALENTS: dict[type, type[Optimizer]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.RMSprop: RMSprop,
}


def make_optimizer(optimizer_class: type[Optimizer], params: Iterable[Any], **settings: Any) -> Optimizer:
    """The capturable equivalent of `optimizer_class` if there is one for these settings, else the class itself."""
    equivalent = EQUIVALENTS.get(optimizer_class)
    if equivalent and settings.keys() <= inspect.signature(equivalent).parameters.keys():
        optimizer_class = equivalent
    return optimizer_class(params, **settings)


def minimize(
    loss: Tensor,
    optimizer: Optimizer,
    max_grad_norm: float | Tensor | None = None,
    adjust: Callable[[Sequence[Tensor]], None] | None = None,
) -> None:
    """One step of `optimizer` on `loss`, which must be finite. Only its parameters get gradients.

    `adjust` is given the gradients before they are clipped, and may change them in place.
    An optimiser that can't be captured steps eagerly, after a captured backward pass.
    """
    primitives.check(loss.detach().abs() < float("inf"), _NOT_FINITE if loss.is_cpu else _WAS_NOT_FINITE)
    parameters = parameters_of(optimizer)
    for weights in parameters:
        weights.grad = None
    trainable = [weights for weights in parameters if weights.requires_grad]
    if not trainable or not loss.requires_grad:
        return
    loss.backward(inputs=trainable)
    grads = [weights.grad for weights in trainable if weights.grad is not None]
    if adjust is not None:
        adjust(grads)
    if max_grad_norm is not None and grads:
        norm = torch.linalg.vector_norm(torch.stack(foreach_norm(grads)))
        torch._foreach_mul_(grads, (max_grad_norm / (norm + 1e-6)).clamp(max=1.0))
    if isinstance(optimizer, CapturableOptimizer):
        optimizer.step()
    else:
        _step_in_python(optimizer)


def _step_in_python(optimizer: Optimizer) -> None:
    def step() -> None:
        grads = [(weights, weights.grad) for weights in parameters_of(optimizer)]
        optimizer.step()
        for weights, grad in grads:  # some optimisers drop them, which `uncaptured` forbids
            weights.grad = grad

    step.__qualname__ = f"{type(optimizer).__name__}.step"
    primitives.uncaptured(step)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weights for group in optimizer.param_groups for weights in group["params"]]


@torch.no_grad()
def polyak_update(source: nn.Module, target: nn.Module, tau: float | Tensor) -> None:
    """Moves `target`'s parameters the fraction `tau` toward `source`'s, and copies its running statistics."""
    for new, old in zip(source.parameters(), target.parameters(), strict=True):
        old.lerp_(new, tau)
    for statistic, copy in zip(source.buffers(), target.buffers(), strict=True):
        copy.copy_(statistic)
