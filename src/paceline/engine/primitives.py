"""The engine's own operations. The eager code here is the reference for their kernels."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.engine.codes import SPLITMIX
from paceline.engine.devices import pending_checks
from paceline.engine.internals import DisableTorchFunction
from paceline.errors import DivergedError


class _ThreadState(threading.local):
    recording: Any = None
    """The `Recording` in progress on this thread."""
    stream: Any = None
    """That of the innermost `Generator` that is active on this thread."""


state = _ThreadState()
GLOBALS_LOCK = threading.RLock()
"""Held while PyTorch's global generator is lent out, and during a recording."""
_library = torch.library.Library("paceline", "DEF")


def _primitive(arguments: str) -> Callable[[Callable[..., None]], Any]:
    def define(function: Callable[..., None]) -> Any:
        _library.define(f"{function.__name__}({arguments}) -> ()")
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")
        return getattr(torch.ops.paceline, function.__name__).default

    return define


@_primitive("Tensor(a!) out, Tensor(b!) stream")
def uniform_(out: Tensor, stream: Tensor) -> None:
    """Fills `out` from the open interval (0, 1). `stream` holds a key and the count drawn so far."""
    if not out.is_cpu:
        return _uniform_on_device(out, stream)
    increment, first, second = map(np.uint64, SPLITMIX)
    key, drawn = stream.numpy().view(np.uint64)
    z = key + (drawn + np.arange(out.numel(), dtype=np.uint64)) * increment
    z = (z ^ (z >> np.uint64(30))) * first
    z = (z ^ (z >> np.uint64(27))) * second
    out.copy_(torch.from_numpy(((z >> np.uint64(41)) + 0.5) * 2.0**-23).view(out.shape))
    stream.numpy()[1] += out.numel()


def _uniform_on_device(out: Tensor, stream: Tensor) -> None:
    """The same numbers from PyTorch's integers, which are signed: products wrap alike, but shifts need a mask."""

    def shifted(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & (2 ** (64 - bits) - 1)

    increment, first, second = np.array(SPLITMIX, np.uint64).view(np.int64).tolist()
    key, drawn = stream.unbind()
    z = key + (drawn + torch.arange(out.numel(), device=out.device)) * increment
    z = (z ^ shifted(z, 30)) * first
    z = (z ^ shifted(z, 27)) * second
    out.copy_(((shifted(z, 41).float() + 0.5) * 2.0**-23).view(out.shape))
    drawn += out.numel()


@_primitive(
    "Tensor(a!) weights, Tensor(b!) means, Tensor(c!) squares, Tensor(d!) step, "
    "Tensor grads, Tensor settings, bool decoupled"
)
def adam_(
    weights: Tensor, means: Tensor, squares: Tensor, step: Tensor, grads: Tensor, settings: Tensor, decoupled: bool
) -> None:
    _adam([(weights, means, squares, step, grads)], settings, decoupled)


def adam_steps(rows: Sequence[tuple[Tensor, ...]], settings: Tensor, decoupled: bool) -> None:
    """Each row has the tensors of `adam_`. Outside a recording they go together, which spares most dispatching."""
    if rows and state.recording is None:
        return _adam(rows, settings, decoupled)
    for row in rows:
        adam_(*row, settings, decoupled)


def _adam(rows: Sequence[tuple[Tensor, ...]], settings: Tensor, decoupled: bool) -> None:
    """Kingma and Ba (2015), with the weight decay of Loshchilov and Hutter (2019) if `decoupled`."""
    rate, beta1, beta2, eps, decay = settings.tolist()
    weights, means, squares, steps, grads = zip(*rows, strict=True)
    counts = [step.add_(1).item() for step in steps]
    if decay and decoupled:
        torch._foreach_mul_(weights, 1 - rate * decay)
    elif decay:
        grads = tuple(grad.add(x, alpha=decay) for grad, x in zip(grads, weights, strict=True))
    torch._foreach_lerp_(means, grads, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)
    scales = [each.sqrt() for each in squares]
    torch._foreach_div_(scales, [math.sqrt(1 - beta2**count) for count in counts])
    torch._foreach_add_(scales, eps)
    torch._foreach_addcdiv_(weights, means, scales, [-rate / (1 - beta1**count) for count in counts])


@_primitive("Tensor(a!) weights, Tensor(b!) squares, Tensor(c!) step, Tensor grads, Tensor settings")
def rmsprop_(weights: Tensor, squares: Tensor, step: Tensor, grads: Tensor, settings: Tensor) -> None:
    step.add_(1)
    if not weights.is_cpu:  # where reading the settings would be to wait
        rate, alpha, eps, decay = settings.unbind()
        grads = grads + decay * weights
        squares.copy_(alpha * squares + (1 - alpha) * grads * grads)
        weights.sub_(rate * grads / (squares.sqrt() + eps))
        return
    rate, alpha, eps, decay = settings.tolist()
    if decay:
        grads = grads.add(weights, alpha=decay)
    squares.mul_(alpha).addcmul_(grads, grads, value=1 - alpha)
    weights.addcdiv_(grads, squares.sqrt().add_(eps), value=-rate)


@_primitive("Tensor condition, str message")
def require(condition: Tensor, message: str) -> None:
    if not condition.is_cpu:
        pending_checks(condition.device).note(condition, message)
    elif not condition.all():
        raise DivergedError(message)


def check(condition: Tensor, message: str) -> None:
    """Raises a `ValueError` unless `condition` is true everywhere. Unlike `assert`, it can be captured.

    On a GPU the error waits for `raise_failed_checks`, and the code goes on.
    """
    require(condition.bool(), message)


def before_each_run(read_settings: Callable[[], bool], sources: Callable[[], list[Callable[[], Any]]]) -> None:
    """Calls `read_settings` now, and before each run of a tape that is being recorded. It says if it found a change.

    A run leaves it out while the functions that `sources` lists give the same numbers as they did after the last call.
    """
    if state.recording is not None:
        state.recording.before_each_run(read_settings, sources)
    else:
        read_settings()


def allow_eager() -> None:
    """Called from code that wasn't written for a tape. If that can't be captured, only `explain` says so."""
    if state.recording is not None:
        state.recording.allows_eager = True


def uncaptured(function: Callable[..., None], *tensors: Tensor) -> None:
    """Calls `function(*tensors)` in Python at this point of every run, from within the tape.

    It may read, change and keep `tensors`, and use gradients and tensors that outlive the captured
    call. It must not change Python values that the captured code reads.
    """
    if state.recording is not None:
        state.recording.add_python_call(function, tensors)
    else:
        with DisableTorchFunction():  # as on a tape, where no `Generator` reroutes its draws
            function(*tensors)
