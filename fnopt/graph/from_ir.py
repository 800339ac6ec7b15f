"""Converting an onnx_ir graph to a working graph. Constant nodes become constants, and calls can be inlined."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import onnx_ir as ir

from fnopt.graph.constants import Constants
from fnopt.graph.functions import merged_opsets
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.sizes import Sizes
from fnopt.kernels.signature import Signature, any_signature
from fnopt.model.weights import Sparse, Weight

UNDERSTOOD_OPSETS = range(7, 30)
"""Broadcasting meant something else before these. Operators that a later opset changes are left alone."""
FIRST_IR_WITH_DEFAULTS = 4
"""Before it, every initializer had to be listed as an input, and was a constant all the same."""

_CONSTANT_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}
SUBGRAPH = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


@dataclass(frozen=True)
class Promises:
    """What the user has promised about the dynamic dimensions of the inputs, and about the model's own notes."""

    nonempty: bool = False
    one_size_per_name: bool = False
    has_right_notes: bool = False
    """Whether the shapes in `value_info` hold for the outputs of the operators that fnopt does not know."""


@dataclass
class _Scope:
    """The values and attributes that are visible in the graph, or in the inlined call, that is being converted."""

    values: dict[ir.Value, Value] = field(default_factory=dict)
    arguments: Mapping[str, ir.Attr] | None = None
    """The attributes of the call. None outside calls."""
    prefix: str = ""


class WorkingGraph:
    """A main graph or a function's body in fnopt's own form, with the opsets, sizes and constants of its subgraphs."""

    def __init__(
        self,
        source: ir.Graph,
        *,
        inline: Mapping[ir.OperatorIdentifier, ir.Function] | None = None,
        opaque: Collection[tuple[str, str]] = (),
        control_nodes: Collection[str] = (),
        kept_names: Collection[str] = (),
        ir_version: int = FIRST_IR_WITH_DEFAULTS,
        sparse_is_constant: bool = False,
        promises: Promises | None = None,
        is_function: bool = False,
    ) -> None:
        """Use the functions of `fnopt.graph.analysis`, which choose these arguments."""
        self.is_function = is_function
        self._inline = inline or {}
        self.opset_imports = merged_opsets(source.opset_imports, self._inline.values())
        """The source's opsets, and those that only the functions to inline import."""
        self.opset = self.opset_imports.get("", 0)
        self.sizes = Sizes()
        self.constants = Constants()
        self.promises = promises or Promises()
        self.control_nodes: set[Node] = set()
        self.kept: list[ir.Value] = []
        """What the main graph's result reads after the outputs."""
        self.inlined_calls = 0
        self.inlined_domains: set[str] = set()
        """The domains that the functions of those calls import."""
        self.opaque = opaque
        self.has_sparse_tensors = False
        self._control_names, self._kept_names = set(control_nodes), kept_names
        self._inputs_are_constants, self._sparse_is_constant = ir_version < FIRST_IR_WITH_DEFAULTS, sparse_is_constant
        self._positions = itertools.count(1)
        self.values: dict[ir.Value, Value] = {}
        """What each value of the source became."""
        self.graph = self._unpack_graph(source, None, _Scope(self.values))

    def _unpack_graph(self, source: ir.Graph, parent: Graph | None, scope: _Scope) -> Graph:
        graph = Graph(source, parent)
        values = scope.values
        for declared in source.inputs:
            if not (self._inputs_are_constants and declared.is_initializer()):
                graph.inputs.append(self._variable(declared, graph, scope))
        for declared in source.initializers.values():
            tensor = declared.const_value
            assert tensor is not None
            is_input = declared.is_graph_input() and not self._inputs_are_constants
            if is_input or self._is_held_back(tensor) or (parent is None and declared.name in self._kept_names):
                graph.defaults.append(values[declared] if is_input else self._variable(declared, graph, scope))
            else:
                values[declared] = self.constants.of_tensor(tensor, declared)
        for node in source:
            self._unpack_node(node, graph, scope)
        if parent is None:
            self.kept = [value for value in values if value.name in self._kept_names and value.graph is source]
        results = [values[value] for value in (*source.outputs, *(() if parent else self.kept))]
        graph.result = Node(graph, None, results, {}, next(self._positions))
        graph.output_count = len(source.outputs)
        return graph

    def _is_held_back(self, tensor: ir.TensorProtocol) -> bool:
        is_sparse = isinstance(tensor, Weight) and isinstance(tensor.data, Sparse)
        self.has_sparse_tensors |= is_sparse
        return is_sparse and not self._sparse_is_constant

    def _variable(self, declared: ir.Value, graph: Graph, scope: _Scope) -> Value:
        value = scope.values[declared] = Value(origin=declared)
        value.graph = graph
        return value

    def _unpack_node(self, source: ir.Node, graph: Graph, scope: _Scope) -> None:
        values, domain, op_type = scope.values, source.domain, source.op_type
        attributes = list(source.attributes.data.values())
        if scope.arguments is not None:
            attributes = bind_attributes(attributes, scope.arguments)
        is_control = source.name in self._control_names and graph.parent is None and scope.arguments is None
        is_plain = not is_control and (domain, op_type) not in self.opaque
        inputs = [ABSENT if value is None else values[value] for value in source.inputs]
        function = self._inline.get(source.op_identifier()) if is_plain and self._inline else None
        if function is not None and _can_inline(source, attributes, function):
            self._unpack_call(source, function, inputs, attributes, graph, scope)
            return
        is_plain = is_plain and not source.overload and not source.device_configurations
        tensor = constant_tensor(attributes) if op_type == "Constant" and is_plain and not domain else None
        if tensor is not None and not self._is_held_back(tensor):
            values[source.outputs[0]] = self.constants.of_tensor(tensor, source.outputs[0])
            return
        bodies = {
            attribute.name: [self._unpack_graph(body, graph, scope) for body in graphs_in(attribute)]
            for attribute in attributes
            if attribute.type in SUBGRAPH and not attribute.is_ref()
        }
        least = 2 if op_type == "Loop" else 0  # its first two inputs are optional, but must be listed
        while len(inputs) > least and inputs[-1] is ABSENT and is_plain and not domain:
            inputs.pop()
        outputs = list(source.outputs)
        while outputs and not outputs[-1].name:
            outputs.pop()
        known = self._understand(source, inputs, outputs, attributes) if is_plain else None
        attrs = known.defaults | {attribute.name: attribute.value for attribute in attributes} if known else {}
        node = Node(graph, known, inputs, attrs, next(self._positions))
        node.origin, node.attributes = source, attributes
        if bodies:
            node.adopt(bodies)
        node.name = source.name and scope.prefix + source.name
        for declared in outputs:
            value = values[declared] = Value(node, declared)
            if scope.arguments is not None:  # a function's notes on shapes need not hold for every call
                value.origin, value.name = None, declared.name and scope.prefix + declared.name
            node.outputs.append(value)
        graph.nodes.append(node)
        if is_control:
            self.control_nodes.add(node)

    def _unpack_call(
        self,
        call: ir.Node,
        function: ir.Function,
        inputs: list[Value],
        attributes: list[ir.Attr],
        graph: Graph,
        scope: _Scope,
    ) -> None:
        self.inlined_calls += 1
        self.inlined_domains.update(function.opset_imports)
        defaults = [attribute for attribute in function.attributes.values() if attribute.value is not None]
        inner = _Scope(
            dict(itertools.zip_longest(function.inputs, inputs, fillvalue=ABSENT)),  # type: ignore[arg-type]
            {attribute.name: attribute for attribute in (*defaults, *attributes)},
            f"{call.name or function.name}/",
        )
        for node in function:
            self._unpack_node(node, graph, inner)
        for declared, formal in zip(call.outputs, function.outputs, strict=False):
            value = scope.values[declared] = inner.values[formal]
            if value.producer and not value.origin and declared.name and scope.arguments is None:
                value.origin, value.name = declared, declared.name

    def _understand(
        self, source: ir.Node, inputs: list[Value], outputs: list[ir.Value], attributes: list[ir.Attr]
    ) -> Signature | None:
        """Return the node's signature if the node fits it, so that rules can rely on its inputs and attributes."""
        if not source.domain and self.opset < UNDERSTOOD_OPSETS.start:
            return None
        known = any_signature(source.op_type, self.opset_imports.get(source.domain, 0), source.domain)
        if known is None or known.since >= UNDERSTOOD_OPSETS.stop:
            return None
        if len(inputs) not in known.input_counts or len(outputs) not in known.output_counts:
            return None
        if ABSENT in inputs and any(inputs[index] is ABSENT for index in known.required_inputs):
            return None
        for attribute in attributes:
            if known.attributes.get(attribute.name) != attribute.type or attribute.value is None:
                return None
        if known.required and not known.required.issubset(attribute.name for attribute in attributes):
            return None
        return known


