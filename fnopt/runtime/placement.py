"""Deciding where each node runs."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from fnopt.errors import CompileError
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.model.lists import attribute_key
from fnopt.runtime.fragments import Fragment, free_values
from fnopt.runtime.ort import messages
from fnopt.runtime.ort.deviations import deviation
from fnopt.runtime.ort.support import NEWEST_OPSET, is_passable, is_too_new, runtime_opsets

if TYPE_CHECKING:
    from fnopt.runtime.ort.sessions import Sessions


class Judge:
    """Knows which nodes of one unit ONNX Runtime should get."""

    def __init__(self, inference: Inference, sessions: Sessions) -> None:
        self._inference, self._unit, self._sessions = inference, inference.unit, sessions
        self.opsets = runtime_opsets(self._unit.opset_imports)
        self._trials: dict[Hashable, str | list[str]] = {}

    def may_take_whole(self, graph: Graph) -> bool:
        """Whether it is worth trying, which saves a trial for each kind of node."""
        has_passable_ends = all(
            is_passable(value) for value in (*graph.inputs, *graph.outputs) if value.dtype or value.type
        )
        return has_passable_ends and not any(map(self._standing_objection, graph.walk()))

    def objection(self, node: Node) -> str | None:
        """Why ONNX Runtime should not get `node`. If it may, it also tells the types that inference could not."""
        inner = (each for body in node.subgraphs() for each in body.walk())
        if own := self._standing_objection(node):
            return own
        if culprit := next((each for each in inner if self._standing_objection(each)), None):
            return f"{culprit.describe()} in its body is not for ONNX Runtime"
        inputs, outputs = free_values([node]), node.named_outputs
        if stranger := next((value for value in inputs if not is_passable(value)), None):
            return f"its input {stranger.name!r} has a type that is unknown or cannot be handed to ONNX Runtime"
        outcome = self._trial(node, inputs, outputs)
        if isinstance(outcome, str):
            return outcome
        for value, name in zip(outputs, outcome, strict=True):
            if value.dtype is None and value.type is None:
                self._record_type(value, name)
        if stranger := next((value for value in outputs if not is_passable(value)), None):
            return f"its output {stranger.name!r} has a type that cannot be taken from ONNX Runtime"
        return None

    def _standing_objection(self, node: Node) -> str | None:
        if (node.domain, node.op_type) in self._unit.opaque:
            return "a host kernel is registered for it"
        if is_too_new(node, self._unit.opset):
            return f"it is of opset {self._unit.opset}, and ONNX Runtime stops at {NEWEST_OPSET}"
        return deviation(node)

    def _trial(self, node: Node, inputs: list[Value], outputs: list[Value]) -> str | list[str]:
        """The outputs' types, or why a session of this one node fails. ONNX Runtime's list of kernels misses some."""
        kinds = tuple(v.dtype or (v.type and v.type.SerializeToString()) for v in node.inputs if v is not ABSENT)
        settings = tuple(map(attribute_key, node.attributes))
        key = node.domain, node.op_type, kinds, settings, tuple(value.rank for value in node.inputs), len(outputs)
        if key not in self._trials:
            fragment = Fragment([node], inputs, outputs, self.opsets)
            fragment.take_weights_as_inputs()
            try:
                self._trials[key] = [
                    output.type for output in self._sessions.open_lightly(fragment.proto).get_outputs()
                ]
            except CompileError:
                raise
            except Exception as error:
                self._trials[key] = messages.why_refused(error)
        return self._trials[key]

    def _record_type(self, value: Value, name: str) -> None:
        text = re.sub(r"tensor\((\w+)\)", r"\1[]", name)
        (declared,) = onnx.parser.parse_graph(f"g ({text} x) => () {{}}").input
        if declared.type.HasField("tensor_type"):
            self._inference.record(value, ir.DataType(declared.type.tensor_type.elem_type), value.shape)
        else:
            value.type = declared.type


def stages(objections: Mapping[Node, str | None]) -> list[tuple[list[Node], list[Node]]]:
    """Rounds of host nodes and then one session's. Each node is as early as it can be, so the rounds are fewest."""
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
