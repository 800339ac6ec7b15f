"""Planning a model as a program that runs each node on the host: in a host kernel, or else on NumPy."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from fnopt.errors import CompileError, ModelError
from fnopt.graph.analysis import call_graph, working_graph
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import ABSENT, CONTROL_FLOW, Graph, Node, Value
from fnopt.kernels import find_kernel, ml
from fnopt.kernels.reference import evaluator
from fnopt.kernels.refusals import refusal
from fnopt.kernels.signature import Signature, signature
from fnopt.kernels.table import Kernel
from fnopt.runtime.arguments import type_name
from fnopt.runtime.control import control_kernel
from fnopt.runtime.fragments import Fragment, free_values
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.host_call import HostCalls
from fnopt.runtime.ort.float16_chains import in_single_precision
from fnopt.runtime.plan import Placement
from fnopt.runtime.program import Program, Step
from fnopt.runtime.weight_store import WeightStore

if TYPE_CHECKING:
    from fnopt.runtime.ort.sessions import Sessions


@dataclass
class PlanContext:
    """The inputs and the growing results of planning, which a model shares with the functions that it calls."""

    model: ir.Model
    host_kernels: Mapping[Operator, HostKernel]
    sessions: Sessions | None = None
    control_rets: Collection[str] = ()
    weights: WeightStore = field(default_factory=WeightStore)
    placement: list[Placement] = field(default_factory=list)
    opened: list[Any] = field(default_factory=list)
    """The sessions, by their numbers."""


class Interpreter:
    """Plans the model's main graph, or else a `source` that holds one call of `callee`."""

    def __init__(self, context: PlanContext, source: ir.Graph | None = None, callee: ir.Function | None = None) -> None:
        self.context, host_ops = context, context.host_kernels.keys()
        if source is None or callee is None:
            self.working_graph = working_graph(context.model, "run", host_ops=host_ops)
        else:
            self.working_graph = call_graph(source, callee, host_ops)
        self._calls = HostCalls(context.host_kernels, self.working_graph.sizes)
        self.inference = Inference(self.working_graph, declare=self._calls.declare)

    def derive_shapes(self) -> None:
        self.inference.derive()

    def program(self, graph: Graph, captures: Sequence[Value] = ()) -> Program:
        """Return a program whose arguments are the graph's inputs, followed by the outer values in `captures`."""
        return Program([*graph.inputs, *captures], self.steps(graph), graph.outputs, self.context.weights.array)

    def steps(self, graph: Graph) -> list[Step]:
        return [in_single_precision(self.host_step(node, "everything is interpreted")) for node in graph.sort()]

    def host_step(self, node: Node, reason: str) -> Step:
        if (node.domain, node.op_type) in self.context.host_kernels:
            placement = Placement(node.label, node.op_type, "host kernel", "one is registered for it")
            self.context.placement.append(placement)
            return Step(self.host_call(node), node.inputs, node.outputs, node)
        self.context.placement.append(Placement(node.label, node.op_type, "interpreter", reason))
        inputs: Sequence[Value] = node.inputs
        callee = self.context.model.functions.get(node.origin.op_identifier()) if node.origin else None
        standard = self._signature(node)
        if callee is not None:
            kernel = self._function_kernel(node, callee)
        elif standard and node.op_type in CONTROL_FLOW:
            captures = list(dict.fromkeys(value for body in node.subgraphs() for value in body.captures()))
            bodies = {name: self.program(body, captures) for name, (body,) in node.bodies.items()}
            kernel, inputs = control_kernel(node, bodies, self.working_graph.opset), [*inputs, *captures]
        elif standard:
            kernel = _standard_kernel(node, standard)
        else:
            inputs = free_values([node])
            kernel = self._reference_kernel(node, inputs)
        return Step(kernel, inputs, node.outputs, node)

    def host_call(self, node: Node) -> Kernel:
        return self._calls[node]

    def _signature(self, node: Node) -> Signature | None:
        if node.domain not in ("", ml.DOMAIN) or node.op_type == "Constant":
            return None
        return signature(node.op_type, self.working_graph.opset_imports.get(node.domain, 0), node.domain)

    def _function_kernel(self, call: Node, callee: ir.Function) -> Kernel:
        """Return a kernel that calls a function which could not be inlined, as when it has an opset of its own."""
        if call.bodies or len(call.inputs) > len(callee.inputs) or len(call.outputs) > len(callee.outputs):
            raise CompileError(f"{call.describe()} hands its function a subgraph, or more than it takes")
        inputs = [
            None if value is ABSENT else ir.Value(name=f"input{index}", type=_tensor_type(value))
            for index, value in enumerate(call.inputs)
        ]
        outputs = [ir.Value(name=f"output{index}") for index in range(len(call.outputs))]
        node = ir.Node(callee.domain, callee.name, inputs, call.attributes, overload=callee.overload, outputs=outputs)
        node.name = call.label
        source = ir.Graph(
            [value for value in inputs if value], outputs, nodes=[node], opset_imports=callee.opset_imports
        )
        planner = type(self)(self.context, source, callee)
        planner.derive_shapes()
        program = planner.program(planner.working_graph.graph)
        return lambda *arguments: program(*(a for a, value in zip(arguments, inputs, strict=True) if value))

    def _reference_kernel(self, node: Node, inputs: list[Value]) -> Kernel:
        fragment = Fragment([node], inputs, node.named_outputs, self.working_graph.opset_imports)
        weights, graph = fragment.take_weights_as_inputs(), fragment.proto.graph
        for attribute in graph.node[0].attribute:
            if attribute.HasField("g"):  # some operators there hide the outer graph from their bodies
                attribute.g.initializer.extend(graph.initializer)
        try:
            run = evaluator(graph, [*fragment.input_names, *weights], dict(self.working_graph.opset_imports))
        except Exception as error:
            raise CompileError(
                f"nothing implements {node.describe()}, which takes ({', '.join(map(_type_text, node.inputs))}); "
                f"write it in Python, with @fnopt.host_kernel({node.domain!r}, {node.op_type!r}), "
                "and give it in host_kernels"
            ) from error
        arrays = [self.context.weights.array(value) for value in weights.values()]

        def kernel(*arguments: Any) -> list[Any]:
            results = iter(run(*arguments, *arrays))
            return [None if value.name == "" else next(results) for value in node.outputs]

        return kernel


def _standard_kernel(node: Node, known: Signature) -> Kernel:
    attributes = {attribute.name: attribute.value for attribute in node.attributes}
    if misfit := known.misfit([value.dtype for value in node.inputs]):
        raise ModelError(f"{node.describe()} is not valid: {misfit}")
    if reason := refusal(known, attributes):
        raise CompileError(f"{node.describe()} cannot be interpreted: {reason}")
    kernel = find_kernel(known.op, known.since, attributes, len(node.outputs), node.domain)
    if known.op != "DictVectorizer":
        return kernel
    declared = node.inputs[0].type  # the values of a dict have no element type of their own
    dtype = ir.DataType(declared.map_type.value_type.tensor_type.elem_type if declared else ir.DataType.FLOAT).numpy()
    return lambda mapping: [kernel(mapping)[0].astype(dtype)]


def _tensor_type(value: Value) -> ir.TensorType | None:
    return None if value.dtype is None else ir.TensorType(value.dtype)


def _type_text(value: Value) -> str:
    if value.dtype is not None:
        return value.dtype.numpy().name
    return "absent" if value is ABSENT else type_name(value.type) if value.type else "unknown"
