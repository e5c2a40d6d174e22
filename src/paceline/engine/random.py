"""Private random streams that tapes draw from natively, with the same values as eager code."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.engine.primitives import GLOBALS_LOCK, state, uniform_

_lenders: list["Generator"] = []
"""Those whose state PyTorch's global generator has borrowed, the current one last."""


class Generator:
    """The source of all random numbers that PyTorch code draws while it is `active`.

    `rand`, `randn`, their `_like` forms, `normal_`, `uniform_` and dropout use a SplitMix64 stream
    that has a kernel. For all else on the CPU, PyTorch's global generator borrows a private state.
    """

    def __init__(self, seed: int | np.random.SeedSequence | None = None) -> None:
        sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        key, torch_seed = sequence.generate_state(2, np.uint64).view(np.int64).tolist()
        with torch.inference_mode(False):
            self._stream = torch.tensor([key, 0])
            self._torch_state = torch.Generator().manual_seed(torch_seed).get_state()

    def _move_to(self, device: torch.device) -> None:
        """Its numbers are the same on any device, and are best made where they are used."""
        with torch.inference_mode(False):
            self._stream = self._stream.to(device)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._lent_to_torch(), self._rerouting():
            yield

    @contextlib.contextmanager
    def _rerouting(self) -> Iterator[None]:
        outer, state.stream = state.stream, self._stream
        try:
            with _Rerouting(self._stream):
                yield
        finally:
            state.stream = outer

    @contextlib.contextmanager
    def _lent_to_torch(self) -> Iterator[None]:
        with GLOBALS_LOCK:
            outer = torch.get_rng_state()
            if _lenders:
                _lenders[-1]._torch_state = outer  # it may be lent again further in, and must go on from here
            _lenders.append(self)
            torch.set_rng_state(self._torch_state)
            try:
                yield
            finally:
                _lenders.pop()._torch_state = torch.get_rng_state()
                torch.set_rng_state(_lenders[-1]._torch_state if _lenders else outer)

    def state_dict(self) -> dict[str, Tensor]:
        return {"stream": self._stream.to("cpu", copy=True), "torch": self._torch_state.clone()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self._stream.copy_(saved["stream"])
        self._torch_state = saved["torch"].clone()


_CREATORS: dict[Any, tuple[Any, str]] = {
    torch.rand: (torch.empty, "uniform"),
    torch.randn: (torch.empty, "normal"),
    torch.rand_like: (torch.empty_like, "uniform"),
    torch.randn_like: (torch.empty_like, "normal"),
}


class _Rerouting(TorchFunctionMode):
    def __init__(self, stream: Tensor) -> None:
        super().__init__()
        self._stream = stream

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CREATORS and not kwargs.keys() & {"generator", "out", "requires_grad"}:
            create, kind = _CREATORS[func]
            if _has_kernel(like := create(*args, **kwargs)):
                return getattr(self, kind)(like)
        elif func is F.dropout and _has_kernel(args[0]) and kwargs["training"] and 0 < kwargs["p"] < 1:
            kept = (self.uniform(args[0]) + (1 - kwargs["p"])).floor() / (1 - kwargs["p"])
            return args[0].mul_(kept) if kwargs["inplace"] else args[0] * kept
        elif func in (Tensor.normal_, Tensor.uniform_) and _has_kernel(args[0]) and len(args) == 1 and not kwargs:
            return args[0].copy_(self.normal(args[0]) if func is Tensor.normal_ else self.uniform(args[0]))
        return func(*args, **kwargs)

    def uniform(self, like: Tensor) -> Tensor:
        result = torch.empty(like.shape, dtype=torch.float32, device=self._stream.device)
        uniform_(result, self._stream)
        return result.to(like.device)

    def normal(self, like: Tensor) -> Tensor:
        return torch.erfinv(2 * self.uniform(like) - 1) * math.sqrt(2)


def _has_kernel(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32