def bind_attributes(attributes: list[ir.Attr], arguments: Mapping[str, ir.Attr]) -> list[ir.Attr]:
    """Replace each attribute reference by the caller's attribute, or drop it if the caller gives none."""
    bound = [attribute for attribute in attributes if attribute.ref_attr_name is None]
    for attribute in attributes:
        if attribute.ref_attr_name is not None and (given := arguments.get(attribute.ref_attr_name)):
            bound.append(ir.Attr(attribute.name, given.type, given.value, given.ref_attr_name))
    return bound


def _can_inline(call: ir.Node, attributes: list[ir.Attr], function: ir.Function) -> bool:
    fits = len(call.inputs) <= len(function.inputs) and len(call.outputs) <= len(function.outputs)
    return fits and not any(attribute.type in SUBGRAPH for attribute in attributes)


def constant_tensor(attributes: list[ir.Attr]) -> ir.TensorProtocol | None:
    if len(attributes) != 1 or (value := attributes[0].value) is None:
        return None
    name = attributes[0].name
    if attributes[0].type == ir.AttributeType.TENSOR:
        return cast(ir.TensorProtocol, value)
    if name in ("value_string", "value_strings"):
        return ir.StringTensor(np.vectorize(str.encode, [object])(np.array(value, object)))
    return ir.Tensor(np.array(value, _CONSTANT_TYPES[name])) if name in _CONSTANT_TYPES else None


def graphs_in(attribute: ir.Attr) -> tuple[ir.Graph, ...]:
    return (attribute.as_graph(),) if attribute.type == ir.AttributeType.GRAPH else attribute.as_graphs()
