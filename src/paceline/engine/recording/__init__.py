"""Runs a function once, for real, noting every operation and anything that a tape could not repeat."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.engine import arguments, primitives
from paceline.engine.driver import Routine
from paceline.engine.guards import Guards
from paceline.engine.guards.reads import Reads
from paceline.engine.guards.stamps import ABSENT
from paceline.engine.guards.tracer import Tracer
from paceline.engine.internals import (
    READ_SCALAR,
    DisableTorchFunction,
    backward_pass_id,
    count_dispatch_modes,
    count_function_modes,
    get_frame,
    is_any_autocast_enabled,
    is_functorch_wrapped_tensor,
    preserve_versions,
    pytree,
)
from paceline.engine.places import place
from paceline.engine.program import Buffer, View
from paceline.engine.recording import modes, operations
from paceline.engine.recording.buffers import Buffers
from paceline.engine.recording.gradients import Gradients
from paceline.engine.recording.journal import Journal
from paceline.engine.recording.python_call import PythonCall
from paceline.engine.schema import Schema, map_call, schema_of
from paceline.engine.tape import Tape
from paceline.engine.trace import Node, Trace
from paceline.errors import PacelineError

_CLONE = torch.ops.aten.clone.default
_SURROUNDINGS: dict[str, Callable[[], Any]] = {
    "the number of threads": torch.get_num_threads,
    "the default dtype": torch.get_default_dtype,
    "gradient mode": torch.is_grad_enabled,
    "autocast": is_any_autocast_enabled,
    "the active Generator": functools.partial(getattr, primitives.state, "stream"),
    "a mode of PyTorch's": count_function_modes,
    "a dispatch mode": count_dispatch_modes,
}


class Abandoned(BaseException):
    """Ends a rehearsal that can't go on."""


