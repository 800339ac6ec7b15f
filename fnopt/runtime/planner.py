"""Planning a model as the fewest possible sessions of ONNX Runtime, with steps on the host between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnopt.errors import CompileError, UsageError, summary
from fnopt.graph.nodes import Graph, Node, Value
from fnopt.model.memory import collection_paused
from fnopt.runtime.fragments import Fragment, free_values
from fnopt.runtime.interface import Interface, ModelMeta
from fnopt.runtime.interpreter import Interpreter, PlanContext
from fnopt.runtime.ort.empty_operands import GUARDED_LAYERS, guard_recurrent_layers
from fnopt.runtime.ort.support import PASSABLE_TYPES
from fnopt.runtime.placement import SupportCheck, in_rounds
from fnopt.runtime.plan import Placement, Plan, present_run_options
from fnopt.runtime.program import Step
from fnopt.runtime.values import owned

if TYPE_CHECKING:
    from fnopt.runtime.ort.sessions import Session, Sessions


class RefusedModelError(CompileError):
    """ONNX Runtime refuses the nodes that it was given. Another placement may still work."""


def plan(context: PlanContext, make_planner: Callable[[PlanContext], Planner] | None = None) -> Plan:
    """Decide where each node runs, and open the sessions. If there is no way to open any, all is interpreted."""
    with collection_paused():
        planner = (make_planner or Planner)(context) if context.sessions else Interpreter(context)
        planner.derive_shapes()
        graph = planner.working_graph.graph
        interface, meta = Interface.of(graph), ModelMeta.of(context.model)
        if isinstance(planner, Planner) and planner.whole_session():
            return Plan(interface, meta, context.placement, context.opened)
        names = [value.name or "" for value in graph.inputs]
        defaults = {value.name or "": context.weights.array(value) for value in graph.defaults}
        program = planner.program(graph)

    def run(places: Sequence[int], feed: Mapping[str, Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            results = program(*map({**defaults, **feed}.get, names))
        return [owned(results[place]) for place in places]

    return Plan(interface, meta, context.placement, context.opened, run)


class Planner(Interpreter):
    """Groups the nodes that ONNX Runtime can run into sessions, and leaves the others to the interpreter."""

    @functools.cached_property
    def _support(self) -> SupportCheck:
        return SupportCheck(self.inference, self._sessions)

    @property
    def _sessions(self) -> Sessions:
        assert self.context.sessions is not None
        return self.context.sessions

    def whole_session(self) -> Session | None:
        """Open one session for the whole main graph, or return None if ONNX Runtime cannot take all of it."""
        graph = self.working_graph.graph
        if graph.origin is None or not self._support.may_take_whole(graph):
            return None
        nodes = graph.sort()
        interface = [*(value.origin for value in graph.inputs if value.origin), *graph.origin.outputs]
        controlled = [value for node in nodes if self._is_control(node) for value in node.named_outputs]
        fragment = Fragment(nodes, graph.inputs, graph.outputs + controlled, self._support.opsets, interface)
        try:
            return self._open(fragment, nodes, is_alone=True)
        except RefusedModelError:
            return None

    def steps(self, graph: Graph) -> list[Step]:
        return self.steps_of(graph.sort())

    def steps_of(self, nodes: Sequence[Node]) -> list[Step]:
        objections = {}
        for node in nodes:
            self.inference.infer(node)  # ONNX Runtime may have told the types of its inputs by now
            objections[node] = self._support.objection(node)
        steps: list[Step] = []
        for on_host, in_session in in_rounds(objections):
            steps += (self.host_step(node, objections[node] or "") for node in on_host)
            steps += [self._session_step(in_session)] if in_session else []
        return steps

    def _session_step(self, nodes: list[Node]) -> Step:
        members, inputs, outputs = set(nodes), free_values(nodes), results_of(nodes)
        fragment = Fragment(nodes, inputs, outputs, self._support.opsets)
        # A session copies its constants, so those that others read too are handed in with each run.
        shared = fragment.take_weights_as_inputs(
            lambda value: (
                self._sessions.on_cpu_only and value.dtype in PASSABLE_TYPES and _is_read_outside(value, members)
            )
        )
        weights = {name: self.context.weights.array(value) for name, value in shared.items()}
        session = self._open(fragment, nodes, is_alone=False)
        input_names, output_names = fragment.input_names, fragment.output_names

        def run(*arguments: Any) -> Any:
            feed = {name: value for name, value in zip(input_names, arguments, strict=True) if value is not None}
            return session.run(output_names, feed | weights, present_run_options.get())

        return Step(run, inputs, outputs, len(self.context.opened) - 1)

    def _open(self, fragment: Fragment, nodes: Sequence[Node], *, is_alone: bool) -> Session:
        context = self.context
        nodes = [*nodes, *(each for node in nodes for body in node.subgraphs() for each in body.walk())]
        if any(node.op_type in GUARDED_LAYERS for node in nodes):
            guard_recurrent_layers(fragment.proto)
        try:
            session = self._sessions.open(fragment, is_alone=is_alone)
        except (CompileError, UsageError):  # the fault of a device or of a setting, not the model's
            raise
        except Exception as error:
            raise RefusedModelError(f"ONNX Runtime refuses a part of the model: {summary(error)}") from error
        for node in nodes:
            context.placement.append(
                Placement(node.label, node.op_type, "onnxruntime", "it has a kernel", len(context.opened))
            )
        context.opened.append(session)
        return session

    def _is_control(self, node: Node) -> bool:
        """Tell whether the node must run, or was inlined from a call that must, whose name it then starts with."""
        return any(f"{node.name}/".startswith(f"{name}/") for name in self.context.control_rets)


def results_of(nodes: Sequence[Node]) -> list[Value]:
    """Return the values that leave a group of nodes. One that nothing reads does too, so that control nodes run."""
    members = set(nodes)
    return [
        value
        for node in nodes
        for value in node.outputs
        if _is_read_outside(value, members) or (value.name != "" and not any(each.uses for each in node.outputs))
    ]


def _is_read_outside(value: Value, members: set[Node]) -> bool:
    for reader, _ in value.uses:
        node: Node | None = reader
        while node is not None and node not in members:
            node = node.graph.owner
        if node is None:
            return True
    return False
