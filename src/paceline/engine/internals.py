"""The private parts of PyTorch and Python that the engine needs, so that a new version has one place to check."""

# ruff: noqa: F401, SLF001

import contextlib
import operator
from collections.abc import Callable, Iterator
from sys import _getframe as get_frame
from typing import Any

import torch
from torch._C import DisableTorchFunction, DispatchKey, TensorBase
from torch._C import _current_graph_task_id as backward_pass_id
from torch._C import _DisableAutocast as DisableAutocast
from torch._C import _DisableTorchDispatch as DisableTorchDispatch
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
from torch._C import _get_mkldnn_enabled as get_mkldnn_enabled
from torch._C import _increment_version as increment_versions
from torch._C import _is_any_autocast_enabled as is_any_autocast_enabled
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch._C import _len_torch_function_stack as count_function_modes
from torch._C import _set_mkldnn_enabled as set_mkldnn_enabled
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._ops import OpOverload
from torch.autograd import _unsafe_preserve_version_counter as preserve_versions
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes

address_of: Callable[[Any], int] = operator.attrgetter("_cdata")
"""Of the C++ object behind a tensor, a storage or a generator."""
hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
version_of = operator.attrgetter("_version")
schema_and_overload_of = operator.attrgetter("_schema", "_overloadname")

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
"""It is tagged as random, but refuses dropout."""
attention_and_weights = torch._scaled_dot_product_attention_math
PACK_SEQUENCE = torch.ops.aten._pack_padded_sequence.default
foreach_norm = torch._foreach_norm
storage_from_weak_reference = torch.UntypedStorage._new_with_weak_ptr
is_zero_tensor = torch.Tensor._is_zerotensor


@contextlib.contextmanager
def without_mkldnn() -> Iterator[None]:
    """`torch.backends.mkldnn.flags` would change other flags too."""
    was_enabled = get_mkldnn_enabled()
    set_mkldnn_enabled(False)
    try:
        yield
    finally:
        set_mkldnn_enabled(was_enabled)
