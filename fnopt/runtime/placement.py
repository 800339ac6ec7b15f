"""Deciding where each node runs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from fnopt.graph.inference import Inference
from fnopt.graph.nodes import Graph, Node, Value
from fnopt.runtime.fragments import free_values
from fnopt.runtime.ort.deviations import deviation
from fnopt.runtime.ort.node_sessions import NodeSessions, output_types
from fnopt.runtime.ort.support import NEWEST_OPSET, is_passable, is_too_new, runtime_opsets

if TYPE_CHECKING:
    from fnopt.runtime.ort.sessions import Sessions


class SupportCheck:
    """Finds out which nodes of one working graph ONNX Runtime can run correctly."""

    def __init__(self, inference: Inference, sessions: Sessions) -> None:
        self._inference, self._working_graph = inference, inference.working
        self.opsets = runtime_opsets(self._working_graph.opset_imports)
        self._trials = NodeSessions(sessions, output_types)  # ONNX Runtime's own list of kernels misses some.

    def may_take_whole(self, graph: Graph) -> bool:
        """Tell whether one session of the whole graph is worth trying, which saves a trial for each kind of node."""
        has_passable_ends = all(
            is_passable(value) for value in (*graph.inputs, *graph.outputs) if value.dtype or value.type
        )
        return has_passable_ends and not any(map(self._known_objection, graph.walk()))

    def objection(self, node: Node) -> str | None:
        """Return why ONNX Runtime cannot run `node`. If it can, record the output types that inference did not find."""
        inner = (each for body in node.subgraphs() for each in body.walk())
        if own := self._known_objection(node):
            return own
        if culprit := next((each for each in inner if self._known_objection(each)), None):
            return f"{culprit.describe()} in its body is not for ONNX Runtime"
        inputs, outputs = free_values([node]), node.named_outputs
        if unfit := next((value for value in inputs if not is_passable(value)), None):
            return f"its input {unfit.name!r} has a type that is unknown or cannot be handed to ONNX Runtime"
        outcome = self._trials.get(node, node.inputs, self.opsets)
        if isinstance(outcome, str):
            return outcome
        for value, name in zip(outputs, outcome, strict=True):
            if value.dtype is None and value.type is None:
                self._record_type(value, name)
        if unfit := next((value for value in outputs if not is_passable(value)), None):
            return f"its output {unfit.name!r} has a type that cannot be taken from ONNX Runtime"
        return None

    def _known_objection(self, node: Node) -> str | None:
        if (node.domain, node.op_type) in self._working_graph.opaque:
            return "a host kernel is registered for it"
        if is_too_new(node, self._working_graph.opset):
            return f"it is of opset {self._working_graph.opset}, and ONNX Runtime stops at {NEWEST_OPSET}"
        return deviation(node)

    def _record_type(self, value: Value, name: str) -> None:
        text = re.sub(r"tensor\((\w+)\)", r"\1[]", name)
        (declared,) = onnx.parser.parse_graph(f"g ({text} x) => () {{}}").input
        if declared.type.HasField("tensor_type"):
            self._inference.record(value, ir.DataType(declared.type.tensor_type.elem_type), value.shape)
        else:
            value.type = declared.type


def in_rounds(objections: Mapping[Node, str | None]) -> list[tuple[list[Node], list[Node]]]:
    """Split the nodes into the fewest rounds, each a list of host nodes and then the nodes of one session."""
    rounds: list[tuple[list[Node], list[Node]]] = []
    numbers: dict[Node, int] = {}
    for node, objection in objections.items():
        on_host = objection is not None
        sources = (value.producer for value in node.reads() if value.producer in numbers)
        number = numbers[node] = max(
            (numbers[s] + (on_host and objections[s] is None) for s in sources if s), default=0
        )
        if number == len(rounds):
            rounds.append(([], []))
        rounds[number][not on_host].append(node)
    return rounds
