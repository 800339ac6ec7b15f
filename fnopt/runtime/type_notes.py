"""Correcting the element types that a model declares, where its nodes compute another.

Converters to float16 often change a note in `value_info` and not the node, and ONNX Runtime then refuses the file.
Only the types of the main graph's inputs and of tensors' data are believed here. Shapes play no part.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx
import onnx_ir as ir

from fnopt.errors import listing
from fnopt.graph.from_ir import SUBGRAPH, bind_attributes, constant_tensor, graphs_in
from fnopt.graph.nodes import CONTROL_FLOW
from fnopt.kernels.signature import Signature, any_signature
from fnopt.model.extra_fields import innermost_type
from fnopt.model.lists import attribute_key, write_attribute

ElementType: TypeAlias = ir.DataType | None
"""The element type of a tensor, or of the tensors in a sequence or an optional. It is None where it is unknown."""

_CONTAINERS = {
    *("ConcatFromSequence", "Optional", "OptionalGetElement"),
    *("SequenceAt", "SequenceConstruct", "SplitToSequence"),
}
"""Operators that put their first input's tensors into a sequence or an optional, or take them out of one."""


def repair_type_notes(model: ir.Model) -> list[str]:
    """Correct the declared element types in all of `model`'s graphs and functions. Return notes for the report.

    No node changes, so an output of the main graph that is declared wrongly gets the type that it really has.
    """
    derivation = _Derivation(model)
    derivation.graph(model.graph, [_declared(value) for value in model.graph.inputs], _Scope(model.opset_imports))
    notes, inner = [], []
    for value, dtypes in derivation.found.items():
        declared = _declared(value)
        if declared is None or dtypes == {declared}:
            continue
        if len(dtypes) > 1:  # it is in a function, whose calls differ
            value.type = value.shape = None
        else:
            value.type = _with_element_type(value.type, dtype := dtypes.pop())
            if value.graph is model.graph and value.is_graph_output():
                notes.append(
                    f"The output {value.name!r} was declared as {declared.name.lower()}, but the model computes it as "
                    f"{dtype.name.lower()}. ONNX Runtime refuses that, so the declaration is corrected."
                )
                continue
        inner.append(value.name)
    if inner:
        notes.append(f"Element types that the model declared wrongly are corrected: {listing(inner)}.")
    return notes


