"""Changing a batch that an exporter has fixed. docs/edits.md describes it.

The batch is followed from the inputs through every node. Sizes that the graph computes keep their old values, and the
few nodes that apply a size to a tensor with the batch are mended.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import onnx_ir as ir

from fnopt.edits.analysis import analyze
from fnopt.edits.batch import layers, layout  # noqa: F401 (they fill the table)
from fnopt.edits.batch.follower import Batch, Follower, ObstacleError, Place
from fnopt.edits.cuts import remove_unneeded
from fnopt.edits.misfits import require_runnable
from fnopt.edits.opset.functions import remove_uncalled
from fnopt.edits.outputs import describe_outputs, forget_shapes
from fnopt.errors import UsageError
from fnopt.graph.analysis import working_graph
from fnopt.graph.to_ir import to_ir


def change_batch(model: ir.Model, batch: Batch, control_rets: Collection[str], notes: list[str]) -> list[Place | None]:
    """Edit `model` in place, and return where each output has the batch. Raise UsageError if a node prevents it."""
    axes = {value.name: axis for value, axis in batch.axes.items()}
    if model.functions:
        model.graph = to_ir(working_graph(model, "rewrite", control_nodes=control_rets))
        remove_uncalled(model)
    remove_unneeded(model, control_rets)
    inputs = {value: axes[value.name] for value in model.graph.inputs if value.name in axes}
    follower = Follower(model, analyze(model, control_rets), dataclasses.replace(batch, axes=inputs))
    try:
        places = follower.run()
    except ObstacleError as error:
        raise UsageError(
            f"the batch cannot change from {batch.old} to {batch.new}: {error}. If the axis is no batch, "
            "give it a name such as length, and then only its size changes"
        ) from None
    remove_unneeded(model, control_rets)
    forget_shapes(model)
    for value, axis in inputs.items():
        assert value.shape is not None
        value.shape = value.shape.copy()
        value.shape[axis] = batch.new
    analysis = analyze(model, control_rets)
    require_runnable(analysis, notes)
    describe_outputs(analysis, model.graph.outputs, with_names=True)
    shared = [value.name for value in model.graph.inputs if value not in inputs and not value.is_initializer()]
    notes += [
        f"All the rows of the batch share the input {name!r}, whose shape has not changed." for name in shared[:1]
    ]
    return places
