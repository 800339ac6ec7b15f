"""Handing a model to an optimizer that knows nothing of control nodes or of weights on disk, and taking it back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from fnopt.edits.analysis import analyze
from fnopt.edits.outputs import describe_outputs
from fnopt.errors import PassError
from fnopt.model.load import load
from fnopt.model.memory import collection_paused
from fnopt.model.packing import pack, to_proto
from fnopt.model.walk import Contents
from fnopt.model.weights import Weight


def call_with_ir(optimize: Callable[[ir.Model], Any], model: ir.Model) -> ir.Model:
    result = optimize(model)
    if isinstance(result, ir.passes.PassResult):
        result = result.model
    if not isinstance(result, ir.Model | None):
        raise PassError(f"its optimizer returned a {type(result).__name__}, not an onnx_ir.Model or None")
    return model if result is None else result


def call_with_proto(optimize: Callable[[onnx.ModelProto], Any], model: ir.Model) -> ir.Model:
    with collection_paused():
        proto = to_proto(pack(model))
    result = optimize(proto)
    if not isinstance(result, onnx.ModelProto | None):
        raise PassError(f"its optimizer returned a {type(result).__name__}, not an onnx.ModelProto or None")
    with collection_paused():
        optimized = load(proto if result is None else result).to_model()
        _point_at_unchanged_weights(optimized, model)
    return optimized


def shielding_control_nodes(model: ir.Model, names: Sequence[str], optimize: Callable[[], ir.Model]) -> ir.Model:
    """Call `optimize` with the control nodes' results as extra outputs, so that it must keep those nodes."""
    if not names:
        return optimize()
    graph = model.graph
    results = {node.name: [value for value in node.outputs if value.name] for node in graph if node.name in names}
    result_names = {node: [value.name for value in values] for node, values in results.items()}
    extra = [value for values in results.values() for value in values if not value.is_graph_output()]
    count = len(graph.outputs)
    graph.outputs.extend(extra)
    describe_outputs(analysis := analyze(model), extra, with_names=False)
    for value in extra:
        if value.type is None and (dtype := analysis.working.values[value].dtype):
            value.dtype = dtype
    optimized = optimize()
    producers = {value.name: value.producer() for value in optimized.graph.outputs}
    del optimized.graph.outputs[count:]
    for name, outputs in result_names.items():
        if outputs and (node := producers.get(outputs[0])) is not None:
            node.name = name
    return optimized


def _point_at_unchanged_weights(optimized: ir.Model, source: ir.Model) -> None:
    """Replace unchanged copies of weights by the originals, so that the cache does not store them."""
    originals = {value.name: value.const_value for value in Contents(source).initializers}
    for value in Contents(optimized).initializers:
        old, new = originals.get(value.name), value.const_value
        if isinstance(old, Weight) and isinstance(new, Weight) and _are_equal(old, new):
            new.data = old.data


def _are_equal(first: Weight, second: Weight) -> bool:
    return (first.dtype, first.dims) == (second.dtype, second.dims) and first.tobytes() == second.tobytes()
