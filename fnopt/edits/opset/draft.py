"""A node that is being converted to another opset, and the nodes that its conversion adds around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.edits.opset.definitions import function_body
from fnopt.edits.opset.table import InexpressibleError, conversions
from fnopt.errors import listing
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.kernels.signature import Signature, signature

_FIRST_WITH_CAST_LIKE = 15


class Draft:
    """A node being converted. Steps edit its operator, operands and attributes, and may add nodes around it."""

    def __init__(self, site: Site, op: str, opset: int, inputs: Sequence[Value], attrs: dict[str, Any]) -> None:
        self.site, self.constants, self.target = site, site.inference.working.constants, site.target
        self.op = self.first_op = op
        self.opset = opset
        """The opset that it is spelled in. During a conversion, the one that the conversion leads to."""
        self.inputs = list(inputs)
        self.outputs: list[Value] = []
        self.attrs = {name: value for name, value in attrs.items() if not isinstance(value, Graph)}
        """The attributes that are written out, without subgraphs."""
        self.bodies = {name: [value] for name, value in attrs.items() if isinstance(value, Graph)}

    def finish(self) -> Node:
        """Apply each step up to the target opset, and put the node into the graph."""
        while (self.site.lowers or self.opset <= self.target) and (
            steps := conversions(self.op, self.opset, self.target)
        ):
            self.opset = steps[0].opset
            assert steps[0].convert is not None
            steps[0].convert(self)
        while self.inputs and self.inputs[-1] is ABSENT and self.op != "Loop":
            self.inputs.pop()
        known = signature(self.op, self.target)
        if self.site.lowers and known is not None:
            self._require_support(known)
        elif self.opset > self.target or known is None or not fits(known, self.inputs, [*self.attrs, *self.bodies]):
            raise InexpressibleError(f"has operands or attributes that opset {self.target} has no place for")
        return self.site.place(known, self)

    def _require_support(self, known: Signature) -> None:
        """Raise InexpressibleError if the node uses anything that came after the target opset."""
        own = "" if self.op == self.site.old.op_type else f" in a {self.op} that it needs"
        if newer := [name for name in self.attrs if name not in known.attributes]:
            raise InexpressibleError(f"has the attribute {newer[0]}{own}, which opset {self.target} lacks")
        if len(self.inputs) not in known.input_counts or len(self.outputs) not in known.output_counts:
            raise InexpressibleError(f"has inputs or outputs{own} that opset {self.target} has no place for")
        inputs, outputs = ([value.dtype for value in side] for side in (self.inputs, self.outputs))
        if not known.allows(inputs, outputs):
            types = listing(dict.fromkeys(dtype.name.lower() for dtype in (*inputs, *outputs) if dtype))
            raise InexpressibleError(f"works on {types}{own}, which opset {self.target} does not allow for it")

    def expand_function(self, opset: int) -> None:
        """Replace the node by the body with which the specification defines its operator in this opset."""
        known = signature(self.op, opset)
        if known is None or not fits(known, self.inputs, list(self.attrs)):
            raise InexpressibleError(f"has operands or attributes that opset {opset} has no place for")
        nodes, names, self.opset = function_body(known, self.inputs, len(self.outputs), self.attrs)
        values = dict(zip(names[0], self.inputs, strict=False))
        for op, operands, results, attrs in nodes:
            if op == "Constant":
                values[results[0]] = self.constants.of_tensor(attrs["value"])
            else:
                made = self.add_node(
                    op, [values.get(name, ABSENT) for name in operands], [Value() for _ in results], attrs
                )
                values.update(zip(results, made, strict=True))
        for name, output in zip(names[1][1:], self.outputs[1:], strict=False):
            if output.name != "":
                self.add_node("Identity", [values[name]], [output], {})
        del self.outputs[1:]
        self.become("Identity", values[names[1][0]])

    def input(self, index: int) -> Value:
        return self.inputs[index] if index < len(self.inputs) else ABSENT

    def set_input(self, index: int, value: Value) -> None:
        self.inputs += [ABSENT] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def become(self, op: str, *inputs: Value, **attrs: Any) -> None:
        """Turn the node into another operation with the same outputs."""
        other = Draft(self.site, op, self.opset, inputs, attrs)
        self.op, self.inputs, self.attrs, self.bodies = op, other.inputs, other.attrs, other.bodies

    def add(self, op: str, *inputs: Value, opset: int | None = None, **attrs: Any) -> Value:
        """Add a helper node, written for this step's opset or for `opset`. It is then converted too."""
        return self.add_node(op, inputs, [Value()], attrs, opset)[0]

    def add_node(
        self, op: str, inputs: Sequence[Value], outputs: list[Value], attrs: dict[str, Any], opset: int | None = None
    ) -> list[Value]:
        helper = Draft(self.site, op, opset or self.opset, inputs, attrs)
        helper.outputs = list(outputs)
        helper.finish()
        self.site.infer_stale_nodes()
        return outputs

    def follow_with(self, op: str, *operands: Value, index: int = 0, opset: int | None = None, **attrs: Any) -> None:
        """Pass an output through one more node before its readers get it."""
        result, inner = self.take_output(index)
        self.add_node(op, [inner, *operands], [result], attrs, opset)

    def take_output(self, index: int = 0) -> tuple[Value, Value]:
        """Give the node a new output. Return the old one, which another node must now compute, and the new one."""
        result, self.outputs[index] = self.outputs[index], Value()
        return result, self.outputs[index]

    def is_read(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index].uses)

    def ints(self, *items: int) -> Value:
        return self.constants.of_ints(items)

    def floats(self, numbers: Any) -> Value:
        return self.constants.of_array(numbers, ir.DataType.FLOAT)

    def scalar_like(self, model: Value, number: float) -> Value:
        """Return `number` in the floating-point type of `model`, even if that type is unknown."""
        if model.dtype is not None:
            with np.errstate(over="ignore"):
                return self.constants.of_array(number, model.dtype)
        if self.target >= _FIRST_WITH_CAST_LIKE:
            return self.add("CastLike", self.floats(number), model, opset=_FIRST_WITH_CAST_LIKE)
        # Padding an empty slice gives a zero of the right type, and Gemm can multiply by a float attribute.
        empty = self.add("Slice", self.add("Flatten", model, axis=0, opset=7), starts=[0], ends=[0], axes=[1], opset=7)
        zero = self.add("Pad", empty, pads=[0, 0, 0, 1], opset=7)
        one = self.add("Exp", zero, opset=7)
        return self.add("Squeeze", self.add("Gemm", one, one, zero, alpha=number, opset=7), axes=[0, 1], opset=7)

    def subgraph(self, build: Callable[..., Sequence[Value]], *input_types: ir.DataType) -> Graph:
        """Build a body with scalar inputs of these types, whose outputs are what `build` returns for them."""
        site, outer = self.site, self.site.graph
        body = site.graph = Graph(None, outer)
        for dtype in input_types:
            value = Value(origin=ir.Value(name=dtype.name.lower(), type=ir.TensorType(dtype), shape=ir.Shape([])))
            value.graph, value.dtype, value.shape = body, dtype, ()
            body.inputs.append(value)
        results = build(*body.inputs)
        body.result, body.output_count, site.graph = Node(body, None, results, {}, 0), len(results), outer
        return body


