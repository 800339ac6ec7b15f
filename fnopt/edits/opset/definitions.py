"""The bodies with which the ONNX specification defines some operators in terms of others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from fnopt.edits.opset.table import InexpressibleError
from fnopt.graph.from_ir import SUBGRAPH, bind_attributes, constant_tensor
from fnopt.graph.nodes import ABSENT, Value
from fnopt.kernels.signature import Signature, node_proto


class BodyNode(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]


def function_body(
    known: Signature, inputs: Sequence[Value], output_count: int, attrs: dict[str, Any]
) -> tuple[list[BodyNode], tuple[Sequence[str], Sequence[str]], int]:
    """Return the body for one node: its nodes, the names of its inputs and outputs, and its opset."""
    schema, given = known.schema, known.defaults | attrs
    assert schema is not None
    missing = InexpressibleError(f"is of an operator that came in opset {known.since}, and fnopt cannot take it apart")
    if versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        content = schema.get_function_with_opset_version(versions[0])  # type: ignore[attr-defined]
    elif versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        names = ["" if value is ABSENT else f"input{index}" for index, value in enumerate(inputs)]
        types = [_type_of(value).SerializeToString() for value in inputs]
        node = node_proto(known, names, output_count, given).SerializeToString()
        content = schema.get_context_dependent_function_with_opset_version(versions[0], node, types)  # type: ignore[attr-defined]
    else:
        raise missing
    proto = onnx.FunctionProto.FromString(content)
    arguments = {name: ir.Attr(name, known.attributes[name], value) for name, value in given.items()}
    nodes = []
    for each in proto.node:
        attributes = bind_attributes(list(map(ir.serde.deserialize_attribute, each.attribute)), arguments)
        if each.domain or any(attribute.type in SUBGRAPH for attribute in attributes):
            raise missing
        values = {attribute.name: attribute.value for attribute in attributes}
        values = {"value": constant_tensor(attributes)} if each.op_type == "Constant" else values
        nodes.append(BodyNode(each.op_type, list(each.input), list(each.output), values))
    if not nodes:
        raise missing
    opset = next((each.version for each in proto.opset_import if not each.domain), versions[0])
    return nodes, (proto.input, proto.output), opset


def _type_of(value: Value) -> onnx.TypeProto:
    if value is ABSENT:
        return onnx.TypeProto()
    if value.dtype is None:
        raise InexpressibleError("cannot be taken apart, as the types of its inputs cannot be derived")
    dims = None if value.shape is None else [dim if isinstance(dim, int) else None for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(value.dtype, dims)
