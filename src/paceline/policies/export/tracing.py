"""From `Policy.act` to an ONNX graph of named tensors, for any batch size."""

import builtins
import contextlib
import io
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline.engine.primitives import require
from paceline.envs.masks import MaskLayout
from paceline.errors import PacelineError, SettingError
from paceline.experience.situation import MASK
from paceline.policies.policy import Policy, decide, in_mode
from paceline.spaces import Layout

EPISODE_START, STATE, NEXT = "episode_start", "state.", "next_"
OPSET = 18
_NOT_THE_POLICYS = {"torch", "onnxscript", "onnx_ir", "sympy", *sys.stdlib_module_names}
_EXAMPLE_ROWS = 2  # PyTorch takes a size of 1 for a constant


class FlatPolicy(nn.Module):
    """What `predict` does, on a flat list of tensors."""

    def __init__(self, policy: Policy, deterministic: bool) -> None:
        super().__init__()
        self.policy, self.deterministic, self.training = policy, deterministic, False
        self._observations = Layout(policy.observation_space, "observation")
        self._actions = Layout(policy.action_space, "action")
        self.observation_leaves, self.action_leaves = self._observations.leaves, self._actions.leaves
        self._carry = policy.carry_shapes()
        self.input_kinds = {name: (leaf.shape, leaf.dtype) for name, leaf in self.observation_leaves.items()}
        if policy.use_masking:
            self.input_kinds[MASK] = (MaskLayout(policy.action_space).size,), bool
        self.input_kinds |= {STATE + name: (shape, np.float32) for name, shape in self._carry.items()}
        self.input_kinds[EPISODE_START] = (), bool
        self.output_names = [*self.action_leaves, *(NEXT + STATE + name for name in self._carry)]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_kinds, tensors, strict=True))
        for tensor in tensors[1:]:
            torch._check(tensor.shape[0] == tensors[0].shape[0])  # noqa: SLF001
        observation = self._observations.nest(inputs[name] for name in self.observation_leaves)
        carry = {
            name: inputs[STATE + name].masked_fill(inputs[EPISODE_START].reshape(-1, *[1] * len(shape)), 0.0)
            for name, shape in self._carry.items()
        }
        with _symbolic_len(), _WithoutChecks():
            action, after = decide(self.policy, observation, carry, self.deterministic, inputs.get(MASK))
        parts = zip(self._actions.flatten(action), self.action_leaves.values(), strict=True)
        actions = [part.to(_zeros((), leaf.dtype).dtype) for part, leaf in parts]
        return tuple(part.clone() for part in (*actions, *(after[name] for name in self._carry)))


def _zeros(shape: tuple[int, ...], dtype: Any) -> Tensor:
    return torch.zeros(_EXAMPLE_ROWS, *shape, dtype=getattr(torch, np.dtype(dtype).name))


def _symbolic_len() -> Any:
    """Python's `len` turns a batch's size into a plain int, which would fix it. This one gives the same numbers."""
    plain = builtins.len
    return mock.patch.object(builtins, "len", lambda x: x.shape[0] if isinstance(x, Tensor) and x.ndim else plain(x))


class _WithoutChecks(TorchFunctionMode):
    """ONNX can't raise."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func is require else func(*args, **(kwargs or {}))


def trace(flat: FlatPolicy) -> Any:
    """The model, in onnxscript's form."""
    examples = tuple(_zeros(*kind) for kind in flat.input_kinds.values())
    sizes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),)
    unvalidated = mock.patch.object(torch.distributions.Distribution, "_validate_args", False)
    try:
        with in_mode(flat.policy, training=False), torch.no_grad(), unvalidated, _quietly():
            program = torch.export.export(flat, examples, dynamic_shapes=sizes, strict=False)
            names: dict[str, Any] = {"input_names": [*flat.input_kinds], "output_names": flat.output_names}
            converted: Any = torch.onnx.export(program, opset_version=OPSET, dynamo=True, verbose=False, **names)
    except PacelineError:
        raise
    except Exception as error:
        raise SettingError(
            f"This {type(flat.policy).__name__} can't be exported: {_cause_of(error)}. An exported policy can't use "
            "NumPy, branch on a tensor's values, or loop over a batch in Python."
        ) from error
    return converted.model


def _cause_of(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    frames = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_POLICYS
        and frame.f_globals is not globals()
    ]
    if "Constraints violated" in str(error):
        return "it works for only one batch size"
    return re.split(r"\.\s|\n", str(error).strip())[0][:200].rstrip(".") + "".join(frames[-1:])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter tells of its own deprecations and missing extensions, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
