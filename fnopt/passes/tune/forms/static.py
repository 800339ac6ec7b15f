"""Convolutions in int8 on grids that calibration fixes, and the nodes between them, which then need no floats."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.balancing import Balance
from fnopt.passes.tune.editor import Editor, attributes_of, is_constant
from fnopt.passes.tune.forms.base import Evidence, Form
from fnopt.passes.tune.forms.dynamic import IntegerWeights
from fnopt.passes.tune.layers import Group, Layer, after_bounds, only_reader
from fnopt.passes.tune.rounding import Precision
from fnopt.passes.tune.statistics import Grid

Grids = Mapping[ir.Value, Grid | None]

_REGRIDDING = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "GlobalAveragePool")
"""ONNX Runtime has an integer version of each, whose output has a grid of its own."""
_LARGEST_BIAS = 2**27


def links_before(values: Collection[ir.Value]) -> dict[ir.Node, ir.Value]:
    """Return the nodes that lead up to these values and could work on integers, each with its output."""
    links: dict[ir.Node, ir.Value] = {}
    pending = list(values)
    while pending:
        node = (value := pending.pop()).producer()
        if node is not None and node.inputs and (first := node.inputs[0]) and after_bounds(first) is value:
            node = first.producer()
        if node is not None and node not in links and (operands := _integer_operands(node)):
            links[node] = value
            pending += operands
    return links


def _integer_operands(node: ir.Node) -> Sequence[ir.Value]:
    """Return the inputs that an integer version of the node takes as integers, or none if it has no such version."""
    if node.domain or len(node.outputs) > 1:
        return ()
    if node.op_type in _REGRIDDING:
        return () if any(map(is_constant, node.inputs)) else list(filter(None, node.inputs))
    attributes = attributes_of(node)
    # A crop may reach beyond its input, where it writes a number that is not on the grid.
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    only_chooses = node.op_type == "MaxPool" or (
        node.op_type == "Resize" and attributes.get("mode", "nearest") == "nearest" and not crops
    )
    is_plain = only_chooses and after_bounds(node.outputs[0]) is node.outputs[0]
    return list(filter(None, node.inputs[:1])) if is_plain else ()


def write_link(editor: Editor, node: ir.Node, output: ir.Value, grid: Grid | None) -> None:
    """Move a node between integer convolutions to integers too, if all its operands are there already."""
    operands = [editor.shared.get((editor.graph, editor.value(value))) for value in _integer_operands(node)]
    if grid is None or not all(operands):
        return
    attributes, given = attributes_of(node), [each for q, own in operands for each in (q, own.scale, own.zero_point)]  # type: ignore[misc]
    if node.op_type not in _REGRIDDING:
        integers, grid = editor.add(node.op_type, given[0], *editor.node(node).inputs[1:], **attributes), operands[0][1]  # type: ignore[index]
    elif node.op_type == "Concat":
        integers = editor.add("com.microsoft.QLinearConcat", grid.scale, grid.zero_point, *given, **attributes)
    else:
        integers = editor.add(f"com.microsoft.QLinear{node.op_type}", *given, grid.scale, grid.zero_point, **attributes)
    editor.replace(output, _as_floats(editor, integers, grid))


def _as_floats(editor: Editor, integers: ir.Value, grid: Grid) -> ir.Value:
    """If only integer nodes read the result, this node goes unused, and is removed in the end."""
    floats = editor.add("DequantizeLinear", integers, grid.scale, grid.zero_point)
    editor.shared[editor.graph, floats] = integers, grid
    return floats


class IntegerConvolution(Form):
    name = "int8, fixed ranges"
    computes_in_integers = True

    def __init__(self, group: Group, evidence: Evidence, grids: Grids, *, is_portable: bool) -> None:
        """Each input and output of the group's layers must have a grid."""
        super().__init__(group)
        own = (value for layer in group.layers for value in (layer.input, layer.output))
        self._grids = {value: grid for value in own if (grid := grids[value])}
        ones, (weight,), first = np.ones(group.depth, np.float32), group.weights, group.layers[0]
        # Depthwise kernels widen their operands and never clamp. An odd count of channels pairs them differently.
        is_depthwise = weight.shape[1] == 1 and all(
            attributes_of(layer.node).get("group") == weight.width > 1 for layer in group.layers
        )
        if is_depthwise or not is_portable:
            precision = Precision(8)
        else:
            precision = Precision(7) if weight.shape[1] % 2 else Precision(8, keeps_pairs_small=True)
        # The bias is counted in steps of the input times steps of the weights, which must not be too many for 32 bits.
        biases = [
            np.abs(layer.bias) / self._grids[layer.input].scale for layer in group.layers if layer.bias is not None
        ]
        least_scales = np.max(biases, axis=0) / _LARGEST_BIAS if biases else None
        self._weights = IntegerWeights(group, evidence, Balance(ones - 1, ones), precision, least_scales)
        integers = self._weights.rounded.integers.T.reshape(weight.width, *weight.shape[2:], -1)
        self._kernel, self._scales = np.moveaxis(integers, -1, 1), self._weights.rounded.scales[0]
        gain = float(np.square(evidence.some_weights).mean(axis=1).sum())
        self.error = self._weights.error + self._grids[first.input].error * gain + self._grids[first.output].error
        if (reader := only_reader(first.output)) and (merged := grids.get(after_bounds(reader.outputs[0]))):
            self.error += merged.error * (reader.op_type == "Add")  # A residual sum is rounded once more.
        self.nbytes = group.width * (group.depth + 8)

    def write_layer(self, editor: Editor, layer: Layer, data: ir.Value) -> ir.Value:
        if (key := (editor.graph, data)) not in editor.shared:
            grid = self._grids[layer.input]
            editor.shared[key] = editor.add("QuantizeLinear", data, grid.scale, grid.zero_point), grid
        (integers, grid), result = editor.shared[key], self._grids[layer.output]
        steps = self._weights.bias(layer).astype(float) / self._scales / grid.scale
        bias = np.rint(steps).clip(-2 * _LARGEST_BIAS, 2 * _LARGEST_BIAS).astype(np.int32)
        operands = integers, grid.scale, grid.zero_point, self._kernel, self._scales, np.int8(0)
        output = editor.add(
            "QLinearConv", *operands, result.scale, result.zero_point, bias, **attributes_of(layer.node)
        )
        return _as_floats(editor, output, result)
