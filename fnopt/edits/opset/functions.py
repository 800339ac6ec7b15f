"""Converting the opset of the local functions that are not inlined."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from fnopt.edits.opset.nodes import convert_nodes
from fnopt.edits.opset.table import conversions
from fnopt.graph.analysis import function_graph
from fnopt.graph.from_ir import bind_attributes
from fnopt.graph.functions import called_functions
from fnopt.graph.names import Names
from fnopt.graph.to_ir import to_ir
from fnopt.kernels.signature import signature
from fnopt.model.walk import Contents

_OWN_DOMAIN = "fnopt.functions"


def move_out_of_the_way(model: ir.Model, current: int, target: int) -> None:
    """Give another domain to the functions whose names the target opset takes for standard operators."""
    for identifier, function in list(model.functions.items()):
        if not function.domain and signature(function.name, target) and not signature(function.name, current):
            for node in Contents(model).nodes:
                if node.op_identifier() == identifier:
                    node.domain = _OWN_DOMAIN
            function.domain = _OWN_DOMAIN
            model.functions[function.identifier()] = model.functions.pop(identifier)
            for graph in (model.graph, *(each.graph for each in model.functions.values())):
                graph.opset_imports[_OWN_DOMAIN] = 1


def depends_on_calls(function: ir.Function, target: int) -> bool:
    """Whether a node's conversion depends on an attribute that the calls give, or an operand that they may omit."""
    return any(
        _has_references(node) or any(value is not None and value.is_graph_input() for value in node.inputs[1:])
        for node in _changing_nodes(function, target)
    )


def remove_uncalled(model: ir.Model) -> None:
    called: set[ir.OperatorIdentifier] = set()
    pending = called_functions(model, model.graph.all_nodes())
    while pending:
        if (identifier := pending.pop()) not in called:
            called.add(identifier)
            pending += called_functions(model, model.functions[identifier].all_nodes())
    for identifier in model.functions.keys() - called:
        del model.functions[identifier]


def bind_attributes_of_calls(model: ir.Model, target: int) -> None:
    """Write a call's attributes into its function, where a conversion needs their values.

    Calls that give different values get different copies. These have names of their own, because ONNX
    Runtime mixes up the overloads of one name.
    """
    sources = _needing_attributes(model, target)
    names = Names(function.name for function in model.functions.values())
    copies: dict[ir.OperatorIdentifier, dict[Hashable, str]] = {identifier: {} for identifier in sources}
    pending = [model.graph, *(each.graph for identifier, each in model.functions.items() if identifier not in sources)]
    for identifier in sources:
        del model.functions[identifier]
    while pending:
        for call in pending.pop().all_nodes():
            if (source := sources.get(call.op_identifier())) is not None:
                known = copies[source.identifier()]
                key = frozenset(ir.serde.serialize_attribute(a).SerializeToString() for a in call.attributes.values())
                if key not in known:
                    known[key] = names.claim(source.name) if known else source.name
                    bound = _bound_to(call, source, known[key])
                    model.functions[bound.identifier()] = bound
                    pending.append(bound.graph)
                call.op_type = known[key]


def _needing_attributes(model: ir.Model, target: int) -> dict[ir.OperatorIdentifier, ir.Function]:
    """Return the functions that pass an attribute to a node to be converted, directly or through other functions."""
    found: dict[ir.OperatorIdentifier, ir.Function] = {}

    def passes_one(function: ir.Function) -> bool:
        calls = (node for node in function.all_nodes() if node.op_identifier() in found)
        return any(map(_has_references, (*_changing_nodes(function, target), *calls)))

    while further := {key: each for key, each in model.functions.items() if key not in found and passes_one(each)}:
        found |= further
    return found


def _has_references(node: ir.Node) -> bool:
    return any(attribute.is_ref() for attribute in node.attributes.values())


def _bound_to(call: ir.Node, source: ir.Function, name: str) -> ir.Function:
    function = source.clone()
    function.name = name
    given = (*source.attributes.values(), *call.attributes.values())
    arguments = {attribute.name: attribute for attribute in given if attribute.value is not None}
    for node in list(function.all_nodes()):
        attributes = bind_attributes(list(node.attributes.values()), arguments)
        node.attributes.clear()
        node.attributes.update({attribute.name: attribute for attribute in attributes})
    return function


def convert_bodies(model: ir.Model, target: int) -> None:
    for identifier, function in list(model.functions.items()):
        if _changing_nodes(function, target):
            working = function_graph(model, function)
            convert_nodes(working, target, with_shapes=True)
            graph = to_ir(working)
            function = ir.Function(*identifier, graph=graph, attributes=function.attributes.values())
            model.functions[identifier] = function
        if function.opset_imports.get("", target) != target:
            function.opset_imports[""] = target


def _changing_nodes(function: ir.Function, target: int) -> list[ir.Node]:
    source = function.opset_imports.get("", target)
    return [node for node in function.all_nodes() if not node.domain and conversions(node.op_type, source, target)]
