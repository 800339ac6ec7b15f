"""Rescaling the channels between convolutions, so that one grid suits them all. In floats, no result changes."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

import fnopt
from fnopt.passes.tune.balancing import floored
from fnopt.passes.tune.editor import FLOAT, Editor, array_of, attributes_of, is_constant, nodes_of
from fnopt.passes.tune.layers import Group, Layer
from fnopt.passes.tune.probe import Probe

_PASSING_SCALES_ON = ("Relu", "LeakyRelu", "Add", "MaxPool", "AveragePool")
"""If each operand's channels are scaled by positive numbers, the result's are scaled by the same."""
_MOST_SAMPLES = 8
_STRENGTH = 0.6
_MOST_FACTOR = 30


@dataclass(eq=False)
class _Region:
    """Tensors that must share one scale for each channel. Only convolutions write into it."""

    values: list[ir.Value]
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    exits: list[tuple[ir.Node, int]] = field(default_factory=list)
    """The other readers, before which the scale is undone."""

    @property
    def rounded(self) -> list[ir.Value]:
        """The tensors that integer convolutions put on a grid."""
        return [*(layer.output for layer in self.writers), *(layer.input for layer in self.readers)]


def equalize(model: ir.Model, groups: Sequence[Group], context: fnopt.PassContext) -> ir.Model | None:
    """Return a copy with the same results, or None if the model has no such channels."""
    lone = [group.layers[0] for group in groups if group.kind == "convolution" and len(group.layers) == 1]
    regions = _regions({layer.node: layer for layer in lone}, set(nodes_of(model.graph)), context.control_rets)
    if not regions:
        return None
    extents = _extents(model, [value for region in regions for value in region.rounded], context)
    editor, by_output, by_input = Editor(model), dict[Layer, np.ndarray](), dict[Layer, np.ndarray]()
    for region in regions:
        if (scales := _scales(region, extents)) is not None:
            by_output |= dict.fromkeys(region.writers, 1 / scales)
            by_input |= dict.fromkeys(region.readers, scales)
            for node, index in region.exits:
                editor.move_before(node)
                factors = scales.reshape(-1, *[1] * (len(region.writers[0].weight.shape) - 2))
                editor.node(node).replace_input_with(
                    index, editor.add("Mul", editor.value(node.inputs[index]), factors)
                )
    for layer in (layer for layer in lone if layer in by_output or layer in by_input):
        compute = functools.partial(_scaled_kernel, layer, by_output.get(layer), by_input.get(layer))
        copy = editor.node(layer.node)
        copy.replace_input_with(1, editor.constant(ir.LazyTensor(compute, FLOAT, ir.Shape(layer.weight.shape))))
        if layer.bias is not None and layer in by_output:
            copy.replace_input_with(2, editor.constant(layer.bias * by_output[layer]))
    return editor.finish(context.control_rets)


def _regions(layers: dict[ir.Node, Layer], editable: set[ir.Node], control_nodes: Collection[str]) -> list[_Region]:
    regions, seen = [], set[ir.Value]()
    for start in (node.outputs[0] for node in layers if node.outputs[0] not in seen):
        region, is_closed = _Region([start]), True
        seen.add(start)
        for value in region.values:
            producer, neighbours = value.producer(), list[ir.Value | None]()
            is_closed &= not value.is_graph_output()
            if producer in layers:
                region.writers.append(layers[producer])
            elif producer is not None and _passes_scales_on(producer, control_nodes):
                neighbours += producer.inputs
            else:
                is_closed = False
            for reader, index in value.uses():
                is_closed &= reader in editable
                if reader in layers:
                    region.readers.append(layers[reader])
                elif _passes_scales_on(reader, control_nodes):
                    neighbours += reader.outputs
                else:
                    region.exits.append((reader, index))
            region.values += (each for each in dict.fromkeys(neighbours) if each is not None and each not in seen)
            seen.update(filter(None, neighbours))
        # An exit costs a pass over the tensor, which pays only at the end of a chain of residual blocks.
        is_cheap = len(region.exits) < len(region.readers)
        # Broadcasting lines the channels up only if the tensors have as many of them, and as many axes.
        is_aligned = len({(layer.weight.width, len(layer.weight.shape)) for layer in region.writers}) == 1
        if is_closed and is_cheap and is_aligned:
            regions.append(region)
    return regions


def _passes_scales_on(node: ir.Node, control_nodes: Collection[str]) -> bool:
    is_plain = not node.domain and len(node.outputs) == 1 and not any(map(is_constant, node.inputs))
    return is_plain and node.op_type in _PASSING_SCALES_ON and node.name not in control_nodes


def _extents(model: ir.Model, values: list[ir.Value], context: fnopt.PassContext) -> dict[ir.Value, np.ndarray]:
    """Return the largest magnitude of each channel of each value, on a few samples."""
    extents: dict[ir.Value, np.ndarray] = {}

    def watch(value: ir.Value, array: np.ndarray) -> None:
        peaks = np.abs(array).max(axis=(0, *range(2, array.ndim)), initial=0)
        extents[value] = np.maximum(peaks, extents.get(value, 0))

    probe, count = Probe(model, values, context), len(context.samples)
    for index in range(0, count, math.ceil(count / _MOST_SAMPLES)):
        context.progress("Balancing channels", index, count)
        probe.run(context.samples[index], watch)
    return extents


def _scales(region: _Region, extents: dict[ir.Value, np.ndarray]) -> np.ndarray | None:
    """Return what each channel is divided by. A large one shrinks, unless the weights that read it are large too."""
    if not all(value in extents and 0 < extents[value].max() < np.inf for value in region.rounded):
        return None
    sizes = np.max([extents[value] for value in region.rounded], axis=0)
    powers = [
        np.square(_by_input(layer, array_of(layer.weight.value))).mean(axis=(1, 3)).ravel() for layer in region.readers
    ]
    weights = np.sqrt(np.mean([each / (each.mean() or 1) for each in powers], axis=0))
    scales = floored(sizes) ** _STRENGTH / floored(weights) ** (1 - _STRENGTH)
    return np.asarray((scales / np.median(scales)).clip(1 / _MOST_FACTOR, _MOST_FACTOR), np.float32)


def _by_input(layer: Layer, kernel: np.ndarray) -> np.ndarray:
    """Return a kernel as [group, output channel in it, input channel in it, place]."""
    groups = attributes_of(layer.node).get("group", 1)
    return kernel.reshape(groups, len(kernel) // groups, kernel.shape[1], -1)


def _scaled_kernel(layer: Layer, by_output: np.ndarray | None, by_input: np.ndarray | None) -> ir.TensorProtocol:
    kernel = _by_input(layer, array_of(layer.weight.value))
    if by_output is not None:
        kernel = kernel * by_output.reshape(len(kernel), -1, 1, 1)
    if by_input is not None:
        kernel = kernel * by_input.reshape(len(kernel), 1, -1, 1)
    return ir.Tensor(kernel.reshape(layer.weight.shape))