@dataclass
class _Scope:
    """Derives the types in the main graph or in one call of a function, and in their subgraphs."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, ir.Attr] | None = None
    """The attributes of the call."""
    types: dict[ir.Value | None, ElementType] = field(default_factory=dict)


class _Derivation:
    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._results: dict[Hashable, list[ElementType]] = {}
        self.found: dict[ir.Value, set[ir.DataType]] = {}
        """The types of the values that declare one. In a function, each call may give a value another."""

    def graph(self, graph: ir.Graph, input_types: Sequence[ElementType], scope: _Scope) -> list[ElementType]:
        """Return the types of the graph's outputs."""
        self._record(graph.inputs, input_types, scope)
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                self._record([value], [value.const_value.dtype], scope)
        for node in graph:
            self._record(node.outputs, self._node(node, scope), scope)
        return [scope.types.get(value) for value in graph.outputs]

    def _record(self, values: Sequence[ir.Value], dtypes: Sequence[ElementType], scope: _Scope) -> None:
        for value, dtype in zip(values, dtypes, strict=False):
            scope.types[value] = dtype
            if dtype and value.type is not None:
                self.found.setdefault(value, set()).add(dtype)

    def _node(self, node: ir.Node, scope: _Scope) -> list[ElementType]:
        inputs = [scope.types.get(value) for value in node.inputs]
        attributes = list(node.attributes.data.values())
        if scope.arguments is not None:
            attributes = bind_attributes(attributes, scope.arguments)
        if self._functions and (function := self._functions.get(node.op_identifier())) is not None:
            return self._call(function, inputs, attributes)
        op = "" if node.domain else node.op_type
        if op == "Constant":
            tensor = constant_tensor(attributes)
            return [] if tensor is None else [tensor.dtype]
        if op in _CONTAINERS and inputs:
            return inputs[:1]
        opset = scope.opsets.get(node.domain, 0)
        if bodies := [body for each in attributes if each.type in SUBGRAPH and each.value for body in graphs_in(each)]:
            if op in CONTROL_FLOW:
                return self._control_flow(op, opset, bodies, inputs, scope)
            for body in bodies:  # what an unknown operator hands its subgraph, only the subgraph says
                self.graph(body, [_declared(value) for value in body.inputs], scope)
        known = any_signature(node.op_type, opset, node.domain)
        if known is None:
            return []
        outputs = known.output_types(inputs, len(node.outputs))
        if None in outputs and not bodies:
            inferred = self._infer(known, node, opset, inputs, attributes)
            return [own or other for own, other in zip(outputs, inferred, strict=True)]
        return outputs

    def _control_flow(
        self, op: str, opset: int, bodies: list[ir.Graph], inputs: list[ElementType], scope: _Scope
    ) -> list[ElementType]:
        if op == "If":
            branches = (self.graph(body, [], scope) for body in bodies)
            choices = ({dtype for dtype in column if dtype} for column in zip(*branches, strict=False))
            return [dtypes.pop() if len(dtypes) == 1 else None for dtypes in choices]
        if op == "Loop":
            return self.graph(bodies[0], [ir.DataType.INT64, ir.DataType.BOOL, *inputs[2:]], scope)[1:]
        # The first Scan takes the sequences' lengths first.
        return self.graph(bodies[0], inputs[1:] if op == "Scan" and opset < 9 else inputs, scope)

    def _call(self, function: ir.Function, inputs: list[ElementType], attributes: list[ir.Attr]) -> list[ElementType]:
        key = function.identifier(), tuple(inputs), tuple(map(attribute_key, attributes))
        if key not in self._results:
            defaults = [attribute for attribute in function.attributes.values() if attribute.value is not None]
            scope = _Scope(function.opset_imports, {each.name: each for each in (*defaults, *attributes)})
            self._results[key] = []  # ends the recursion, should the function call itself
            self._results[key] = self.graph(function.graph, inputs, scope)
        return self._results[key]

    def _infer(
        self, known: Signature, node: ir.Node, opset: int, inputs: list[ElementType], attributes: list[ir.Attr]
    ) -> list[ElementType]:
        """Infer the output types with onnx, for an operator such as Cast whose attributes decide them."""
        names = ["" if value is None else f"input{index}" for index, value in enumerate(node.inputs)]
        key = known, opset, tuple(names), tuple(inputs), len(node.outputs), tuple(map(attribute_key, attributes))
        if key not in self._results:
            proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names)
            proto.output.extend(f"output{index}" for index in range(len(node.outputs)))
            found = _infer_with_onnx(known.schema, proto, opset, inputs, attributes) if known.schema else {}
            self._results[key] = [_element_type(found.get(name)) for name in proto.output]
        return self._results[key]


def _infer_with_onnx(
    schema: onnx.defs.OpSchema, proto: onnx.NodeProto, opset: int, inputs: list[ElementType], attributes: list[ir.Attr]
) -> dict[str, onnx.TypeProto]:
    if not all(dtype for name, dtype in zip(proto.input, inputs, strict=True) if name):
        return {}
    types = {
        name: onnx.helper.make_tensor_type_proto(dtype, None)
        for name, dtype in zip(proto.input, inputs, strict=True)
        if dtype
    }
    for attribute in attributes:
        write_attribute(proto.attribute.add(), attribute)
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, proto, types, opset_imports=[onnx.helper.make_opsetid(proto.domain, opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}


def _element_type(proto: onnx.TypeProto | None) -> ElementType:
    return None if proto is None else ir.DataType(innermost_type(proto).tensor_type.elem_type) or None


def _declared(value: ir.Value) -> ElementType:
    inner = value.type
    while isinstance(inner, ir.SequenceType | ir.OptionalType):
        inner = inner.elem_type
    return inner.dtype or None if isinstance(inner, ir.TensorType | ir.SparseTensorType) else None


def _with_element_type(declared: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    """Return a new type object, since other values may share the declared one."""
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        return type(declared)(_with_element_type(declared.elem_type, dtype), denotation=declared.denotation)
    assert isinstance(declared, ir.TensorType | ir.SparseTensorType)
    return type(declared)(dtype, denotation=declared.denotation)
