"""Finding a model's weights, and the layers that read them. They are told by their operators, never by name."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir as ir

from fnopt.passes.tune.editor import FLOAT, array_of, attributes_of, graphs_of, is_constant, nodes_of

Kind = Literal["product", "window", "convolution", "table"]
"""A MatMul or Gemm; a one-dimensional Conv, which runs as a product of its windows; any other Conv; or a Gather."""

_LEAST_ELEMENTS = {"product": 4096, "window": 4096, "convolution": 64, "table": 4096}
"""A smaller weight is not worth its extra nodes. A small convolution is, or its neighbours must leave integers."""
_LEAST_STORED_ELEMENTS = 1024
_LONGEST_WINDOW = 8


@dataclass(eq=False)
class Weight:
    value: ir.Value
    has_outputs_first: bool
    """True if the first axis is that of the output channels, or of a table's rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.value.const_value is not None
        return tuple(self.value.const_value.shape.numpy())

    @property
    def width(self) -> int:
        """The number of output channels."""
        return self.shape[0 if self.has_outputs_first else 1]

    @property
    def depth(self) -> int:
        """The number of terms in each output's sum."""
        return math.prod(self.shape) // self.width

    def matrix(self) -> np.ndarray:
        """Return it as [depth, width]. A kernel's channels vary fastest, as they do when they are summed."""
        array = array_of(self.value)
        return np.moveaxis(array, 1, -1).reshape(self.width, -1).T if self.has_outputs_first else array


@dataclass(eq=False)
class Layer:
    """A node that reads a weight, with the nodes after it that an integer form replaces too."""

    kind: Kind
    node: ir.Node
    weight: Weight
    input: ir.Value
    output: ir.Value
    """This comes after a bias that is added next, and after a convolution's Relu or Clip."""
    bias: np.ndarray | None = None
    addend: ir.Value | None = None
    """A Gemm's third input, if that is no bias. The standard pass puts a residual sum there."""

    @property
    def label(self) -> str:
        return self.node.name or self.node.outputs[0].name or ""


@dataclass(eq=False)
class Group:
    """Layers that share a weight or an input, and so take one form together."""

    layers: list[Layer]
    weights: list[Weight] = field(init=False)

    def __post_init__(self) -> None:
        self.weights = list(dict.fromkeys(layer.weight for layer in self.layers))

    @property
    def computing(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.kind != "table"]

    @property
    def kind(self) -> Kind:
        return (self.computing or self.layers)[0].kind

    @property
    def has_one_input_per_weight(self) -> bool:
        """Whether all the output channels read the same inputs, which they do not in a grouped convolution."""
        return all(attributes_of(layer.node).get("group", 1) == 1 for layer in self.layers)

    @property
    def depth(self) -> int:
        return self.weights[0].depth

    @property
    def width(self) -> int:
        return sum(weight.width for weight in self.weights)

    def matrix(self) -> np.ndarray:
        """Return the weights side by side, as [depth, width]."""
        parts = [weight.matrix() for weight in self.weights]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def columns(self, weight: Weight) -> slice:
        start = sum(each.width for each in self.weights[: self.weights.index(weight)])
        return slice(start, start + weight.width)


def find_groups(model: ir.Model, control_nodes: Collection[str]) -> tuple[list[Group], list[ir.Value]]:
    """Return the groups in the order of their first layers, and the other large float constants."""
    order = {node: place for place, node in enumerate(nodes_of(model.graph))}
    layers: list[Layer] = []
    others = []
    for value in (each for graph in graphs_of(model.graph) for each in graph.initializers.values()):
        tensor = value.const_value
        if not is_constant(value) or tensor is None or tensor.dtype != FLOAT or value.is_graph_output():
            continue
        if not all(use.node in order and use.node.name not in control_nodes for use in value.uses()):
            continue
        found = _layers_of(value)
        is_whole = found and all(layer.node in order and layer.node.name not in control_nodes for layer in found)
        if is_whole and tensor.size >= _LEAST_ELEMENTS[found[0].kind]:
            layers += found
        elif tensor.size >= _LEAST_STORED_ELEMENTS and value.uses():
            others.append(value)
    return _grouped(sorted(layers, key=lambda layer: order[layer.node])), others


def after_bounds(value: ir.Value) -> ir.Value:
    """Return the output of a Relu, or a Clip around zero, that alone reads the value. A quantizer does its work."""
    reader = only_reader(value)
    if reader is None or reader.inputs[0] is not value:
        return value
    bounds = reader.inputs[1:]
    is_clip = reader.op_type == "Clip" and len(bounds) == 2 and all(map(is_constant, bounds))
    is_around_zero = is_clip and array_of(bounds[0]).item() <= 0 < array_of(bounds[1]).item()
    return reader.outputs[0] if reader.op_type == "Relu" or is_around_zero else value


