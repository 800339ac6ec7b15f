"""The model that a changed batch is verified against: the original, run once for each row."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from fnopt.edits.batch import change_batch
from fnopt.edits.batch.follower import Batch

_COPIES = 3
_FIRST_WITH_SLICE_INPUTS = 10


def row_by_row(model: ir.Model, batch: Batch, control_rets: Collection[str]) -> tuple[ir.Model, ir.Model]:
    """Return a model with a copy of `model` for each of a few batches, and `model` changed to take them at once."""
    reference, count = model.clone(), _COPIES if batch.old == 1 else 2
    axes = {value.name: axis for value, axis in batch.axes.items()}
    places = change_batch(model, dataclasses.replace(batch, new=batch.old * count), control_rets, [])
    source, opset = reference.graph, reference.opset_imports.get("", 0)
    inputs = [ir.Value(name=v.name, type=v.type, shape=v.shape, const_value=v.const_value) for v in model.graph.inputs]
    shared = {value.name: value for value in inputs}
    for value in source.initializers.values():
        shared.setdefault(value.name, ir.Value(name=value.name, const_value=value.const_value))
    nodes, results = list[ir.Node](), list[list[ir.Value]]()
    for number in range(count):
        own = dict(shared)
        for name, axis in axes.items():
            nodes += _rows(shared[name], axis, number * batch.old, batch.old, opset)
            own[name] = nodes[-1].outputs[0]
        results.append(_copy(source, own, f"row {number}/", nodes))
    outputs = [ir.Value(name=value.name, type=value.type) for value in model.graph.outputs]
    for output, place, parts in zip(outputs, places, zip(*results, strict=True), strict=True):
        if place is None:
            nodes.append(ir.node("Identity", parts[:1], outputs=[output]))
        else:
            nodes.append(ir.node("Concat", parts, {"axis": place.axis}, outputs=[output]))
    weights = [value for value in shared.values() if value.const_value is not None]
    reference.graph = ir.Graph(
        inputs, outputs, nodes=nodes, initializers=weights, opset_imports=source.opset_imports, name=source.name
    )
    reference.ir_version = model.ir_version
    return reference, model


def _copy(graph: ir.Graph, given: dict[str | None, ir.Value], prefix: str, nodes: list[ir.Node]) -> list[ir.Value]:
    """Append a copy of the graph's nodes, which reads the `given` inputs and weights, and return its results."""
    copy = graph.clone()
    sources = {value: given[value.name] for value in (*copy.inputs, *copy.initializers.values())}
    results = [sources.get(value, value) for value in copy.outputs]
    copy.outputs.clear()
    ir.convenience.replace_all_uses_with(list(sources), list(sources.values()))
    for node in copy.all_nodes():
        node.name = node.name and prefix + node.name
        for value in node.outputs:
            value.name = value.name and prefix + value.name
    nodes += (own := list(copy))
    copy.remove(own)
    return results


def _rows(value: ir.Value, axis: int, start: int, count: int, opset: int) -> list[ir.Node]:
    name, bounds = f"rows from {start}/{value.name}", {"starts": [start], "ends": [start + count], "axes": [axis]}
    if opset < _FIRST_WITH_SLICE_INPUTS:
        return [ir.node("Slice", [value], bounds, outputs=[ir.Value(name=name)])]
    tensors = {f"{name}/{key}": ir.tensor(np.array(items, np.int64)) for key, items in bounds.items()}
    nodes = [ir.node("Constant", [], {"value": each}, outputs=[ir.Value(name=key)]) for key, each in tensors.items()]
    return [*nodes, ir.node("Slice", [value, *(node.outputs[0] for node in nodes)], outputs=[ir.Value(name=name)])]
