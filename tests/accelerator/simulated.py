"""A simulated accelerator, "sim", to test the handling of devices where there is no GPU.

Its tensors are plain tensors that label host memory as the device's. An operation runs the CPU's kernel on that memory,
but refuses what CUDA refuses, and notes what would make the host wait. `install()` cannot be undone: use a subprocess.
"""

import contextlib
import functools
import sys

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten

waits = []  # what would have made the host wait for the device, and where
uploaded_bytes = 0

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = {aten.index, aten._index_put_impl_}
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_library = torch.library.Library("aten", "IMPL")
_generator = torch.Generator()


class _Backend(_DummyBackendModule):
    """`torch.sim`. Like a GPU, the device has a stream of random numbers of its own."""

    def manual_seed(self, seed):
        _generator.manual_seed(seed ^ 0x5EED)  # one seed does not give the CPU's numbers

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)


@functools.cache
def install():
    """Registers the accelerator with PyTorch, and returns its device."""
    _setup_privateuseone_for_python_backend("sim", _Backend())
    # The rest are composites, made of these. The convolution's composite does not know this device.
    names = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    names |= {"aten::convolution", "aten::convolution_backward", "aten::copy_", "aten::_to_copy"}
    for name in names:
        if name.startswith("aten::"):
            _library.impl(name, functools.partial(_dispatch, name), "PrivateUse1")
    # Python cannot register an allocator, which these two would ask for. The second serves deepcopy.
    _library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda self: _label(clone(self.host)) if self.device.type == "sim" else clone(self)
    return torch.device("sim", 0)


def _dispatch(name, /, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return _kernel(name)(*args, **kwargs)


@functools.cache
def _kernel(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    op = getattr(getattr(aten, packet), overload or "default")
    if packet in ("copy_", "_to_copy"):
        return _copy if packet == "copy_" else _to_copy
    if packet == "_efficientzerotensor":  # has no memory to label
        return torch.zeros
    if op.is_view or packet in ("set_", "is_set_to"):  # these kernels never look at the memory
        return functools.partial(op.redispatch, _CPU)
    return functools.partial(_run, op, {argument.name: argument.is_write for argument in op._schema.arguments})


def _run(op, is_written, /, *args, **kwargs):
    """Runs `op` on the CPU. `is_written` tells, by the name of each argument, whether `op` writes to it."""
    written = {}

    def lower(name, value):
        if isinstance(value, torch.Generator):
            raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cpu:
            alias = _on_host(value)
            if is_written[name]:
                written[id(alias)] = alias, value
            return alias
        if name == "indices" and op.overloadpacket in _INDEXING:
            _upload(value, non_blocking=False)
        elif value.dim() > 0 or is_written[name]:
            raise RuntimeError(f"Expected all tensors to be on the same device, but `{name}` of {op} is on the CPU")
        return value

    def lift(value):
        if id(value) in written:
            return written[id(value)][1]
        if isinstance(value, torch.Tensor):
            return _point(torch._C._acc.create_empty_tensor((), value.dtype), _label(value.untyped_storage()), value)
        return value

    host_args = [_map(lower, value, name) for name, value in zip(is_written, args, strict=False)]
    host_kwargs = {name: _map(lower, value, name) for name, value in kwargs.items()}
    # The 2 of `x % 2` arrives as a number where the schema has a tensor: another overload takes that.
    has_number = any(isinstance(value, int | float) for value in args[:2])
    with _own_random_stream() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        result = (op.overloadpacket if has_number and torch.Tag.pointwise in op.tags else op)(*host_args, **host_kwargs)
    for alias, tensor in written.values():
        if alias.shape != tensor.shape or alias.stride() != tensor.stride():  # resized, and perhaps moved
            storage = tensor.untyped_storage()
            storage._swap_data_ptr_(_label(torch.UntypedStorage(0)))  # sizes may differ only if one is 0
            storage._swap_data_ptr_(_label(storage.host))
            _point(tensor, storage, alias)
    _note_wait(op, args, kwargs)
    return _map(lift, result)


def _map(function, value, *leading):
    if isinstance(value, list | tuple):
        return type(value)(function(*leading, item) for item in value)
    return function(*leading, value)


@contextlib.contextmanager
def _own_random_stream():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _note_wait(op, args, kwargs):
    if op.overloadpacket in _INDEXING:
        if any(index is not None and index.dtype == torch.bool and not index.is_cpu for index in args[1]):
            _wait("indexing by a mask")
    elif not _WAITING.isdisjoint(op.tags) and kwargs.get("output_size") is None:
        _wait("item" if op is aten._local_scalar_dense.default else op.overloadpacket.__name__)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if target.is_cpu:
        _wait("copy to the host")
    elif source.is_cpu:
        _upload(source, non_blocking)
    _on_host(target).copy_(_on_host(source))
    return target


def _to_copy(tensor, *, non_blocking=False, **options):
    # Without blocking, a copy to the host would ask for pinned memory.
    return aten._to_copy.default.redispatch(_CPU, tensor, non_blocking=non_blocking and tensor.is_cpu, **options)


def _label(host):
    """A storage of the device's on the memory of `host`, which it keeps alive."""
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device("sim", 0), host.nbytes())
    storage.host = host
    return storage


def _point(tensor, storage, layout):
    """Makes `tensor` view `storage` as `layout` views its own, unseen by autograd."""
    set_ = aten.set_.source_Storage_storage_offset
    return set_.redispatch(_CPU, tensor, storage, layout.storage_offset(), layout.shape, layout.stride())


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _upload(tensor, non_blocking):
    global uploaded_bytes
    uploaded_bytes += tensor.nbytes
    if not non_blocking:
        _wait("blocking copy to the device")


def _wait(cause):
    frame = sys._getframe()
    while frame and "src/paceline/" not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame:
        cause += f" at {frame.f_code.co_filename.rpartition('src/')[2]}:{frame.f_lineno} in {frame.f_code.co_name}"
    waits.append(cause)
