"""Runs a function once, for real, noting every operation and anything that a tape could not repeat."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from paceline.engine import primitives
from paceline.engine.guards import Guards
from paceline.engine.guards.snapshots import PLAIN
from paceline.engine.guards.watch import Watch
from paceline.engine.program import Buffer, View
from paceline.engine.recording import modes, operations
from paceline.engine.recording.buffers import Buffers
from paceline.engine.recording.gradients import Gradients
from paceline.engine.recording.journal import Journal
from paceline.engine.recording.places import place
from paceline.engine.recording.python_call import PythonCall
from paceline.engine.schema import Schema, map_call, schema_of
from paceline.engine.tape import Tape
from paceline.engine.trace import Node, Trace

aten = torch.ops.aten
_CLONE, _READ_SCALAR, _ALL_TRUE = aten.clone.default, aten._local_scalar_dense.default, aten._is_all_true.default


class Recording:
    """After `conclude`, either `undo` takes the call back, or `obstacle` says why it stands as an eager one."""

    def __init__(self, inputs: list[Tensor], roots: Sequence[Any], device: torch.device, known: Guards | None) -> None:
        """`roots` are the function, and those of its arguments that are not `inputs`.

        `known` are the guards that an earlier recording of the same call found, which spares the search for them.
        """
        self.device = device
        self._buffers, self._gradients, self._journal = Buffers(), Gradients(), Journal()
        self.trace = Trace(inputs=[tensor.detach() for tensor in inputs], identities=self._buffers.identities)
        self.result: Any = None
        self.obstacle: str | None = None
        self.may_settle = False
        """The obstacle is a change of state, which may be a one-off such as filling a cache."""
        self.ran_backward = False
        self.written: list[Tensor] = []
        """The tensors from outside that the call changes."""
        self._inputs = [self._buffers.add_input(tensor) for tensor in inputs]
        self._postponed: list[PythonCall] = []
        self._validations: set[Buffer] = set()
        self._watch = Watch()
        self._is_watching = known is None
        self._guards = self._watch.guards if known is None else known
        self._guards.note_generators()
        self._parameters: dict[int, Tensor] = {}
        self._watched: list[Callable[[Watch], Any]] = []
        for root in roots:
            self.guard(lambda watch, root=root: watch.follow(root))  # type: ignore[misc]

    def run(self, function: Callable[[], Any]) -> None:
        try:
            with modes.observing(self):
                self.result = function()
        except Exception:
            self.refuse("it raised an error")  # what it did up to there must stand
            raise

    def conclude(self) -> None:
        """Looks for the obstacles that show only after the call, and completes the trace if there are none."""
        if change := self._guards.change():
            self.refuse(f"it changes Python state ({change})", may_settle=True)
        for read_settings in self.trace.prologue:
            self.before_each_run(read_settings)
        self._check_generators()
        self._check_result()
        if self.obstacle is None:
            self.trace.outputs = pytree.tree_map_only(Tensor, self._view, self.result)
            self.trace.gradients = self._gradients.settle(self._buffers)
            # With the result copied, whatever the call made and is still alive was kept by someone else.
            self.result = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), self.result)
            if origin := self._buffers.first_leak():
                self.refuse(f"it keeps the tensor made at {origin} after it returns", may_settle=True)

    def undo(self) -> None:
        self._journal.undo()
        self._gradients.undo()

    def watch(self) -> Watch:
        """What the tape depends on. Code that it calls in Python on every run reads its own variables afresh."""
        if not self._postponed:
            return self._watch
        watch = Watch(skipped=frozenset(call.code for call in self._postponed if call.code))
        for add in self._watched:
            add(watch)
        return watch

    def guard(self, add: Callable[[Watch], Any]) -> None:
        """Has `add` tell a watch of something that the call depends on."""
        if self.obstacle is None and self._is_watching:
            self._watched.append(add)
            with modes.unobserved():
                add(self._watch)

    def refuse(self, obstacle: str, may_settle: bool = False) -> None:
        if self.obstacle is None:
            self.obstacle, self.may_settle = obstacle, may_settle
            if self._postponed:
                self._catch_up()

    def refuse_read(self) -> None:
        self.refuse(f"it reads a tensor's value in Python at {place()}")

    def before_each_run(self, read_settings: Callable[[], bool]) -> None:
        """Calls `read_settings` now, and before each run of the tape. It says whether it found a change."""
        with modes.unobserved():
            has_changed = read_settings()
        if read_settings not in self.trace.prologue:
            self.trace.prologue.append(read_settings)
        elif has_changed:
            self.refuse("it changes an optimiser's settings between or after its steps", may_settle=True)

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
        self.ran_backward = self.ran_backward or torch._C._current_graph_task_id() != -1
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
            self._check_generators()
        if self.obstacle is not None:
            return op(*args, **kwargs)

        result = op(*args, **kwargs)
        if schema.is_random:
            self._journal.after_draw(operations.generator_in(args, kwargs))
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
        if node.op is _READ_SCALAR and node.operands[0].buffer in self._validations and results[0]:
            # torch.distributions raises unless this is true. So will the tape.
            args = node.operands[0], "a distribution got a parameter or value outside its domain"
            self.trace.nodes.append(Node(primitives.require, args, {}, node.place, node.operands, []))
            return
        for each in results:
            if each is not None and not isinstance(each, Tensor):
                return self.refuse_read()
        if operations.shape_depends_on_data(node):
            return self.refuse(f"the shape of {node.name} at {node.place} depends on data")
        result_views = [None if each is None else self._result_view(node, views, each) for each in results]
        if any(result_views):
            node.results = result_views
        if node.op is _ALL_TRUE:
            self._validations.add(self._view(results[0]).buffer)
        self.trace.nodes.append(node)

    def _result_view(self, node: Node, operands: dict[int, View], tensor: Tensor) -> View:
        view = operands.get(id(tensor))
        if view and view.shape != tensor.shape:
            self.refuse(f"{node.name} at {node.place} resizes a tensor")
        return view or self._buffers.view(tensor) or self._buffers.add_temporary(tensor, node.place)

    def _view(self, tensor: Tensor) -> View:
        view = self._buffers.view(tensor)
        is_new = view is None
        if view is None:
            view = self._buffers.add_external(tensor)
            if tensor.grad_fn is not None:
                self.refuse(f"a tensor used at {place()} belongs to an autograd graph from outside the call")
        if view.buffer in self._buffers.origins:
            return view
        if type(tensor) is nn.Parameter and id(tensor) not in self._parameters:  # it may share memory with another
            self._parameters[id(tensor)] = tensor
            is_new = True
        if is_new:
            self.guard(lambda watch: watch.guard_tensor(tensor))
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
        self.written.append(tensor)
        self._journal.before_write(tensor)

    def _check_kinds(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if self.obstacle is None and (obstacle := operations.obstacle_in(tensor, self.device)):
                self.refuse(obstacle, may_settle=nn.parameter.is_lazy(tensor))

    def _check_generators(self) -> None:
        if self._journal.generator_was_reset():
            self.refuse("it seeds or resets a torch generator")

    def _check_result(self) -> None:
        for leaf in pytree.tree_leaves(self.result):
            if not isinstance(leaf, Tensor):
                if not isinstance(leaf, PLAIN):
                    kind = type(leaf).__name__
                    self.refuse(f"it returns a {kind}: return tensors, alone or in tuples, lists or dicts")
                continue
            self._check_kinds([leaf])
            is_trainable = isinstance(leaf, nn.Parameter) and leaf.requires_grad and torch.is_grad_enabled()
            if (leaf.grad_fn or is_trainable) and not self.ran_backward:
                self.refuse("it returns a tensor that needs gradients: call it under torch.no_grad()")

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
            with torch.autograd._unsafe_preserve_version_counter(leaves):
                outputs = Tape(self.trace).run(())
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.grad = grad
            if self.trace.outputs is not None:
                self.result = outputs