def only_reader(value: ir.Value) -> ir.Node | None:
    """Return the one standard node that reads a value, if it is in the same graph."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    reader = next(iter(uses)).node
    return reader if not reader.domain and reader.graph is value.graph else None


def vector_of(value: ir.Value | None, length: int) -> np.ndarray | None:
    """Return a constant that has one element for each place on the last axis, or else None."""
    if value is None or not is_constant(value) or value.const_value is None or value.const_value.shape != (length,):
        return None
    return array_of(value)


def _layers_of(value: ir.Value) -> list[Layer]:
    """Return a layer for each reader of a constant, or none unless they all take it the same way round."""
    weights = {flag: Weight(value, flag) for flag in (False, True)}
    readers = [(node, index, False) for node, index in value.uses()]
    layers = []
    for node, index, is_transposed in readers:
        attributes = attributes_of(node)
        if node.op_type == "Transpose" and not node.domain and not is_transposed:
            swaps_two_axes = len(weights[True].shape) == 2 and tuple(attributes.get("perm", (1, 0))) == (1, 0)
            if not swaps_two_axes or node.outputs[0].is_graph_output():
                return []
            readers += ((reader, place, True) for reader, place in node.outputs[0].uses())
        elif (layer := None if node.domain else _layer(node, index, is_transposed, weights)) is not None:
            layers.append(layer)
        else:
            return []
    is_alike = len({layer.weight for layer in layers}) == 1 and len({layer.kind for layer in layers} - {"table"}) < 2
    return layers if is_alike else []


def _layer(node: ir.Node, index: int, is_transposed: bool, weights: dict[bool, Weight]) -> Layer | None:
    attributes, output, rank = attributes_of(node), node.outputs[0], len(weights[True].shape)
    data = node.inputs[1 - index] if index < 2 and len(node.inputs) > 1 else None
    if data is None or is_constant(data) or 0 in weights[True].shape:
        return None
    if node.op_type == "Gather" and index == 0 and rank == 2:
        is_by_row = not is_transposed and attributes.get("axis", 0) == 0
        return Layer("table", node, weights[True], data, output) if is_by_row else None
    given_bias = node.inputs[2] if len(node.inputs) > 2 else None
    if index != 1:
        return None
    if node.op_type == "Conv" and rank > 2 and (given_bias is None or is_constant(given_bias)):
        bias = None if given_bias is None else array_of(given_bias)
        if _is_a_window(attributes, weights[True]):
            return Layer("window", node, weights[True], data, output, bias)
        return Layer("convolution", node, weights[True], data, after_bounds(output), bias)
    is_plain = not attributes.get("transA") and attributes.get("alpha", 1) == 1
    if node.op_type not in ("MatMul", "Gemm") or rank != 2 or not is_plain:
        return None
    return _product(node, weights[is_transposed != bool(attributes.get("transB"))], data, given_bias)


def _product(node: ir.Node, weight: Weight, data: ir.Value, third: ir.Value | None) -> Layer | None:
    output, beta = node.outputs[0], attributes_of(node).get("beta", 1)
    if third is None:
        add = only_reader(output)
        if add is not None and add.op_type == "Add":
            bias = vector_of(add.inputs[add.inputs[0] is output], weight.width)
            return Layer("product", node, weight, data, output if bias is None else add.outputs[0], bias)
        return Layer("product", node, weight, data, output)
    if is_constant(third) and (bias := array_of(third)).shape in ((weight.width,), (1, weight.width)):
        return Layer("product", node, weight, data, output, bias.reshape(-1) * np.float32(beta))
    return Layer("product", node, weight, data, output, addend=third) if beta == 1 else None


def _is_a_window(attributes: dict[str, object], weight: Weight) -> bool:
    is_plain = attributes.get("group", 1) == 1 and attributes.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return is_plain and len(weight.shape) == 3 and weight.shape[2] <= _LONGEST_WINDOW and weight.shape[1] >= 16


def _grouped(layers: list[Layer]) -> list[Group]:
    """Join the layers that share a weight, and the products that share an input within one graph."""
    sharers: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        for key in _shared_parts(layer):
            sharers[key].append(layer)
    members: dict[Layer, list[Layer]] = defaultdict(list)
    leaders: dict[Layer, Layer] = {}
    for layer in layers:
        pending = [] if layer in leaders else [layer]
        while pending:
            leaders[reached := pending.pop()] = layer
            pending += (each for key in _shared_parts(reached) for each in sharers.pop(key, ()))
        members[leaders[layer]].append(layer)
    return list(map(Group, members.values()))


def _shared_parts(layer: Layer) -> list[object]:
    return [layer.weight, (layer.node.graph, layer.input)] if layer.kind == "product" else [layer.weight]
