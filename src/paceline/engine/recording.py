"""Runs a function once, for real, noting every operation and anything that a tape could not repeat."""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from paceline.engine import primitives
from paceline.engine.program import Buffer, View
from paceline.engine.snapshots import PLAIN
from paceline.engine.trace import Gradient, Node, Trace
from paceline.engine.watch import Watch

aten = torch.ops.aten
_INTERNAL = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, contextlib.__file__)


def place() -> str:
    """The innermost line outside PyTorch and the engine."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Recording:
    """After `run`, either `obstacle` says why the call must stand as an eager one, or `undo` takes it back."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.trace = Trace(inputs=inputs)
        self.watch = Watch()
        self.obstacle: str | None = None
        self.may_settle = False
        """The obstacle is a change of state, which may be a one-off such as filling a cache."""
        self.skipped_python_calls = False
        self.written: list[Tensor] = []
        """The tensors from outside that the call changes."""
        self._buffers: dict[int, tuple[Buffer, StorageWeakRef]] = {}
        self._origins: dict[Buffer, str] = {}
        self._gradients: dict[int, Gradient] = {}
        self._old_values: list[tuple[Tensor, Tensor]] = []
        self._generators: dict[int, list[Any]] = {}
        self._validations: set[Buffer] = set()
        self._ran_backward = False
        self._input_buffers = [self._register(tensor, tensor.untyped_storage(), None) for tensor in inputs]

    def run(self, function: Callable[[], Any], roots: Sequence[Any]) -> Any:
        self.watch.guard_global_hooks()
        for root in roots:
            self.watch.follow(root)
        self._note_generator(torch.default_generator)
        with self._observing():
            result = function()
        if change := self.watch.change():
            self.refuse(f"it changes Python state ({change})", may_settle=True)
        for generator, _, expected in self._generators.values():
            self._check_generator(generator, expected)
        leaves, structure = pytree.tree_flatten(result)
        for leaf in leaves:
            if isinstance(leaf, Tensor) and leaf.requires_grad and leaf.grad_fn and not self._ran_backward:
                self.refuse("it returns a tensor that needs gradients: call it under torch.no_grad()")
            elif not isinstance(leaf, (Tensor, *PLAIN)):
                self.refuse(f"it returns a {type(leaf).__name__}: return tensors, alone or in tuples, lists or dicts")
        if self.obstacle is None:
            self.trace.outputs = pytree.tree_map_only(Tensor, self._view, result)
            self._settle_gradients()
            # Copies, so that whatever the call made and is still alive has been kept by someone else.
            leaves = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            result = leaf = None
            result = pytree.tree_unflatten(leaves, structure)
            self._refuse_leaks()
        return result

    def undo(self) -> None:
        for tensor, old in reversed(self._old_values):
            tensor.copy_(old)
        for generator, first, _ in self._generators.values():
            generator.set_state(first)
        for gradient in self._gradients.values():
            gradient.leaf.grad = gradient.before

    def release(self) -> None:
        """Lets go of what only `undo` needs."""
        self._old_values.clear()
        self._gradients.clear()

    def refuse(self, obstacle: str, may_settle: bool = False) -> None:
        if self.obstacle is None:
            self.obstacle, self.may_settle = obstacle, may_settle

    def before_each_run(self, function: Callable[[], None]) -> None:
        if function not in self.trace.prologue:
            self.trace.prologue.append(function)

    def add_python_call(self, function: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        """Its effects can't be undone, so it runs now only if the whole call is known to be eager."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if self.obstacle is None and (change := self.watch.change()) and not change.endswith(".training"):
                self.refuse(f"it changes Python state ({change})", may_settle=True)
            if self.obstacle is None:
                views = [self._view(tensor) for tensor in tensors]
                self.trace.nodes.append(Node(function, tuple(views), {}, place(), views, []))
                self.skipped_python_calls = True
            else:
                function(*tensors)

    def note_gradient(self, leaf: Tensor, looked_at: bool = False, assigned: bool = False) -> None:
        if leaf.is_leaf and self._is_external(leaf):
            gradient = self._gradients.setdefault(id(leaf), Gradient(leaf, leaf.grad, overwritten=assigned))
            gradient.overwritten |= assigned and not gradient.looked_at and leaf.grad is gradient.before
            gradient.looked_at |= looked_at

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._ran_backward |= torch._C._current_graph_task_id() != -1
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        for tensor in tensors:
            self._check_kind(tensor)
        if op is aten.lift_fresh.default and self.obstacle is None:
            return self._constant(args[0])
        if self.obstacle is not None and not self.skipped_python_calls:
            return op(*args, **kwargs)

        views = {id(tensor): self._view(tensor) for tensor in tensors}
        written = _written_by(op, args, kwargs)
        for tensor in written:
            self._before_write(tensor, op)
        node_args, node_kwargs = pytree.tree_map_only(Tensor, lambda tensor: views[id(tensor)], (args, kwargs))
        operands, targets = [views[id(t)] for t in tensors], [views[id(t)] for t in written]
        node = Node(op, node_args, node_kwargs, place(), operands, targets, grad_enabled=torch.is_grad_enabled())
        generator = self._note_generator(kwargs.get("generator") or torch.default_generator) if node.is_random else None
        result = op(*args, **kwargs)
        if generator:
            generator[2] = generator[0].get_state()
        self._add(node, views, result)
        return result

    def _add(self, node: Node, views: dict[int, View], result: Any) -> None:
        op, results = node.op, result if isinstance(result, tuple | list) else [] if result is None else [result]
        if op is aten._local_scalar_dense.default and node.operands[0].buffer in self._validations and result:
            # torch.distributions raises unless this is true. So will the tape.
            message = "a distribution got a parameter or value outside its domain"
            self.trace.nodes.append(
                Node(primitives.require, (*node.operands, message), {}, node.place, node.operands, [])
            )
            return
        if any(not isinstance(each, Tensor | None) for each in results):
            return self.refuse(_reads(node.place))
        masks = op is not aten.index.Tensor or any(x.dtype in (torch.bool, torch.uint8) for x in node.operands[1:])
        if torch.Tag.dynamic_output_shape in op.tags and masks:
            return self.refuse(f"the shape of {node.name} at {node.place} depends on data")
        for tensor in filter(lambda each: each is not None, results):
            self._check_kind(tensor)
        if self.obstacle is not None:
            return
        is_new = [each is not None and each.untyped_storage()._cdata not in self._buffers for each in results]
        if torch.Tag.inplace_view in op.tags or (results and not any(is_new) and not node.written):
            return  # only geometry changed, and each later use records its own
        for tensor, new in zip(results, is_new, strict=True):
            if new and tensor.untyped_storage()._cdata not in self._buffers:
                self._origins[self._register(tensor, None, None)] = node.place
            view = None if tensor is None else self._view(tensor)
            if view and (before := views.get(id(tensor))):
                if view.shape != before.shape:
                    return self.refuse(f"{node.name} at {node.place} resizes a tensor")
                view = before
            node.results.append(view)
        if op is aten._is_all_true.default:
            self._validations.update(view.buffer for view in node.results if view)
        self.trace.nodes.append(node)

    def _check_kind(self, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            self.refuse(f"it uses the device {tensor.device} at {place()}, and tapes run on the CPU only")
        elif tensor.layout != torch.strided or tensor.is_complex() or tensor.is_quantized or tensor.is_nested:
            self.refuse(f"it uses a sparse, nested, complex or quantised tensor at {place()}")
        elif type(tensor) not in (Tensor, nn.Parameter) or tensor._is_zerotensor() or tensor.is_neg():
            self.refuse(f"it uses a tensor subclass at {place()}")

    def _register(self, tensor: Tensor, storage: torch.UntypedStorage | None, identity: Any) -> Buffer:
        memory = tensor.untyped_storage()
        buffer = Buffer(memory.nbytes(), storage)
        # The weak reference lets the memory go, but keeps its key from being used again.
        self._buffers[memory._cdata] = buffer, StorageWeakRef(memory)
        self.trace.identities[buffer] = len(self._buffers) if identity is None else identity
        return buffer

    def _is_external(self, tensor: Tensor) -> bool:
        known = self._buffers.get(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else None
        return known is None or known[0] not in self._origins

    def _view(self, tensor: Tensor) -> View:
        memory = tensor.untyped_storage()
        if memory._cdata not in self._buffers:
            self._register(tensor, memory, ("address", memory.data_ptr()))
            self.watch.guard_tensor(tensor)
            if tensor.grad_fn is not None:
                self.refuse(f"a tensor used at {place()} belongs to an autograd graph from outside the call")
        buffer = self._buffers[memory._cdata][0]
        buffer.nbytes = max(buffer.nbytes, memory.nbytes())
        if tensor.requires_grad:
            self.note_gradient(tensor)
        return View.of(tensor, buffer)

    def _constant(self, tensor: Tensor) -> Tensor:
        """A tensor made from Python data. One that shares a NumPy array's memory is read anew each run."""
        memory = tensor.untyped_storage()
        if memory._cdata in self._buffers:
            return tensor
        contents = tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes() if memory.resizable() else None
        if contents is None:
            self._register(tensor, memory, _SharedMemory(tensor))
            return tensor
        self._register(tensor, memory, contents)
        return self.dispatch(aten.clone.default, (tensor,), {})

    def _before_write(self, tensor: Tensor, op: Any) -> None:
        buffer = self._view(tensor).buffer
        if buffer.storage is None:
            return
        if torch.Tag.inplace_view in op.tags:
            self.refuse(f"it reshapes a tensor from outside in place at {place()}")
        elif buffer in self._input_buffers or isinstance(self.trace.identities[buffer], _SharedMemory):
            self.refuse(f"it changes an argument or a NumPy array in place at {place()}")
        self.written.append(tensor)
        self._old_values.append((tensor.data, tensor.detach().clone()))

    def _note_generator(self, generator: torch.Generator) -> list[Any]:
        """[generator, its first state, the state that the last draw left]."""
        state = generator.get_state()
        entry = self._generators.setdefault(generator._cdata, [generator, state, state])  # type: ignore[attr-defined]
        self._check_generator(generator, entry[2])
        return entry

    def _check_generator(self, generator: torch.Generator, expected: Tensor) -> None:
        if not torch.equal(generator.get_state(), expected):
            self.refuse("it seeds or resets a torch generator")

    def _settle_gradients(self) -> None:
        for gradient in self._gradients.values():
            before, after = gradient.before, gradient.leaf.grad
            used = before is not None and before.untyped_storage()._cdata in self._buffers
            if after is before and not (used or gradient.looked_at or gradient.overwritten):
                continue
            gradient.after = after
            gradient.needs_before = used or (not gradient.overwritten and (before is None or after is before))
            if after is not None:
                self._view(after).buffer.storage = after.untyped_storage()
            self.trace.gradients.append(gradient)

    def _refuse_leaks(self) -> None:
        def leaked() -> list[Buffer]:
            return [
                buffer for buffer, memory in self._buffers.values() if buffer.storage is None and not memory.expired()
            ]

        if leaked() and (gc.collect(), kept := leaked())[1]:
            self.refuse(f"it keeps the tensor made at {self._origins[kept[0]]} after it returns", may_settle=True)

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        thread = threading.get_ident()

        def on_call(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    self.watch.guard_module(module)

        primitives.state.recording = self
        try:
            with nn.modules.module.register_module_forward_pre_hook(on_call), _Operations(self), _Functions(self):
                yield
        finally:
            primitives.state.recording = None


class _SharedMemory:
    """Two arrays count as the same if they are one piece of memory, or hold the same values."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SharedMemory) and self._tensor.numpy().tobytes() == other._tensor.numpy().tobytes()


def _written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    written = []
    for position, argument in enumerate(op._schema.arguments):
        undeclared = op is aten.native_batch_norm.default and argument.name.startswith("running_") and args[5]
        if undeclared or (argument.alias_info is not None and argument.alias_info.is_write):
            written += pytree.tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
    return [tensor for tensor in written if tensor is not None]


def _reads(where: str) -> str:
    return f"it reads a tensor's value in Python at {where}"


class _Operations(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # "skipping" it would import it, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._recording.dispatch(func, args, kwargs or {})


_READERS = {
    getattr(Tensor, name)
    for name in ["tolist", "numpy", "item", "__array__", "__dlpack__", "__float__", "__int__", "__repr__", "__format__", "__reduce_ex__", "apply_"]
}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class _Functions(TorchFunctionMode):
    """Sees what never reaches the dispatcher: values leaving for Python, and the use of `.grad`."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READERS or (func in _CONSTRUCTORS and _lists_tensors(args)):
            self._recording.refuse(_reads(place()))
        elif getattr(func, "__self__", None) is Tensor.grad:
            reading = func.__name__ == "__get__"
            self._recording.note_gradient(args[0], looked_at=reading, assigned=not reading)
        elif func is F.one_hot and (count := args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0:
            index = args[0] if args else kwargs["tensor"]
            return index.new_zeros(*index.shape, count).scatter_(-1, index.unsqueeze(-1), 1)
        elif func in _BACKWARD and hasattr(torch.overrides, "redispatch_function"):
            with self:  # stay on for hooks and custom backward functions
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)


def _lists_tensors(args: Any) -> bool:
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(lists))
