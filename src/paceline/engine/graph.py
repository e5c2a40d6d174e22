"""A trace as a CUDA graph: its operations are issued once through PyTorch, and from then on launched as one."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from paceline.engine.internals import DisableAutocast
from paceline.engine.program import Buffer, View
from paceline.engine.runner import Runner, output_buffers, tensor_on
from paceline.engine.schema import map_call
from paceline.engine.trace import Node, Trace


class Graph(Runner):
    """It is made from the trace, not from the function, so that no Python code or autograd runs in the capture."""

    def __init__(self, trace: Trace, device: torch.device) -> None:
        self._nodes, self._device = trace.nodes, device
        self.operations = Counter(node.name for node in trace.nodes)
        for buffer in output_buffers(trace):
            if buffer.storage is None:
                buffer.storage = self._allocate(buffer)
        self._temporaries: dict[Buffer, torch.UntypedStorage] = {}
        self._last_use = {view.buffer: node for node in trace.nodes for view in _views_of(node)}
        super().__init__(trace, [as_one_launch(self._issue, device)])

    def _issue(self) -> None:
        for node in self._nodes:
            args, kwargs = map_call(View, self._tensor, node.args, node.kwargs)
            with torch.set_grad_enabled(node.grad_enabled), DisableAutocast():
                results = node.op(*args, **kwargs)
            results = [results] if isinstance(results, Tensor) else results or ()
            for view, result in zip(node.results, results, strict=False):
                if view and view not in node.written:
                    self._keep(result, view)
            for view in _views_of(node):
                if self._last_use[view.buffer] is node:
                    self._temporaries.pop(view.buffer, None)

    def _keep(self, result: Tensor, view: View) -> None:
        is_new = view.buffer.storage is None and view.buffer not in self._temporaries
        if is_new and View.of(result, view.buffer).geometry == view.geometry:
            self._temporaries[view.buffer] = result.untyped_storage()
        else:
            self._tensor(view).copy_(result)

    def _tensor(self, view: View) -> Tensor:
        buffer = view.buffer
        if buffer.storage is None and buffer not in self._temporaries:
            self._temporaries[buffer] = self._allocate(buffer)
        return tensor_on(self._temporaries[buffer] if buffer.storage is None else buffer.storage, view)

    def _allocate(self, buffer: Buffer) -> torch.UntypedStorage:
        return torch.empty(buffer.nbytes, dtype=torch.uint8, device=self._device).untyped_storage()


def _views_of(node: Node) -> list[View]:
    return [*node.operands, *filter(None, node.results)]


def as_one_launch(issue: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """A device without graphs gets the operations one by one. The recording has warmed CUDA's libraries up."""
    if device.type != "cuda":
        return issue
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        issue()
    return graph.replay
