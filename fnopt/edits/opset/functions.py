"""Raising the opset of the local functions that are not inlined."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.edits.opset.nodes import convert_nodes
from fnopt.edits.opset.table import conversions
from fnopt.errors import ModelError
from fnopt.graph.functions import called_functions
from fnopt.graph.pack import pack
from fnopt.graph.unpack import Unit
from fnopt.kernels.signature import signature
from fnopt.model.walk import Contents

_OWN_DOMAIN = "fnopt.functions"


def move_out_of_the_way(model: ir.Model, current: int, target: int) -> None:
    """Give another domain to the functions whose names the target opset takes for standard operators."""
    for identifier, function in list(model.functions.items()):
        if not function.domain and signature(function.name, target) and not signature(function.name, current):
            for call in _calls(model, function):
                call.domain = _OWN_DOMAIN
            function.domain = _OWN_DOMAIN
            model.functions[function.identifier()] = model.functions.pop(identifier)
            for graph in (model.graph, *(each.graph for each in model.functions.values())):
                graph.opset_imports[_OWN_DOMAIN] = 1


def depends_on_calls(function: ir.Function, target: int) -> bool:
    """Whether a node's conversion depends on an attribute that the calls give, or an operand that they may omit."""
    return any(
        any(attribute.is_ref() for attribute in node.attributes.values())
        or any(value is not None and value.is_graph_input() for value in node.inputs[1:])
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


def convert_bodies(model: ir.Model, target: int) -> None:
    for identifier, function in list(model.functions.items()):
        if nodes := _changing_nodes(function, target):
            for node in nodes:
                _bind_attributes(node, function, model)
            unit = Unit(function.graph)
            convert_nodes(unit, target, with_shapes=True, is_function=True)
            graph = pack(unit, is_function=True)
            function = ir.Function(*identifier, graph=graph, attributes=function.attributes.values())
            model.functions[identifier] = function
        if function.opset_imports.get("", target) < target:
            function.opset_imports[""] = target


def _changing_nodes(function: ir.Function, target: int) -> list[ir.Node]:
    source = function.opset_imports.get("", target)
    return [node for node in function.all_nodes() if not node.domain and conversions(node.op_type, source, target)]


def _calls(model: ir.Model, function: ir.Function) -> list[ir.Node]:
    return [node for node in Contents(model).nodes if node.op_identifier() == function.identifier()]


def _bind_attributes(node: ir.Node, function: ir.Function, model: ir.Model) -> None:
    """Replace the node's references to the function's attributes by the values that all calls agree on."""
    for name, attribute in list(node.attributes.items()):
        if attribute.ref_attr_name is not None:
            values = _arguments(model, function, attribute.ref_attr_name)
            if len(set(map(repr, values))) > 1:
                raise ModelError(
                    f"the function {function.name!r} cannot be inlined, and the conversion of its {node.op_type} node "
                    f"depends on the attribute {attribute.ref_attr_name!r}, which differs between its calls"
                )
            del node.attributes[name]
            if values and values[0] is not None:
                node.attributes.add(ir.Attr(name, attribute.type, values[0]))


def _arguments(model: ir.Model, function: ir.Function, name: str) -> list[object]:
    """The values that the calls give to an attribute of the function. None stands for no value."""
    default = function.attributes[name].value if name in function.attributes else None
    values: list[object] = []
    for caller in (None, *model.functions.values()):
        for call in (model.graph if caller is None else caller).all_nodes():
            if call.op_identifier() == function.identifier():
                given = call.attributes.get(name)
                if given is not None and given.ref_attr_name is not None and caller is not None:
                    values += _arguments(model, caller, given.ref_attr_name)
                else:
                    values.append(None if given is None else given.value)
    return [default if value is None else value for value in values]
