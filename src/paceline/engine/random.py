"""Private random streams that tapes draw from natively, with the same values as eager code."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.engine.codes import SPLITMIX
from paceline.engine.internals import DisableTorchDispatch, DisableTorchFunction, attention_and_weights
from paceline.engine.places import place
from paceline.engine.primitives import GLOBALS_LOCK, state, uniform_

BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_GLOBAL = torch.default_generator
_borrowed: list["Stream"] = []
"""Those whose state PyTorch's global generator has borrowed, the current one last."""


class Generator:
    """The source of all random numbers that PyTorch code draws while it is `active`.

    `rand`, `randn`, their `_like` forms, `normal_`, `uniform_` and dropout use a SplitMix64 stream
    that has a kernel. For all else on the CPU, PyTorch's global generator borrows a private state.
    """

    def __init__(self, seed: int | np.random.SeedSequence | None = None) -> None:
        self._stream = Stream(seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._stream.lent(), self._stream.rerouting():
            yield

    def lent_to_torch(self) -> contextlib.AbstractContextManager[None]:
        """As `active`, but PyTorch's own generator makes every number, as it does for SB3's initial weights."""
        return self._stream.lent()

    def state_dict(self) -> dict[str, Tensor]:
        return {"stream": self._stream.counter.to("cpu", copy=True), "torch": self._stream.torch_state.clone()}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self._stream.set(saved["stream"])
        self._stream.torch_state = saved["torch"].clone()


def stream_of(generator: Generator) -> "Stream":
    return generator._stream  # noqa: SLF001


class Stream:
    """A `Generator`'s state. While it is lent, the seed of PyTorch's generator holds the stream's position.

    So any code that saves, restores, forks or seeds PyTorch's generator does the same to the stream.
    """

    def __init__(self, seed: np.random.SeedSequence) -> None:
        key, torch_seed = seed.generate_state(2, np.uint64).view(np.int64).tolist()
        with torch.inference_mode(False):
            self.counter = self._on_host = torch.tensor([key, 0], device="cpu")
            """A key, and the count of numbers drawn. On a GPU the host counts along, so that it needn't wait."""
            self.torch_state = torch.Generator().manual_seed(torch_seed).get_state()
        self._is_on_graphs, self._published = False, 0

    def move_to(self, device: torch.device, is_on_graphs: bool) -> None:
        """Its numbers are the same on any device, and are best made where they are used."""
        if device != self.counter.device:
            with torch.inference_mode(False):
                self._on_host = self.counter.cpu()
                self.counter = self._on_host.to(device)
        self._is_on_graphs |= is_on_graphs

    def set(self, counter: Tensor) -> None:
        self.counter.copy_(counter)
        self._on_host.copy_(counter)

    @contextlib.contextmanager
    def rerouting(self) -> Iterator[None]:
        outer, state.stream = state.stream, self
        try:
            with _Rerouting(self):
                yield
        finally:
            state.stream = outer

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        if state.recording is not None:
            state.recording.refuse(f"it switches to another Generator at {place()}")
        with GLOBALS_LOCK:
            outer = _borrowed[-1] if _borrowed else None
            global_state = outer.take_back() if outer else _GLOBAL.get_state()  # `outer` may be lent again further in
            _borrowed.append(self)
            self.lend()
            try:
                yield
            finally:
                _borrowed.pop().take_back()
                outer.lend() if outer else _GLOBAL.set_state(global_state)

    def lend(self) -> None:
        if self._is_on_graphs:  # which draw without the host
            self._on_host.copy_(self.counter)
        self._publish(self.torch_state)

    def take_back(self) -> Tensor:
        self._follow_torch()
        with DisableTorchFunction(), DisableTorchDispatch():
            self.torch_state = with_seed(_GLOBAL.get_state(), self.torch_state.numpy()[:8].view(np.uint64)[0])
        return self.torch_state

    def uniform(self, like: Tensor) -> Tensor:
        self._follow_torch()
        result = torch.empty(like.shape, dtype=torch.float32, device=self.counter.device)
        uniform_(result, self.counter)
        if self._on_host is not self.counter:
            with DisableTorchFunction(), DisableTorchDispatch():
                self._on_host[1] += result.numel()
        self._publish(_GLOBAL.get_state())
        return result.to(like.device)

    def _publish(self, torch_state: Tensor) -> None:
        with DisableTorchFunction(), DisableTorchDispatch():
            key, drawn = self._on_host.tolist()
            self._published = (key + drawn * SPLITMIX[0]) % 2**64
            _GLOBAL.set_state(with_seed(torch_state, self._published))

    def _follow_torch(self) -> None:
        """Moves to the position that someone has put in PyTorch's generator, by solving `_publish` for the count."""
        if (position := _GLOBAL.initial_seed()) != self._published:
            with DisableTorchFunction(), DisableTorchDispatch():
                key, self._published = int(self._on_host[0]), position
                self._on_host.numpy().view(np.uint64)[1] = (position - key) * pow(SPLITMIX[0], -1, 2**64) % 2**64
            if self._on_host is not self.counter:
                self.counter.copy_(self._on_host)


def with_seed(torch_state: Tensor, seed: int) -> Tensor:
    """The state of a CPU generator starts with its seed, which has no effect on the numbers that follow."""
    changed = torch_state.clone()
    changed.numpy()[:8].view(np.uint64)[0] = seed
    return changed


def run_within(mode: TorchFunctionMode, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Keeps `mode` on for what `function` calls, such as a backward pass's hooks. PyTorch would turn it off."""
    with mode:
        return _without_handler(function)(*args, **kwargs)


@functools.cache
def _without_handler(function: Any) -> Callable[..., Any]:
    """A copy that doesn't hand its call to the mode again."""
    never = dict.fromkeys(["has_torch_function", "has_torch_function_unary"], lambda _: False)
    return FunctionType(
        function.__code__, function.__globals__ | never, None, function.__defaults__, function.__closure__
    )


_CREATORS: dict[Any, tuple[Any, str]] = {
    torch.rand: (torch.empty, "uniform"),
    torch.randn: (torch.empty, "normal"),
    torch.rand_like: (torch.empty_like, "uniform"),
    torch.randn_like: (torch.empty_like, "normal"),
}


class _Rerouting(TorchFunctionMode):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.uniform = stream.uniform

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
        elif func is F.scaled_dot_product_attention and _drops_attention(*args, **kwargs):
            with self:
                return _attention_with_dropout(*args, **kwargs)
        elif func in BACKWARD or (func is F.multi_head_attention_forward and _has_dropout(*args, **kwargs)):
            return run_within(self, func, args, kwargs)
        return func(*args, **kwargs)

    def normal(self, like: Tensor) -> Tensor:
        return torch.erfinv(2 * self.uniform(like) - 1) * math.sqrt(2)


def _has_dropout(query: Tensor, *args: Any, training: bool, **_: Any) -> bool:
    """Takes what `multi_head_attention_forward` hands to a mode."""
    return query.is_cpu and training and args[9] > 0


def _drops_attention(query: Tensor, *args: Any, dropout_p: float = 0, enable_gqa: bool = False, **_: Any) -> bool:
    return query.is_cpu and _has_kernel(query) and not enable_gqa and 0 < [*args[3:], dropout_p][0] < 1


def _attention_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """As PyTorch does it on the CPU, but with a dropout that can be rerouted."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    _, weights = attention_and_weights(query, key, value, attn_mask, 0.0, is_causal, **options)
    return F.dropout(weights, dropout_p) @ value


def _has_kernel(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32
