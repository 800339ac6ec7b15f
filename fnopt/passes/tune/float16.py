"""Converting a model to float16 for a GPU. Its interface stays, and so do the nodes whose numbers would not fit."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.calibration import Calibration
from fnopt.passes.tune.editor import FLOAT, Editor, array_of, graphs_of, hand_over_name, is_constant, nodes_of
from fnopt.passes.tune.forms.base import fits_float16, lazily_as_float16
from fnopt.passes.tune.probe import TAP, Tap
from fnopt.passes.tune.running import Runner
from fnopt.passes.tune.trials import try_model
from fnopt.passes.tune.values import describe_values

_HALF = ir.DataType.FLOAT16
_LARGEST, _SMALLEST = 65504 / 4, 1e-3
"""A tensor's largest magnitude must lie between these: other inputs may be larger, and the rest of it is smaller."""
_HEAVY = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Attention", "Einsum", "LSTM", "GRU")
_INTEGER_RESULTS = ("Shape", "Size", "ArgMax", "ArgMin", "MaxPool", "TopK", "IsNaN")
_EXACTING = ("Range", "CumSum", "Floor", "Ceil", "Round", "Mod", "Sin", "Cos", "DFT", "STFT", "Det", "GridSample")
"""These count, or take positions or phases, for which three digits are too few."""


def to_float16(model: ir.Model, context: fnopt.PassContext) -> ir.Model:
    """Convert all that fits. If that breaks the budget, convert only the heavy layers, and else nothing."""
    assert context.quality is not None
    types = {value: facts.dtype for value, facts in describe_values(model).items() if facts.dtype is not None}
    floats = {value for value, dtype in types.items() if dtype == FLOAT}
    with contextlib.closing(Calibration(model, (), (), context)) as calibration:
        peaks = _peaks(model, types, calibration, context)
        nodes = [node for node in nodes_of(model.graph) if not floats.isdisjoint((*node.inputs, *node.outputs))]
        opset, counting = model.opset_imports[""], _counting_nodes(nodes, floats)
        movable = [node for node in nodes if node not in counting and node.name not in context.control_rets]
        # An input of an unknown type may be a float32 too, which would not be cast.
        typed = [node for node in movable if all(value in types for value in filter(None, node.inputs))]
        if not (fitting := [node for node in typed if _fits(node, floats, peaks, opset)]):
            context.notes.append("No float32 node of this model fits float16, so tune did only exact work.")
            return model
        for chosen in filter(None, (fitting, [node for node in fitting if node.op_type in _HEAVY])):
            candidate = _converted(model, chosen, floats, context.control_rets)
            with contextlib.suppress(fnopt.RunError, fnopt.CompileError):
                is_within = try_model(candidate, calibration, context, "Trying float16").worst <= 1
                if is_within and context.quality.accepts(candidate):
                    _report(nodes, set(chosen), peaks, context)
                    return candidate
    context.notes.append("No conversion to float16 kept the quality budget, so tune did only exact work.")
    return model


def _peaks(
    model: ir.Model, types: Mapping[ir.Value, ir.DataType], calibration: Calibration, context: fnopt.PassContext
) -> dict[ir.Value, float]:
    """Return the largest magnitude that each tensor has on the samples. Each graph reports all of its own at once."""
    editor, watched, peaks = Editor(model), list[list[ir.Value]](), dict[ir.Value, float]()
    for graph in graphs_of(model.graph):
        own = *graph.inputs, *(value for node in graph for value in node.outputs)
        values = [value for value in own if types.get(value) == FLOAT]
        # The tap must pass one of the outputs on, or it would be dropped as unused.
        carrier = next((each for each in graph.outputs if each.producer() and each in types), None)
        if carrier is not None:
            editor.move_to_end(graph)
            largest = [editor.add("ReduceMax", editor.add("Abs", editor.value(each)), keepdims=0) for each in values]
            tapped = editor.add(TAP, editor.value(carrier), *largest, place=len(watched))
            hand_over_name(editor.value(carrier), tapped)
            watched.append(values)

    def note(place: int, _: Any, *largest: np.ndarray) -> None:
        for value, peak in zip(watched[place], largest, strict=True):
            peaks[value] = max(peaks.get(value, 0), float(np.nan_to_num(peak, nan=np.inf)))

    runner = Runner(editor.model, context, Tap(note))
    for index in range(count := len(calibration.sizes)):
        context.progress("Measuring ranges", index, count)
        runner.run(calibration.sample(index))
    return peaks


