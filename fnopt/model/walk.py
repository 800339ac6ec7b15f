"""Visiting every graph and tensor of a model, as a proto or as IR."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

import onnx
import onnx_ir as ir

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto

_GRAPH, _GRAPHS = onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS
_PLAIN: set[int] = {ir.AttributeType[kind] for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")}


class Parts:
    """The parts of a ModelProto that loading and saving work on, gathered in one walk."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.graphs = [proto.graph]
        self.functions = list(proto.functions)
        self.attributes: list[onnx.AttributeProto] = []
        """The attributes that hold anything but numbers or strings."""
        for function in self.functions:
            self._gather(function.attribute_proto)
            self._gather(attribute for node in function.node for attribute in node.attribute)
        for graph in self.graphs:  # grows as subgraphs turn up
            self._gather(attribute for node in graph.node for attribute in node.attribute)

    def _gather(self, attributes: Iterable[onnx.AttributeProto]) -> None:
        for attribute in attributes:
            if attribute.type not in _PLAIN:
                self.attributes.append(attribute)
                self.graphs += _subgraphs(attribute)

    def tensors(self) -> Iterator[onnx.TensorProto]:
        for graph in self.graphs:
            yield from graph.initializer
        for attribute in self.attributes:
            if attribute.type == onnx.AttributeProto.TENSOR:
                yield attribute.t
            else:
                yield from attribute.tensors


def bodies_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (graph for attribute in node.attribute for graph in _subgraphs(attribute))


def _subgraphs(attribute: onnx.AttributeProto) -> Iterable[onnx.GraphProto]:
    if attribute.type == _GRAPH:
        return () if attribute.ref_attr_name else (attribute.g,)
    return attribute.graphs if attribute.type == _GRAPHS else ()


class Contents:
    """The nodes of an IR model, and the places where it holds tensors."""

    def __init__(self, model: ir.Model) -> None:
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self.tensor_attributes: list[tuple[ir.Node | ir.Function, ir.Attr]] = []
        self._graphs = [model.graph, *(function.graph for function in model.functions.values())]
        for function in model.functions.values():
            self._gather(function)
        for graph in self._graphs:  # grows as subgraphs turn up
            self.initializers += graph.initializers.values()
            for node in graph:
                self.nodes.append(node)
                self._gather(node)

    def _gather(self, owner: ir.Node | ir.Function) -> None:
        for attribute in owner.attributes.data.values():
            kind = attribute.type
            if kind in _PLAIN or attribute.value is None:
                continue
            if kind in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS):
                self.tensor_attributes.append((owner, attribute))
            elif kind == ir.AttributeType.GRAPH:
                self._graphs.append(attribute.value)
            elif kind == ir.AttributeType.GRAPHS:
                self._graphs += attribute.value


def uses_operator(model: ir.Model, operators: Collection[tuple[str, str]]) -> bool:
    """Tell whether any node of the model is one of `operators`, each given by its domain and type."""
    return bool(operators) and any((node.domain, node.op_type) in operators for node in Contents(model).nodes)


def with_same_graphs(model: ir.Model) -> ir.Model:
    """Return a second model that keeps `model`'s present graph and functions, even if `model` gets new ones."""
    return ir.Model(
        model.graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=list(model.functions.values()),
        metadata_props=dict(model.metadata_props),
        device_configurations=model.device_configurations,
    )
