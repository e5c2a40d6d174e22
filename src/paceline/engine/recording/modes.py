"""The hooks into PyTorch through which a recording sees what a call does."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline.engine.internals import (
    DisableTorchFunction,
    TorchDispatchMode,
    backward_pass_id,
    disable_dispatch_modes,
    without_mkldnn,
)
from paceline.engine.primitives import state
from paceline.engine.random import BACKWARD, run_within
from paceline.engine.schema import COMPOSITE, Schema, schema_of

_VALUE_READERS = ("tolist", "item", "__float__", "__int__", "__index__", "__repr__", "__format__", "apply_", "map_")
_MEMORY_READERS = ("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "__deepcopy__", "__reduce_ex__")
_READERS = {getattr(Tensor, name) for name in _VALUE_READERS + _MEMORY_READERS}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_INDEXERS = {Tensor.__getitem__, Tensor.__setitem__}
_SPLITS = {torch.tensor_split, Tensor.tensor_split}
_RESTRIDERS = {torch.as_strided, Tensor.as_strided}
_GRAD = Tensor.grad
_MOST_LSTM_STEPS = 512  # over all layers and directions


class Observer(Protocol):
    """What the modes report to: a `Recording`."""

    ran_backward: bool

    def dispatch(self, op: Any, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def refuse_read(self) -> None: ...

    def note_use(self, value: Any) -> None: ...

    def note_restriding(self, tensor: Tensor) -> None: ...

    def note_gradient(self, leaf: Tensor, looked_at: bool = False, assigned: bool = False) -> None: ...


@contextlib.contextmanager
def observing(recording: Observer) -> Iterator[None]:
    with (
        _recording_in_progress(recording),
        _without_autocast_cache(),
        torch.autograd.set_multithreading_enabled(False),  # or a GPU's backward pass would be on another thread
        _Operations(recording),
        _Functions(recording),
    ):
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with _recording_in_progress(None), disable_dispatch_modes(), DisableTorchFunction():
        yield


@contextlib.contextmanager
def _recording_in_progress(recording: Observer | None) -> Iterator[None]:
    outer, state.recording = state.recording, recording
    try:
        yield
    finally:
        state.recording = outer


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """A tape must cast the weights itself, since they change."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class _Operations(TorchDispatchMode):
    def __init__(self, recording: Observer) -> None:
        super().__init__()
        self._recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # "skipping" it would import it, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(func)
        with DisableTorchFunction():
            # Autograd takes `linear` and its like apart, but inference mode and its tensors bypass autograd.
            if schema.is_composite and backward_pass_id() == -1:
                with self:
                    return func._op_dk(COMPOSITE, *args, **kwargs)  # noqa: SLF001
            return self._recording.dispatch(func, schema, args, kwargs)


class _Functions(TorchFunctionMode):
    """Sees what never reaches the dispatcher: values on their way to or from Python, and the use of `.grad`."""

    def __init__(self, recording: Observer) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_values(func, args, kwargs):
            self._recording.refuse_read()
        elif getattr(func, "__self__", None) is _GRAD:
            reading = func.__name__ == "__get__"
            self._recording.note_gradient(args[0], looked_at=reading, assigned=not reading)
        elif func is F.one_hot and (count := args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0:
            index = args[0] if args else kwargs["tensor"]
            return index.new_zeros(*index.shape, count).scatter_(-1, index.unsqueeze(-1), 1)
        elif func in _RESTRIDERS and args:
            self._recording.note_restriding(args[0])
        elif func is torch.lstm and _is_short(*args):
            with without_mkldnn():  # which would run all steps as one operation
                return func(*args, **kwargs)
        elif func in BACKWARD:
            self._recording.ran_backward = True
            return run_within(self, func, args, kwargs)
        result = func(*args, **kwargs)
        for value in (*args, *kwargs.values()):
            if isinstance(value, np.ndarray) and not _shares_memory(result, value):
                self._recording.note_use(value)
        return result


def _is_short(x: Tensor, *arguments: Any) -> bool:
    """Whether an LSTM has few enough steps to record each of them."""
    if len(arguments) != 8 or isinstance(arguments[0], Tensor):  # a packed sequence
        return False
    (hidden, _), *_, batch_first = arguments
    return x.shape[int(batch_first)] * len(hidden) <= _MOST_LSTM_STEPS


def _reads_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if func in _CONSTRUCTORS:
        return _lists_tensors([*args, *kwargs.values()])
    if func in _INDEXERS:
        return _lists_tensors(args[1] if isinstance(args[1], tuple) else [args[1]])
    if func in _SPLITS:
        return sum(isinstance(value, Tensor) for value in (*args, *kwargs.values())) > 1
    return func in _READERS


def _lists_tensors(values: Sequence[Any]) -> bool:
    lists = [value for value in values if isinstance(value, list | tuple)]
    return any(isinstance(item, Tensor) for each in lists for item in each) or any(map(_lists_tensors, lists))


def _shares_memory(result: Any, array: np.ndarray) -> bool:
    address, _ = array.__array_interface__["data"]
    with DisableTorchFunction():
        return isinstance(result, Tensor) and result.layout == torch.strided and result.data_ptr() == address
