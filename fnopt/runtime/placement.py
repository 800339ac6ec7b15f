"""Deciding where each node runs."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from fnopt.errors import CompileError
from fnopt.graph.from_ir import WorkingGraph
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.operators import NEWEST_RUNTIME_OPSET
from fnopt.kernels.signature import signature
from fnopt.model.lists import attribute_key
from fnopt.runtime.deviations import deviation
from fnopt.runtime.fragments import Fragment, free_values

if TYPE_CHECKING:
    from fnopt.runtime.sessions import Sessions

PASSABLE_TYPES = {dtype for dtype in ir.DataType if 0 < dtype <= ir.DataType.UINT64}
"""The element types that can be handed to a session and taken from it."""


class Judge:
    """Knows which nodes of one unit ONNX Runtime should get."""

    def __init__(self, inference: Inference, sessions: Sessions) -> None:
        self._inference, self._unit, self._sessions = inference, inference.unit, sessions
        self.opsets = runtime_opsets(self._unit)
        self._trials: dict[Hashable, str | list[str]] = {}

    def may_take_whole(self, graph: Graph) -> bool:
        """Whether it is worth trying, which saves a trial for each kind of node."""
        is_passable = all(_is_passable(value) for value in (*graph.inputs, *graph.outputs) if value.dtype or value.type)
        return is_passable and not any(map(self._standing_objection, graph.walk()))

    def objection(self, node: Node) -> str | None:
        """Why ONNX Runtime should not get `node`. If it may, it also tells the types that inference could not."""
        inner = (each for body in node.subgraphs() for each in body.walk())
        if own := self._standing_objection(node):
            return own
        if culprit := next((each for each in inner if self._standing_objection(each)), None):
            return f"{culprit.describe()} in its body is not for ONNX Runtime"
        inputs, outputs = free_values([node]), node.named_outputs
        if stranger := next((value for value in inputs if not _is_passable(value)), None):
            return f"its input {stranger.name!r} has a type that is unknown or cannot be handed to ONNX Runtime"
        outcome = self._trial(node, inputs, outputs)
        if isinstance(outcome, str):
            return outcome
        for value, name in zip(outputs, outcome, strict=True):
            if value.dtype is None and value.type is None:
                self._record_type(value, name)
        if stranger := next((value for value in outputs if not _is_passable(value)), None):
            return f"its output {stranger.name!r} has a type that cannot be taken from ONNX Runtime"
        return None

    def _standing_objection(self, node: Node) -> str | None:
        if (node.domain, node.op_type) in self._unit.opaque:
            return "a host kernel is registered for it"
        if is_too_new(node, self._unit):
            return f"it is of opset {self._unit.opset}, and ONNX Runtime stops at {NEWEST_RUNTIME_OPSET}"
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
                self._trials[key] = _refusal(error)
        return self._trials[key]

    def _record_type(self, value: Value, name: str) -> None:
        text = re.sub(r"tensor\((\w+)\)", r"\1[]", name)
        (declared,) = onnx.parser.parse_graph(f"g ({text} x) => () {{}}").input
        if declared.type.HasField("tensor_type"):
            self._inference.record(value, ir.DataType(declared.type.tensor_type.elem_type), value.shape)
        else:
            value.type = declared.type


def runtime_opsets(unit: WorkingGraph) -> dict[str, int]:
    """An opset that ONNX Runtime takes, in which the nodes that are not too new mean what they do in the unit's."""
    return dict(unit.opset_imports) | {"": min(unit.opset or NEWEST_RUNTIME_OPSET, NEWEST_RUNTIME_OPSET)}


def is_too_new(node: Node, unit: WorkingGraph) -> bool:
    known = None if node.domain else signature(node.op_type, unit.opset)
    return known is not None and known.since > NEWEST_RUNTIME_OPSET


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


def _is_passable(value: Value) -> bool:
    if value.type is None:
        return value.dtype in PASSABLE_TYPES
    inner = value.type
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    return kind == "map_type" or inner.tensor_type.elem_type in PASSABLE_TYPES


def _refusal(error: Exception) -> str:
    text = " ".join(str(error).split())
    if "NOT_IMPLEMENTED" in text or "not a registered function/op" in text or "No Op registered" in text:
        return "ONNX Runtime has no kernel for it with these types"
    return f"ONNX Runtime refuses it: {text[-200:]}"