class Site:
    """The position of a source node in its graph, where the nodes that replace it go."""

    def __init__(self, old: Node, target: int, inference: Inference) -> None:
        self.old, self.graph, self.target, self.inference = old, old.graph, target, inference
        self.lowers = target < inference.working.opset
        self.nodes: list[Node] = []

    def place(self, known: Signature, draft: Draft) -> Node:
        node = Node(self.graph, known, draft.inputs, known.defaults | draft.attrs, self.old.position)
        node.attributes = [ir.Attr(name, known.attributes[name], value) for name, value in draft.attrs.items()]
        node.name = f"{self.old.label}/{known.op}"
        node.adopt(draft.bodies)
        for body in node.subgraphs():
            body.parent = self.graph
        node.outputs = draft.outputs
        for value in node.outputs:
            value.producer = node
        declared = node.inputs[0].origin if known.op in ("Shape", "Size") and node.inputs[0].producer else None
        if declared is not None and not declared.is_graph_output():
            declared.shape = None  # ONNX Runtime would fold the new node by this note, which may be wrong
        self.graph.nodes.append(node)
        self.nodes.append(node)
        self.inference.infer(node, learn=False)
        return node

    def infer_stale_nodes(self) -> None:
        """Derive the facts again for the nodes that were placed before what they read."""
        while stale := [node for node in self.nodes if node.inferred < 0]:
            for node in stale:
                self.inference.infer(node, learn=False)


def fits(known: Signature, inputs: Sequence[Value], attributes: Sequence[str]) -> bool:
    """Tell whether the operator accepts this number of inputs and these attributes, and requires no others."""
    return len(inputs) in known.input_counts and known.required <= set(attributes) <= known.attributes.keys()
