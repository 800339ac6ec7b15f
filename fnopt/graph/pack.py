"""From the working graph back to onnx_ir: names, the places of constants, and what graph outputs need."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import onnx_ir as ir

from fnopt.graph.names import Names
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.unpack import Unit


def pack(unit: Unit, *, is_function: bool = False) -> ir.Graph:
    return _Packer(unit, is_function).pack(unit.graph)


class _Packer:
    def __init__(self, unit: Unit, is_function: bool) -> None:
        main = unit.graph
        assert main.origin is not None
        self._unit, self._is_function = unit, is_function
        interface: tuple[Value | ir.Value, ...] = (*main.inputs, *main.defaults, *main.origin.outputs, *unit.kept)
        self._value_names = Names(value.name for value in interface)
        self._node_names = Names(node.name for node in unit.control_nodes)
        self._values: dict[Value, ir.Value] = {}
        self._constants: dict[Graph, list[Value]] = defaultdict(list)
        for constant, home in _homes(main).items():
            self._constants[home].append(constant)

    def pack(self, graph: Graph) -> ir.Graph:
        origin, is_main = graph.origin, graph.parent is None
        for value in dict.fromkeys((*graph.inputs, *graph.defaults)):
            assert value.origin is not None and value.name
            self._values[value] = _copy(value.origin, value.name if is_main else self._value_names.claim(value.name))
            self._values[value].const_value = value.origin.const_value
        results, copies = self._name_results(graph)
        nodes, initializers = [], [self._values[value] for value in graph.defaults]
        for constant in self._constants[graph]:
            packed = self._packed(constant)
            if self._is_function and is_main:  # a function's body has no initializers
                assert constant.tensor is not None
                nodes.append(
                    ir.Node("", "Constant", [], [ir.AttrTensor("value", constant.tensor)], outputs=[packed], name="")
                )
            else:
                packed.const_value = constant.tensor
                initializers.append(packed)
        nodes += map(self._pack_node, graph.sort())
        nodes += (ir.Node("", "Identity", [self._values[value]], outputs=[copy], name="") for value, copy in copies)
        return ir.Graph(
            [self._values[value] for value in graph.inputs],
            results[: graph.output_count],
            nodes=nodes,
            initializers=initializers,
            name=origin.name if origin is not None else "branch",
            doc_string=origin.doc_string if origin is not None else None,
            opset_imports=self._opsets() if is_main else None,
            metadata_props=dict(origin.metadata_props) if origin is not None else None,
        )

    def _opsets(self) -> dict[str, int]:
        """The source's own opsets, and those that came in with an inlined call."""
        unit, source = self._unit, self._unit.graph.origin
        assert source is not None
        domains = unit.inlined_domains.union(source.opset_imports)
        return {domain: version for domain, version in unit.opset_imports.items() if domain in domains}

    def _name_results(self, graph: Graph) -> tuple[list[ir.Value], list[tuple[Value, ir.Value]]]:
        """Each result as it was declared, and those that need an Identity node because their value has another name."""
        is_main = graph.parent is None
        declared: list[ir.Value | None] = [None] * graph.output_count
        if graph.origin is not None:
            declared = [*graph.origin.outputs, *(self._unit.kept if is_main else ())]
        named = {value.origin: self._values[value] for value in (*graph.inputs, *graph.defaults)}
        results, copies = [], []
        for origin, value in zip(declared, graph.result.inputs, strict=True):
            if origin is None or origin not in named:
                name = (origin and origin.name) or "result"
                name = name if is_main else self._value_names.claim(name)
                result = named[origin] = _copy(origin, name) if origin else _typed(value, name)
                is_own = value.producer.graph is graph if value.producer else is_main and value.tensor is not None
                if is_own and value not in self._values:
                    self._values[value] = result
                else:
                    copies.append((value, result))
            results.append(named[origin])
        return results, copies

    def _pack_node(self, node: Node) -> ir.Node:
        attributes = [attribute for attribute in node.attributes if attribute.name not in node.bodies]
        for name, graphs in node.bodies.items():
            packed = [self.pack(graph) for graph in graphs]
            is_list = any(a.name == name and a.type == ir.AttributeType.GRAPHS for a in node.attributes)
            attributes.append(ir.AttrGraphs(name, packed) if is_list else ir.AttrGraph(name, packed[0]))
        origin, name = node.origin, node.name or ""
        result = ir.Node(
            node.domain,
            node.op_type,
            [None if value is ABSENT else self._values[value] for value in node.inputs],
            attributes,
            outputs=[self._packed(value) for value in node.outputs],
            name=self._node_names.claim(name) if name and node not in self._unit.control_nodes else name,
        )
        if origin:
            result.doc_string, result.overload = origin.doc_string, origin.overload
            result.metadata_props.update(origin.metadata_props)
            if origin.device_configurations:
                _carry_sharding(origin, result)
        return result

    def _packed(self, value: Value) -> ir.Value:
        if value not in self._values:
            origin = value.origin
            fallback = f"{value.producer.name or value.producer.op_type}_output" if value.producer else "constant"
            name = "" if value.name == "" else self._value_names.claim(value.name or fallback)
            packed = self._values[value] = _copy(origin, name) if origin else ir.Value(name=name)
            if value.tensor is not None:
                packed.type, packed.shape = ir.TensorType(value.tensor.dtype), ir.Shape(value.tensor.shape.numpy())
            elif packed.shape is not None and value.shape is not None:
                packed.shape = refreshed_shape(value, packed.shape)
        return self._values[value]


def refreshed_shape(value: Value, note: ir.Shape | None) -> ir.Shape:
    """The derived shape, with the names that an earlier `note` has for its dynamic dimensions."""
    assert value.shape is not None
    if note is None or len(note) != len(value.shape):
        note = ir.Shape([None] * len(value.shape))
    pairs = zip(value.shape, note, strict=True)
    dims = [dim if isinstance(dim, int) else None if isinstance(noted, int) else noted for dim, noted in pairs]
    return note if dims == list(note) else ir.Shape(dims, map(note.get_denotation, range(len(note))))


def _homes(main: Graph) -> dict[Value, Graph]:
    """For each constant that is read, the innermost graph around all its readers."""
    homes: dict[Value, Graph] = {}
    nodes = list(main.walk())
    results = [main.result, *(body.result for node in nodes if node.bodies for body in node.subgraphs())]
    for node in nodes + results:
        for value in node.inputs:
            if value.tensor is not None:
                home = homes.get(value, node.graph)
                while not home.encloses(node.graph):
                    assert home.parent is not None
                    home = home.parent
                homes[value] = home
    return homes


def _copy(origin: ir.Value, name: str) -> ir.Value:
    value = ir.Value(name=name, type=origin.type, shape=origin.shape, doc_string=origin.doc_string)
    value.metadata_props.update(origin.metadata_props)
    if origin.meta:  # holds its quantization annotation
        value.meta.update(origin.meta)
    return value


def _typed(value: Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=None if value.dtype is None else ir.TensorType(value.dtype))


def _carry_sharding(origin: ir.Node, node: ir.Node) -> None:
    counterparts = dict(zip((*origin.inputs, *origin.outputs), (*node.inputs, *node.outputs), strict=False))
    node.device_configurations = tuple(
        dataclasses.replace(
            configuration,
            sharding_specs=tuple(
                dataclasses.replace(spec, value=counterparts.get(spec.value, spec.value))
                for spec in configuration.sharding_specs
            ),
        )
        for configuration in origin.device_configurations
    )
