"""Copying a working graph, which takes a fraction of the time of building another from the model."""

from __future__ import annotations

import copy

from fnopt.graph.constants import Constants
from fnopt.graph.from_ir import Promises, WorkingGraph
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.sizes import Sizes


def fresh_copy(working: WorkingGraph, promises: Promises) -> WorkingGraph:
    """Return a copy whose shapes can be derived under `promises`, without any effect on `working`.

    `working` must be as it was built: neither inference nor a rule may have changed it.
    """
    values, result = _Copies({ABSENT: ABSENT}), copy.copy(working)
    result.sizes, result.constants, result.promises = Sizes(), Constants(), promises
    result.opset_imports = dict(working.opset_imports)  # A rule may add a domain.
    result.graph = _copy_graph(working.graph, None, values)
    result.values = {declared: values[value] for declared, value in working.values.items()}
    return result


class _Copies(dict[Value, Value]):
    """The copy of each value, which is made when it is first looked up."""

    def __missing__(self, old: Value) -> Value:
        new = self[old] = Value()
        new.origin, new.name = old.origin, old.name
        if old.tensor is not None:
            new.tensor, new.nbytes, new.dtype = old.tensor, old.nbytes, old.dtype
            new.shape, new.items = old.shape, old.items
        return new


def _copy_graph(old: Graph, parent: Graph | None, values: _Copies) -> Graph:
    new = Graph(old.origin, parent)
    new.inputs, new.defaults = [values[value] for value in old.inputs], [values[value] for value in old.defaults]
    for value in (*new.inputs, *new.defaults):
        value.graph = new
    new.nodes = [_copy_node(node, new, values) for node in old.nodes]
    new.result, new.output_count = _copy_node(old.result, new, values), old.output_count
    return new


def _copy_node(old: Node, graph: Graph, values: _Copies) -> Node:
    bodies = {name: [_copy_graph(body, graph, values) for body in graphs] for name, graphs in old.bodies.items()}
    new = Node(graph, old.signature, [values[value] for value in old.inputs], old.attrs, old.position)
    new.origin, new.name, new.attributes = old.origin, old.name, old.attributes
    new.outputs = [values[value] for value in old.outputs]
    for value in new.outputs:
        value.producer = new
    if bodies:
        new.adopt(bodies)
    return new