class Recording:
    """After `conclude`, either `undo` takes the call back, or `obstacle` says why it stands as an eager one."""

    def __init__(self, given: arguments.Substitution, device: torch.device, is_rehearsal: bool = False) -> None:
        """Nobody has asked for the call of a rehearsal, so at an obstacle it raises `Abandoned`."""
        self.device, self.given, self._is_rehearsal = device, given, is_rehearsal
        self._buffers, self._gradients, self._journal = Buffers(), Gradients(), Journal()
        self.trace = Trace(inputs=[x.detach() for x in given.tensors], identities=self._buffers.identities)
        self.result: Any = None
        self.obstacle: str | None = None
        self.allows_eager = False
        self.may_settle = False
        """The obstacle may be a one-off, such as filling a cache."""
        self.change: str | None = None
        """What the call did to Python state. The trace is then right for this call alone."""
        self.guards: Guards
        self.ran_backward, self.seconds = False, 0.0
        self.written: dict[Buffer, Tensor] = {}
        """The tensors from outside that the call changes."""
        self._inputs = [self._buffers.add_input(tensor) for tensor in given.tensors]
        self._postponed: list[PythonCall] = []
        self._reads = Reads(self._is_temporary, self.note_use)
        self._reads.fresh.update(map(id, given.made))
        self._tracer = Tracer(self._reads, self.refuse, given.tensors)
        for label, read in _SURROUNDINGS.items():
            self._reads.guard(label, label, read)
        for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype) if is_any_autocast_enabled() else ():
            self._reads.guard(getter, "autocast", functools.partial(getter, device.type))
        if count_dispatch_modes() and device.type == "cpu":
            self.refuse("it runs under a dispatch mode, which would not see a tape's operations")

    def run(self, function: Callable[..., Any], within: contextlib.AbstractContextManager[Any]) -> None:
        start = time.perf_counter()
        try:
            with modes.observing(self), within:
                self.result = self._tracer.run(function, self.given.args, self.given.kwargs)
        except Exception:
            self.refuse("it raised an error")  # what it did up to there must stand
            raise
        self.seconds = time.perf_counter() - start

    def conclude(self) -> None:
        """Looks for the obstacles that show only after the call, and completes the trace if there are none."""
        if self.given.were_changed():
            self.refuse("it changes a list, a dict or a gradient among its arguments")
        if self._buffers.has_changed_literal():
            self.refuse("it changes a NumPy array that a tensor shares")
        stores: list[Any] = [(namespace, key, namespace.get(key)) for namespace, key, _ in self._reads.stores.values()]
        for _, key, value in stores:
            if type(value) is not Tensor or not self._is_temporary(value):
                self.refuse(f"it changes Python state ({key})", may_settle=True)
        self._check_results([*pytree.tree_leaves(self.result), *(value for *_, value in stores)])
        if self.obstacle is None:
            self._find_guards()
        for read_settings, sources in self.trace.prologue.items():
            self.before_each_run(read_settings, sources)
        if self.obstacle is None:
            self.trace.outputs = pytree.tree_map_only(Tensor, self._view, self.result)
            self.trace.stores = [(namespace, key, self._view(value)) for namespace, key, value in stores]
            self.trace.gradients = self._gradients.settle(self._buffers)
            # With these copied, whatever the call made and is still alive was kept by someone else.
            self.result = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), self.result)
            while stores:
                namespace, key, value = stores.pop()
                namespace[key] = value = value.detach().clone()
            if origin := self._buffers.first_leak():
                self.refuse(self.change or f"it keeps the tensor made at {origin} after it returns", may_settle=True)

    def _find_guards(self) -> None:
        try:
            for (function, *args), query in self._tracer.calls.queries.items():
                # Every layer asks if `jit.trace` is at work, which matters only where tensors go in or out.
                is_idle = function.__name__ == "_get_tracing_state" and self.result is None and not self._inputs
                if function not in _SURROUNDINGS.values() and not is_idle:
                    self._reads.guard((function, *args), f"torch's {function.__name__}", query)
            self.guards = Guards([*self._reads.guards.values()])
        except PacelineError:
            raise
        except Exception as error:
            return self.refuse(f"its guards could not be made ({type(error).__name__}: {error})")
        if changed := self.guards.first_change():
            self.change = f"it changes Python state ({changed.label}) at {changed.place}"

    def undo(self) -> None:
        self._journal.undo()
        self._gradients.undo()
        for namespace, key, old in self._reads.stores.values():
            namespace.pop(key, None) if old is ABSENT else namespace.update({key: old})

    def refuse(self, obstacle: str, may_settle: bool = False) -> None:
        if self.obstacle is None:
            self.obstacle, self.may_settle = obstacle, may_settle or self._tracer.is_importing
            self._tracer.stop()
            if self._is_rehearsal:
                raise Abandoned
            if self._postponed:
                self._catch_up()

    def refuse_read(self) -> None:
        self.refuse(f"it reads a tensor's value in Python at {place()}")

    def note_use(self, value: Any) -> None:
        """For what PyTorch or the engine reads, out of the tracer's sight."""
        try:
            if self.obstacle is None:
                self._tracer.calls.use(value)
        except Exception as error:
            self._tracer.fail(error, get_frame())

    def note_restriding(self, tensor: Tensor) -> None:
        with DisableTorchFunction():
            if self._buffers.find(tensor) in self._inputs:  # a tape's copy has none of the memory around its elements
                self.refuse(f"it uses as_strided on an argument at {place()}")

    def _is_temporary(self, tensor: Tensor) -> bool:
        if is_functorch_wrapped_tensor(tensor):
            return True
        with DisableTorchFunction():
            buffer = self._buffers.find(tensor)
        return buffer in self._buffers.origins or buffer in self._inputs

    def before_each_run(self, read_settings: Callable[[], bool], sources: Callable[[], list[Any]]) -> None:
        """Calls `read_settings` now, and before each run of the tape. It says whether it found a change."""
        with modes.unobserved():
            has_changed = read_settings()
        if read_settings not in self.trace.prologue:
            self.trace.prologue[read_settings] = sources
        elif has_changed:
            self.refuse(self.change or "it changes an optimiser's settings between or after its steps", may_settle=True)

    def add_python_call(self, function: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        """Its effects can't be undone, so it waits for the tape, unless the call is known to stand."""
        with modes.unobserved():
            self._check_kinds(tensors)
            if self.device.type != "cpu":
                self.refuse(f"it calls Python at {place()}, which a graph can't")
            leaves = self._gradients.replaced()
            grads = [leaf.grad for leaf in leaves if leaf.grad is not None]
            views = [self._view(tensor) for tensor in (*tensors, *grads)] if self.obstacle is None else []
            if self.obstacle is not None:
                return function(*tensors)
            transient = [view.buffer in self._buffers.origins or view.buffer in self._inputs for view in views]
            with_grad = [leaf for leaf in leaves if leaf.grad is not None]
            without_grad = [leaf for leaf in leaves if leaf.grad is None]
            call = PythonCall(function, transient[: len(tensors)], with_grad, without_grad)
            self._postponed.append(call)
            self.trace.nodes.append(Node(call, tuple(views), {}, place(), views, views, [], torch.is_grad_enabled()))

    def note_gradient(self, leaf: Tensor, looked_at: bool = False, assigned: bool = False) -> None:
        if leaf.is_leaf and self._buffers.is_from_outside(leaf) and self._buffers.find(leaf) not in self._inputs:
            self._gradients.note(leaf, looked_at, assigned)

    def dispatch(self, op: Any, schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tracer.steps = 0
        self.ran_backward = self.ran_backward or backward_pass_id() != -1
        tensors = operations.tensors_in((*args, *kwargs.values()) if kwargs else args)
        self._check_kinds(tensors)
        if self.obstacle is not None or schema.name.startswith("profiler."):
            return op(*args, **kwargs)
        if schema.name == "lift_fresh":
            return self._literal(args[0])

        views = {id(tensor): self._view(tensor) for tensor in tensors}
        written = operations.written_by(schema, args, kwargs)
        for tensor in written:
            self._before_write(tensor, views[id(tensor)].buffer, schema)
        if schema.is_random:
            self._journal.before_draw(operations.generator_in(args, kwargs))
        if self.obstacle is not None:
            return op(*args, **kwargs)

        try:
            result = op(*args, **kwargs)
        except Exception:  # the code may catch it, and then what follows depends on data
            self.refuse(f"{schema.name} at {place()} raised an error")
            if not self._postponed:
                raise
            return op(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        self._check_kinds(made := operations.tensors_in(results))
        # A change of geometry needs no node, since each later use records its own.
        only_views = made and not written and not schema.has_dynamic_shape and all(map(self._buffers.find, made))
        if self.obstacle is None and not only_views and not schema.reshapes_in_place:
            node_args, node_kwargs = map_call(Tensor, lambda tensor: views[id(tensor)], args, kwargs)
            operands, targets = [views[id(x)] for x in tensors], [views[id(x)] for x in written]
            node = Node(op, node_args, node_kwargs, place(), operands, targets, [], torch.is_grad_enabled())
            self._add(node, views, results)
        if self.obstacle is not None and self._postponed:
            return op(*args, **kwargs)  # again, now that the postponed calls have run
        return result

    def _add(self, node: Node, views: dict[int, View], results: Sequence[Any]) -> None:
        if node.op is READ_SCALAR and results[0] is True and operations.is_validating():
            # torch.distributions raises unless this is true. So will the tape.
            args = node.operands[0], "a distribution got a parameter or value outside its domain"
            node, results = Node(primitives.require, args, {}, node.place, node.operands, []), []
        if any(each is not None and not isinstance(each, Tensor) for each in results):
            return self.refuse_read()
        if self._tracer.catching and operations.may_fail(node):
            return self.refuse(f"it would catch an error of {node.name} at {node.place}, which a tape can't")
        if operations.shape_depends_on_data(node):
            return self.refuse(f"the shape of {node.name} at {node.place} depends on data")
        result_views = [None if each is None else self._result_view(node, views, each) for each in results]
        if any(result_views):
            node.results = result_views
        self.trace.nodes.append(node)

    def _result_view(self, node: Node, operands: dict[int, View], tensor: Tensor) -> View:
        view = operands.get(id(tensor))
        if view and view.shape != tensor.shape:
            self.refuse(f"{node.name} at {node.place} resizes a tensor")
        return view or self._buffers.view(tensor) or self._buffers.add_temporary(tensor, node.place)

    def _view(self, tensor: Tensor) -> View:
        view = self._buffers.view(tensor)
        if view is None:
            view = self._buffers.add_external(tensor)
            self._reads.tensor(tensor)
            if self._tracer.calls.has_saved_a_generator and tensor.dtype is torch.uint8 and tensor.ndim == 1:
                self.refuse(f"it uses the state of a torch generator at {place()}")
            if tensor.grad_fn is not None:
                self.refuse(f"a tensor used at {place()} belongs to an autograd graph from outside the call")
        if view.buffer in self._buffers.origins:
            return view
        if type(tensor) is nn.Parameter:  # it may share its memory with another
            self._reads.tensor(tensor)
        if tensor.requires_grad:
            self.note_gradient(tensor)
        return view

    def _literal(self, tensor: Tensor) -> Tensor:
        """A tensor made from Python data. One that shares a NumPy array's memory is read anew each run."""
        if self._buffers.find(tensor):
            return tensor
        self._buffers.add_literal(tensor)
        owns_memory = tensor.untyped_storage().resizable()
        return self.dispatch(_CLONE, schema_of(_CLONE), (tensor,), {}) if owns_memory else tensor

    def _before_write(self, tensor: Tensor, buffer: Buffer, schema: Schema) -> None:
        if buffer.storage is None:
            return
        if schema.reshapes_in_place:
            self.refuse(f"it reshapes a tensor from outside in place at {place()}")
        elif buffer in self._inputs or self._buffers.is_literal(buffer):
            self.refuse(f"it changes an argument or a NumPy array in place at {place()}")
        self.written[buffer] = tensor
        self._journal.before_write(tensor)

    def _check_kinds(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if self.obstacle is None and (obstacle := operations.obstacle_in(tensor, self.device)):
                self.refuse(obstacle, may_settle=nn.parameter.is_lazy(tensor))

    def _check_results(self, leaves: list[Any]) -> None:
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                if not isinstance(leaf, arguments.PLAIN):
                    kind = type(leaf).__name__
                    self.refuse(f"it returns a {kind}: return tensors, alone or in tuples, lists or dicts")
                continue
            self._check_kinds([leaf])
            is_trainable = isinstance(leaf, nn.Parameter) and leaf.requires_grad and torch.is_grad_enabled()
            if (leaf.grad_fn or is_trainable) and not self.ran_backward:
                self.refuse("it returns or keeps a tensor that needs gradients: call it under torch.no_grad()")

    def _catch_up(self) -> None:
        """Does the call so far over again, with the postponed Python calls, so that it can go on as an eager one.

        Starting the function afresh would be simpler, but would repeat what it did to Python state.
        """
        with modes.unobserved():
            self._buffers.pin_live_temporaries()
            self._journal.undo()
            leaves = tuple(each.leaf for each in self._gradients if not each.leaf.is_inference())
            grads = [leaf.grad for leaf in leaves]
            self._gradients.undo()
            # A graph built since has saved these leaves, and by now it rightly sees their new values.
            with preserve_versions(leaves):
                tape = Tape(self.trace)
                Routine(tape.stages)()
                outputs = tape.results()
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.grad = grad
            if self.trace.outputs is not None:
                self.result = outputs
