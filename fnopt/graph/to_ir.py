"""Converting a working graph back to onnx_ir, with the declarations and the metadata of its source."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict

import onnx_ir as ir

from fnopt.graph.from_ir import WorkingGraph
from fnopt.graph.names import Names
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.shape_notes import Notes, ShapeNotes, may_be_wrong
from fnopt.graph.writer import GraphWriter, holds_list_of_graphs
from fnopt.model.weights import LARGE


def to_ir(working: WorkingGraph, notes: Notes = "unchanged") -> ir.Graph:
    """Return a new graph. Neither the working graph nor its source is changed."""
    return _IrWriter(working, notes).write(working.graph)


class _IrWriter(GraphWriter[ir.Value]):
    def __init__(self, working: WorkingGraph, notes: Notes) -> None:
        main = working.graph
        assert main.origin is not None
        interface: tuple[Value | ir.Value, ...] = (*main.inputs, *main.defaults, *main.origin.outputs, *working.kept)
        super().__init__(main.nodes, (value.name for value in interface))
        self._working = working
        self._node_names = Names(node.name for node in working.control_nodes)
        self._constants = _homes(main, [main, *self.bodies])
        self._notes = ShapeNotes(main, "unchanged" if working.is_function else notes)
        self._domains = working.inlined_domains.union(main.origin.opset_imports)

    def new_value(self, name: str, value: Value, declared: ir.Value | None) -> ir.Value:
        if declared is None:
            return ir.Value(name=name)
        written = ir.Value(name=name, type=declared.type, shape=declared.shape, doc_string=declared.doc_string)
        written.metadata_props.update(declared.metadata_props)
        if declared.meta:  # holds its quantization annotation
            written.meta.update(declared.meta)
        return written

    def name_of(self, written: ir.Value) -> str | None:
        return written.name

    def may_take_name(self, value: Value, declared: ir.Value) -> bool:
        """Refuse if the output's declared shape may be wrong, and a runtime would believe it for new readers."""
        readers = sum(reader is not reader.graph.result for reader, _ in value.uses)
        has_new_readers = readers > (len(declared.uses()) if value.origin is declared else 0)
        is_new_constant = value.tensor is not None and declared.const_value is None
        return not ((has_new_readers or is_new_constant) and may_be_wrong(declared.shape, value))

    def write(self, graph: Graph) -> ir.Graph:
        origin, body = graph.origin, None if graph.parent is None else graph
        inputs = dict.fromkeys((*graph.inputs, *graph.defaults))
        for value in inputs:
            assert value.origin is not None and value.name
            name = self.claim(value.name, body) if body else value.name
            self.values[value] = self.new_value(name, value, value.origin)
            self.values[value].const_value = value.origin.const_value
        self._notes.see_inputs(graph)
        declared = () if origin is None else (*origin.outputs, *(() if body else self._working.kept))
        outputs = itertools.zip_longest(graph.result.inputs, declared)
        results, copies = self.name_outputs(body, ordered := graph.sort(), inputs, outputs)
        for value, result in zip(graph.outputs, results if origin is None else (), strict=False):
            result.type = None if value.dtype is None else ir.TensorType(value.dtype)
        fixed = set(results)
        nodes, initializers = self._write_constants(graph, fixed)
        node_names = Names(()) if graph in self.sealed_names else self._node_names
        for node in ordered:
            written = self._write_node(node, node_names, nodes)
            self._notes.write(node, written.outputs, fixed)
            nodes.append(written)
        nodes += (self._identity(self.values[value], copy) for value, copy in copies)
        opsets = {domain: opset for domain, opset in self._working.opset_imports.items() if domain in self._domains}
        return ir.Graph(
            [self.values[value] for value in graph.inputs],
            results[: graph.output_count],
            nodes=nodes,
            initializers=[*(self.values[value] for value in graph.defaults), *initializers],
            name=origin.name if origin is not None else "branch",
            doc_string=origin.doc_string if origin is not None else None,
            opset_imports=None if body else opsets,
            metadata_props=dict(origin.metadata_props) if origin is not None else None,
        )

    def _write_constants(self, graph: Graph, outputs: set[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
        """Return the graph's constants as initializers, or as nodes for a function's body, which can have none."""
        nodes, initializers = [], []
        for constant in self._constants[graph]:
            written, tensor = self.value(constant, graph), constant.tensor
            assert tensor is not None
            if written not in outputs:
                written.type, written.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            if self._working.is_function and graph.parent is None:
                name, value = self._node_names.claim(f"{written.name}/Constant"), ir.AttrTensor("value", tensor)
                nodes.append(ir.Node("", "Constant", [], [value], outputs=[written], name=name))
            else:
                written.const_value = tensor
                initializers.append(written)
        return nodes, initializers

    def _identity(self, source: ir.Value, copy: ir.Value) -> ir.Node:
        return ir.Node("", "Identity", [source], outputs=[copy], name=self._node_names.claim(f"{copy.name}/Identity"))

    def _write_body(self, body: Graph, before: list[ir.Node]) -> ir.Graph:
        """Write a subgraph, and append to `before` the Identity nodes that it needs ahead of its own node."""
        reads = body.reads() if body.sealed_scope() is body else ()
        copied = {value for value in reads if value.tensor is not None and value.nbytes < LARGE}  # it gets its own
        outer = {value: self.values.pop(value) for value in copied if value in self.values}
        with self.entering(body) as copies:
            before += itertools.starmap(self._identity, copies)
            graph = self.write(body)
        for value in copied:
            self.values.pop(value, None)
        self.values.update(outer)
        return graph

    def _write_node(self, node: Node, names: Names, before: list[ir.Node]) -> ir.Node:
        attributes = [attribute for attribute in node.attributes if attribute.name not in node.bodies]
        for name, bodies in node.bodies.items():
            graphs = [self._write_body(body, before) for body in bodies]
            is_list = holds_list_of_graphs(node, name)
            attributes.append(ir.AttrGraphs(name, graphs) if is_list else ir.AttrGraph(name, graphs[0]))
        origin, name = node.origin, node.name or ""
        result = ir.Node(
            node.domain,
            node.op_type,
            [None if value is ABSENT else self.values[value] for value in node.inputs],
            attributes,
            outputs=[self.value(value, node.graph) for value in node.outputs],
            name=names.claim(name) if name and node not in self._working.control_nodes else name,
        )
        if node.signature:
            self._domains.add(node.domain)
        if origin:
            result.doc_string, result.overload = origin.doc_string, "" if node.signature else origin.overload
            result.metadata_props.update(origin.metadata_props)
            if origin.device_configurations:
                _carry_sharding(origin, result)
        return result


def _homes(main: Graph, graphs: list[Graph]) -> dict[Graph, list[Value]]:
    """Put each constant in the innermost graph around its readers. A sealed graph gets a copy of a small one."""
    homes: dict[tuple[Value, Graph | None], Graph] = {}
    sealed = {graph: graph.sealed_scope() for graph in graphs}
    for node in (*main.walk(), *(graph.result for graph in graphs)):
        for value in node.inputs:
            if value.tensor is not None:
                key = value, sealed[node.graph] if value.nbytes < LARGE else None
                home = homes.get(key, node.graph)
                while not home.encloses(node.graph):
                    assert home.parent is not None
                    home = home.parent
                homes[key] = home
    constants = defaultdict(list)
    for (value, _), home in homes.items():
        constants[home].append(value)
    return constants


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
