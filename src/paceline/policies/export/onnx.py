"""A policy as one ONNX file: its `act`, traced, with only what the action depends on."""

import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from paceline import archive
from paceline.errors import MissingExtraError
from paceline.policies.export import checking
from paceline.policies.export.tracing import EPISODE_START, MASK, NEXT, STATE, FlatPolicy, trace
from paceline.policies.policy import Policy
from paceline.spaces import bounds_of
from paceline.version import __version__

FORMAT_VERSION = 1


def export(policy: Policy, path: Path, deterministic: bool) -> dict[str, Any]:
    """Writes the file, and gives the description of its inputs and outputs that it holds as metadata."""
    try:
        from onnxscript import ir, optimizer
    except ImportError as error:
        raise MissingExtraError("Exporting to ONNX", "onnx") from error

    flat = FlatPolicy(policy, deterministic)
    model = trace(flat)
    _keep_what_acts(model.graph, flat.action_leaves)
    optimizer.remove_unused_nodes(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape(["batch", *value.shape[1:]])
    _forget_sources(model.graph)
    description = _describe(model.graph, flat)
    model.producer_name, model.producer_version = "paceline", __version__
    model.metadata_props["paceline"] = json.dumps(description, allow_nan=False)
    content = ir.to_proto(model).SerializeToString()
    if deterministic:
        _check(flat, content)
    with archive.atomic_writer(path) as stream:
        stream.write(content)
    return description


def _check(flat: FlatPolicy, content: bytes) -> None:
    try:
        import onnxruntime

        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:  # another runtime may still run it
        cause = MissingExtraError("Checking it", "onnx") if isinstance(error, ImportError) else error
        return warnings.warn(f"The file is unchecked. {cause}", stacklevel=1)
    feed = {name: np.zeros((checking.ROWS, *shape), dtype) for name, (shape, dtype) in flat.input_kinds.items()}

    def exported(parts: list[np.ndarray], masks: Any) -> list[np.ndarray]:
        feed.update(zip(flat.observation_leaves, parts, strict=True), **{MASK: masks})
        results = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        found = {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}
        feed.update({name.removeprefix(NEXT): part for name, part in found.items()})
        return [found[name] for name in flat.action_leaves]

    checking.check(flat.policy, exported, "ONNX model")


def _keep_what_acts(graph: Any, actions: Iterable[str]) -> None:
    """Drops the inputs that no action depends on, now or through the state, and the state that goes with them."""
    outputs = {value.name: value for value in graph.outputs}
    kept, needed, sizers = set(actions), set(), []
    pending = [outputs[name] for name in kept]
    while pending:
        if (value := pending.pop()) is not None and value not in needed:
            needed.add(value)
            if (node := value.producer()) and _reads_batch_size(node):
                sizers.append(node)
            elif node:
                pending += _read_by(node)
            elif value.name.startswith(STATE) and value.is_graph_input():
                kept.add(NEXT + value.name)
                pending.append(outputs[NEXT + value.name])
    inputs = [value for value in graph.inputs if value in needed] or [graph.inputs[0]]
    for node in sizers:  # any input tells the size, so none stays only for that
        node.replace_input_with(0, inputs[0])
    for value in [*graph.outputs]:
        if value.name not in kept:
            graph.outputs.remove(value)
    for value in [*graph.inputs]:
        if value not in inputs:
            graph.inputs.remove(value)


def _reads_batch_size(node: Any) -> bool:
    if node.op_type != "Shape" or not node.inputs[0].is_graph_input():
        return False
    return (node.attributes.get_int("start", 0), node.attributes.get_int("end")) == (0, 1)


def _read_by(node: Any) -> Iterator[Any]:
    from onnxscript import ir

    yield from node.inputs
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:  # a branch may read anything around it
            for inner in attribute.value:
                yield from _read_by(inner)


def _forget_sources(graph: Any) -> None:
    """PyTorch notes stack traces, with the paths of the user's files."""
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        for part in (node, *filter(None, node.inputs), *node.outputs):
            part.metadata_props.clear()


def _describe(graph: Any, flat: FlatPolicy) -> dict[str, Any]:
    leaves = flat.observation_leaves | flat.action_leaves
    meanings = {EPISODE_START: "true at an episode's first step", MASK: "true where the choice is legal"}

    def entry(value: Any) -> dict[str, Any]:
        name = value.name
        basics = {"name": name, "dtype": value.dtype.numpy().name, "shape": ["batch", *map(int, value.shape[1:])]}
        if name in leaves:
            return basics | _range_of(leaves[name])
        if name.startswith(STATE):
            return basics | {"meaning": f"zeros, then the last step's {NEXT}{name}"}
        return basics | {"meaning": meanings.get(name, f"the next step's {name.removeprefix(NEXT)}")}

    return {
        "format_version": FORMAT_VERSION,
        "policy": type(flat.policy).__name__,
        "deterministic": flat.deterministic,
        "inputs": [entry(value) for value in graph.inputs],
        "outputs": [entry(value) for value in graph.outputs],
    }


def _range_of(leaf: Any) -> dict[str, Any]:
    low, high = bounds_of(leaf)
    return {"space": type(leaf).__name__, "low": _plain(low), "high": _plain(high)}


def _plain(bound: Any) -> Any:
    """One number if they are all alike. JSON has no infinity, so that is null."""
    array = np.asarray(bound)
    array = array.ravel()[0] if array.size and (array == array.ravel()[0]).all() else array
    return np.where(np.isfinite(array), np.asarray(array).astype(object), np.asarray(None)).tolist()
