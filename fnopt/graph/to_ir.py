"""From the working graph back to onnx_ir: names, the places of constants, and what graph outputs need."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from fnopt.graph.from_ir import WorkingGraph
from fnopt.graph.names import Names
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.shape_notes import ShapeNotes, may_be_wrong, refreshed_shape
from fnopt.model.weights import LARGE

__all__ = ["refreshed_shape", "to_ir"]


def to_ir(working: WorkingGraph) -> ir.Graph:
    return _Packer(working).pack(working.graph)


class _Packer:
    def __init__(self, working: WorkingGraph) -> None:
        main = working.graph
        assert main.origin is not None
        self._working = working
        interface: tuple[Value | ir.Value, ...] = (*main.inputs, *main.defaults, *main.origin.outputs, *working.kept)
        graphs = [main, *(body for node in main.walk() if node.bodies for body in node.subgraphs())]
        self._sealed_names = {graph: _names_in(graph) for graph in graphs if graph.sealed_scope()}
        """The names that each graph under an unknown operator has yet to give out again. No outer value gets them."""
        self._value_names = Names(itertools.chain((value.name for value in interface), *self._sealed_names.values()))
        self._node_names = Names(node.name for node in working.control_nodes)
        self._values: dict[Value, ir.Value] = {}
        self._constants = _homes(main, graphs)
        self._notes = ShapeNotes()
        self._domains: set[str] = set()

    def pack(self, graph: Graph) -> ir.Graph:
        origin, is_main = graph.origin, graph.parent is None
        for value in dict.fromkeys((*graph.inputs, *graph.defaults)):
            assert value.origin is not None and value.name
            self._values[value] = _copy(value.origin, value.name if is_main else self._claim(value.name, graph))
            self._values[value].const_value = value.origin.const_value
        self._notes.see_inputs(graph)
        results, copies = self._name_results(graph)
        nodes, initializers = [], [self._values[value] for value in graph.defaults]
        for constant in self._constants[graph]:
            packed = self._packed(constant, graph)
            if self._working.is_function and is_main:  # a function's body has no initializers
                assert constant.tensor is not None
                nodes.append(
                    ir.Node("", "Constant", [], [ir.AttrTensor("value", constant.tensor)], outputs=[packed], name="")
                )
            else:
                packed.const_value = constant.tensor
                initializers.append(packed)
        declared = set(results)
        node_names = Names(()) if graph in self._sealed_names else self._node_names
        for node in graph.sort():
            packed_node = self._pack_node(node, node_names, nodes)
            self._notes.write(node, packed_node.outputs, declared)
            nodes.append(packed_node)
        nodes += (_identity(self._values[value], copy) for value, copy in copies)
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
        """The source's own opsets, and those that came in with an inlined call or a new node."""
        working, source = self._working, self._working.graph.origin
        assert source is not None
        domains = working.inlined_domains.union(source.opset_imports, self._domains)
        return {domain: version for domain, version in working.opset_imports.items() if domain in domains}

    def _name_results(self, graph: Graph) -> tuple[list[ir.Value], list[tuple[Value, ir.Value]]]:
        """Each result as it was declared, and those that need an Identity node because their value has another name."""
        is_main = graph.parent is None
        declared: list[ir.Value | None] = [None] * graph.output_count
        if graph.origin is not None:
            declared = [*graph.origin.outputs, *(self._working.kept if is_main else ())]
        named = {value.origin: self._values[value] for value in (*graph.inputs, *graph.defaults)}
        results, copies = [], []
        inner_names = self._names_within(graph.nodes)
        for origin, value in zip(declared, graph.result.inputs, strict=True):
            if origin is None or origin not in named:
                name = (origin and origin.name) or "result"
                name = name if is_main else self._claim(name, graph)
                result = named[origin] = _copy(origin, name) if origin else _typed(value, name)
                is_own = value.producer.graph is graph if value.producer else is_main and value.tensor is not None
                if origin is not None and is_own:
                    # Under this name, the value might now come before a subgraph that defines the name too.
                    is_too_early = name in inner_names and value.origin is not origin
                    is_own = not is_too_early and not _would_mislead(origin, value)
                if is_own and value not in self._values:
                    self._values[value] = result
                else:
                    copies.append((value, result))
            results.append(named[origin])
        return results, copies

    def _claim(self, name: str, graph: Graph) -> str:
        if name in self._sealed_names.get(graph, ()):
            self._sealed_names[graph].remove(name)
            return name
        return self._value_names.claim(name)

    def _names_within(self, nodes: Iterable[Node]) -> set[str]:
        """The names that the subgraphs of `nodes` keep, at any depth."""
        bodies = [body for node in nodes if node.alive for body in node.subgraphs()] if self._sealed_names else []
        return {
            name for body in bodies for name in (*self._sealed_names.get(body, ()), *self._names_within(body.nodes))
        }

    def _pack_body(self, body: Graph, before: list[ir.Node]) -> ir.Graph:
        """If the body has a name that hides an outer value that it reads, a copy of that value is added to `before`."""
        if body not in self._sealed_names:
            return self.pack(body)
        outer = {value: self._values[value] for value in body.reads() if value in self._values}
        hiding = self._sealed_names[body] | self._names_within(body.nodes)
        copied = [value for value in body.reads() if value.tensor is not None and value.nbytes < LARGE]
        for value in copied if body.sealed_scope() is body else ():
            self._values.pop(value, None)
        for value, packed in outer.items():
            if packed.name in hiding and value in self._values:
                self._values[value] = ir.Value(name=self._value_names.claim(packed.name))
                before.append(_identity(packed, self._values[value]))
        graph = self.pack(body)
        for value in copied:
            self._values.pop(value, None)
        self._values.update(outer)
        return graph

    def _pack_node(self, node: Node, names: Names, before: list[ir.Node]) -> ir.Node:
        attributes = [attribute for attribute in node.attributes if attribute.name not in node.bodies]
        for name, graphs in node.bodies.items():
            packed = [self._pack_body(graph, before) for graph in graphs]
            is_list = any(a.name == name and a.type == ir.AttributeType.GRAPHS for a in node.attributes)
            attributes.append(ir.AttrGraphs(name, packed) if is_list else ir.AttrGraph(name, packed[0]))
        origin, name = node.origin, node.name or ""
        result = ir.Node(
            node.domain,
            node.op_type,
            [None if value is ABSENT else self._values[value] for value in node.inputs],
            attributes,
            outputs=[self._packed(value, node.graph) for value in node.outputs],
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

    def _packed(self, value: Value, graph: Graph) -> ir.Value:
        if value not in self._values:
            origin = value.origin
            fallback = f"{value.producer.name or value.producer.op_type}_output" if value.producer else "constant"
            name = "" if value.name == "" else self._claim(value.name or fallback, graph)
            packed = self._values[value] = _copy(origin, name) if origin else ir.Value(name=name)
            if value.tensor is not None:
                packed.type, packed.shape = ir.TensorType(value.tensor.dtype), ir.Shape(value.tensor.shape.numpy())
        return self._values[value]


def _homes(main: Graph, graphs: list[Graph]) -> dict[Graph, list[Value]]:
    """Each constant goes to the innermost graph around its readers. A sealed scope gets its own copy of a small one."""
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


def _would_mislead(declared: ir.Value, value: Value) -> bool:
    """Whether `value` must not take on an output's declared shape, which a runtime would believe for its readers."""
    readers = sum(reader is not reader.graph.result for reader, _ in value.uses)
    has_new_readers = readers > (len(declared.uses()) if value.origin is declared else 0)
    is_new_constant = value.tensor is not None and declared.const_value is None
    return (has_new_readers or is_new_constant) and may_be_wrong(declared.shape, value)


def _names_in(graph: Graph) -> set[str]:
    """The names that the source gave to the graph's own values."""
    if graph.origin is None:
        return set()
    main = graph
    while main.parent is not None:
        main = main.parent
    computed = {value.name for node in graph.origin for value in node.outputs}
    # A graph that came out of a function may compute a name that the main graph has as an input, and must not.
    names = computed.difference(value.name for value in main.inputs)
    return {name for name in (*names, *graph.origin.initializers, *(v.name for v in graph.origin.inputs)) if name}


def _identity(source: ir.Value, copy: ir.Value) -> ir.Node:
    return ir.Node("", "Identity", [source], outputs=[copy], name="")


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