def _counting_nodes(nodes: list[ir.Node], floats: Collection[ir.Value]) -> set[ir.Node]:
    """Return the nodes that need all their digits, with the light nodes that compute their operands."""
    found: set[ir.Node] = set()
    pending = [node for node in nodes if node.op_type in (*_EXACTING, "Cast", "Resize", "NonMaxSuppression")]
    while pending:
        if (node := pending.pop()) not in found and node.op_type not in _HEAVY:
            found.update([node] if node.op_type != "Resize" else [])
            operands = node.inputs[1:] if node.op_type == "Resize" else node.inputs
            pending += (source for value in operands if value in floats and value and (source := value.producer()))
    return found


def _fits(node: ir.Node, floats: Collection[ir.Value], peaks: Mapping[ir.Value, float], opset: int) -> bool:
    places = None if node.domain else _half_places(node.op_type, opset)
    if not places or any(
        each.type in (ir.AttributeType.GRAPH, ir.AttributeType.TENSOR) for each in node.attributes.values()
    ):
        return False
    inputs, outputs = _half_inputs(node, floats, opset), [value for value in node.outputs if value in floats]
    are_free = all(
        places[1][min(place, len(places[1]) - 1)] for place, each in enumerate(node.outputs) if each in floats
    )
    return (
        bool(inputs)
        and are_free
        and all(_is_in_range(value, peaks) for value in (*inputs.values(), *outputs))
        and all(value in floats or not value.name or node.op_type in _INTEGER_RESULTS for value in node.outputs)
    )


def _is_in_range(value: ir.Value, peaks: Mapping[ir.Value, float]) -> bool:
    if is_constant(value):
        array = array_of(value)
        return fits_float16(array) or not array.any()
    return _SMALLEST <= peaks.get(value, np.inf) <= _LARGEST or peaks.get(value) == 0


@functools.cache
def _half_places(op: str, opset: int) -> tuple[list[bool], list[bool]] | None:
    """Tell for each of an operator's inputs and outputs whether it is of the first type that may be float16."""
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    first = next((each.type_str for each in schema.inputs if "tensor(float16)" in each.types), None)
    inputs, outputs = ([each.type_str == first for each in formals] for formals in (schema.inputs, schema.outputs))
    if op in ("BatchNormalization", "RMSNormalization", "Attention", "Pow"):  # Runtimes want their types all alike.
        inputs, outputs = (
            ["tensor(float16)" in each.types for each in part] for part in (schema.inputs, schema.outputs)
        )
    return (inputs, outputs) if first else None


def _half_inputs(node: ir.Node, floats: Collection[ir.Value], opset: int) -> dict[int, ir.Value]:
    places, _ = _half_places(node.op_type, opset) or ([False], [])
    numbered = ((place, value) for place, value in enumerate(node.inputs) if value is not None and value in floats)
    return {place: value for place, value in numbered if places[min(place, len(places) - 1)]}


def _converted(
    model: ir.Model, chosen: Collection[ir.Node], floats: Collection[ir.Value], control_nodes: Collection[str]
) -> ir.Model:
    editor, halves = Editor(model), dict[ir.Value, ir.Value]()
    for node in chosen:
        copy = editor.node(node)
        for place, value in _half_inputs(node, floats, editor.opset).items():
            if value not in halves and is_constant(value):
                halves[value] = editor.constant(lazily_as_float16(value))
            elif value not in halves:
                editor.move_after(editor.value(value))
                halves[value] = editor.add("Cast", editor.value(value), to=_HALF)
            copy.replace_input_with(place, halves[value])
        for output in (value for value in node.outputs if value in floats):
            editor.move_after(half := editor.value(output))
            editor.replace(output, editor.add("Cast", half, to=FLOAT))
            half.type, halves[output] = ir.TensorType(_HALF), half
    return editor.finish(control_nodes)


def _report(
    nodes: list[ir.Node], converted: Collection[ir.Node], peaks: Mapping[ir.Value, float], context: fnopt.PassContext
) -> None:
    context.notes.append(
        f"{len(converted)} of {len(nodes)} nodes compute in float16. The model is for a GPU: most CPUs run it slower."
    )
    for node in nodes:
        peak = max((peaks.get(value, 0) for value in (*node.inputs, *node.outputs) if value), default=0)
        row = {
            "layer": node.name or "",
            "operator": node.op_type,
            "form": "float16" if node in converted else "float32",
        }
        context.details.append({**row, "largest value": f"{peak:.3g}"})
