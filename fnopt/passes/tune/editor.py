"""Building a candidate as an edited copy of the exact model, which itself stays as it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
_CONTROL_FLOW = ("If", "Loop", "Scan")


def graphs_of(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield the graph and the bodies of its control flow. The subgraphs of other operators must not be edited."""
    yield graph
    for node in graph:
        if node.op_type in _CONTROL_FLOW and not node.domain:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    yield from graphs_of(attribute.as_graph())


def nodes_of(graph: ir.Graph) -> list[ir.Node]:
    return [node for each in graphs_of(graph) for node in each]


def reads_of(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's inputs, and those of the nodes in its subgraphs."""
    return (value for each in _with_inner_nodes(node) for value in each.inputs if value is not None)


def _with_inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and not value.is_graph_input()


def array_of(value: ir.Value | None) -> np.ndarray:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


class Editor:
    """Edits a copy of a model. Callers name the nodes and values of the source, and the editor finds their copies.

    New nodes go to a cursor, which the `move_` methods set.
    """

    def __init__(self, source: ir.Model) -> None:
        self.model = source.clone()
        self.opset = source.opset_imports[""]
        self.shared: dict[Hashable, Any] = {}
        """Values that several layers read, such as an input that is quantized once for all of them."""
        self._graphs = dict(zip(graphs_of(source.graph), graphs_of(self.model.graph), strict=True))
        self._nodes = dict(zip(nodes_of(source.graph), nodes_of(self.model.graph), strict=True))
        self._values = dict(zip(_values_of(source.graph), _values_of(self.model.graph), strict=True))
        self._constants: dict[int, tuple[Any, ir.Value]] = {}
        self._weights = [value for value in self._values.values() if is_constant(value) and value.uses()]
        graphs = [self.model.graph, *self.model.graph.subgraphs()]
        taken = {named.name for graph in graphs for named in (*graph, *_own_values(graph))}
        self._names = (name for number in itertools.count() if (name := f"tuned_{number}") not in taken)
        self._move(self.model.graph, before=next(iter(self.model.graph), None))

    def value(self, source: ir.Value | None) -> ir.Value:
        """Return the value that stands for one of the source's by now."""
        assert source is not None
        return self._values[source]

    def node(self, source: ir.Node) -> ir.Node:
        return self._nodes[source]

    def move_before(self, source: ir.Node) -> None:
        """Put the next new nodes before this one."""
        self._move(self._nodes[source].graph, before=self._nodes[source])

    def move_after(self, value: ir.Value) -> None:
        """Put the next new nodes where this value of the copy has just become available."""
        self._move(value.graph, after=value.producer(), before=next(iter(value.graph or ()), None))

    def move_to_end(self, source: ir.Graph) -> None:
        """Put the next new nodes at the end of a graph."""
        self._move(self._graphs[source])

    def _move(self, graph: object, *, after: ir.Node | None = None, before: ir.Node | None = None) -> None:
        """Set the cursor. `after` counts if both are given, and with neither it is at the graph's end."""
        assert isinstance(graph, ir.Graph)
        self.graph, self._previous, self._next = graph, after, before

    def add(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.add_node(op, inputs, 1, attributes).outputs[0]

    def add_node(self, op: str, inputs: Collection[Any], output_count: int, attributes: dict[str, Any]) -> ir.Node:
        """Add a node. `op` may begin with a domain, and each input is a value, None, or an array for a constant."""
        domain, _, op_type = op.rpartition(".")
        self.model.opset_imports.setdefault(domain, 1)
        operands = [each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        outputs = [ir.Value(name=next(self._names)) for _ in range(output_count)]
        node = ir.node(op_type, operands, attributes, domain=domain, outputs=outputs, name=outputs[0].name)
        if self._previous is not None:
            self.graph.insert_after(self._previous, node)
            self._previous = node
        elif self._next is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._next, node)
        return node

    def add_like(self, node: ir.Node, inputs: Collection[Any]) -> Sequence[ir.Value]:
        """Add a node with the operation of another on these inputs, and return its outputs."""
        op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        return self.add_node(op, inputs, len(node.outputs), dict(node.attributes)).outputs

    def add_if(self, condition: ir.Value, *branches: Callable[[], Sequence[ir.Value]]) -> Sequence[ir.Value]:
        """Add an If. The two functions add the nodes of its then and else branches, and return their results."""
        cursor, bodies = (self.graph, self._previous, self._next), {}
        for name, build in zip(("then_branch", "else_branch"), branches, strict=True):
            self._move(body := ir.Graph([], [], nodes=[], name=next(self._names)))
            for result in build():
                is_own = result.producer() is not None and result.graph is body and not result.is_graph_output()
                body.outputs.append(result if is_own else self.add("Identity", result))
            bodies[name] = body
        self.graph, self._previous, self._next = cursor
        return self.add_node("If", [condition], len(body.outputs), bodies).outputs

    def add_all_equal(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """Add the nodes that tell whether two lists of sizes are equal."""
        gaps = self.add("ReduceMax", self.add("Abs", self.add("Sub", first, second)), keepdims=0)
        return self.add("Equal", gaps, np.array(0))

    def constant(self, data: Any) -> ir.Value:
        """Return an initializer of the main graph. The same array always gives the same one."""
        if id(data) not in self._constants:
            tensor = data if isinstance(data, ir.TensorProtocol) else ir.Tensor(np.asarray(data, order="C"))
            value = ir.Value(name=next(self._names), const_value=tensor, type=ir.TensorType(tensor.dtype))
            self.model.graph.register_initializer(value)
            self._constants[id(data)] = data, value
        return self._constants[id(data)][1]

    def replace(self, source: ir.Value, new: ir.Value) -> None:
        """Make the readers of a value read `new`, which may itself be computed from that value."""
        old = self._values[source]
        for reader, index in list(old.uses()):
            if reader is not new.producer():
                reader.replace_input_with(index, new)
        self._values[source] = new
        if old.producer() is not None:
            hand_over_name(old, new)

    def finish(self, control_nodes: Collection[str] = ()) -> ir.Model:
        """Remove what the edits have left unused, and return the model."""
        added = (value for _, value in self._constants.values())
        pending = [*self._weights, *added, *(value for node in nodes_of(self.model.graph) for value in node.outputs)]
        while pending:
            value = pending.pop()
            node, graph = value.producer(), value.graph
            if not isinstance(graph, ir.Graph) or _is_used(value):
                continue
            if node is None and is_constant(value) and value.is_initializer():
                del graph.initializers[value.name or ""]
            elif node is not None and node.name not in control_nodes and not any(map(_is_used, node.outputs)):
                pending += reads_of(node)
                for each in _with_inner_nodes(node):
                    for index in range(len(each.inputs)):
                        each.replace_input_with(index, None)
                graph.remove(node)
        return self.model


def hand_over_name(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the name and the declaration of a node's output, and its place among its graph's outputs."""
    old.name, new.name = new.name, old.name
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    if old.is_graph_output() and (graph := old.graph) is not None:
        for index in [index for index, output in enumerate(graph.outputs) if output is old]:
            graph.outputs[index] = new


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _own_values(graph: ir.Graph) -> list[ir.Value]:
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def _values_of(graph: ir.Graph) -> list[ir.Value]:
    return [value for each in graphs_of(graph) for value in _own_values(each)]
