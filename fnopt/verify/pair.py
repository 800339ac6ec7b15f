"""Two models, planned to run side by side."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import COMPARISONS, VIEWS
from fnopt.graph.shape_notes import fixed_sizes
from fnopt.limits import MOST_FEED_BYTES
from fnopt.model.weights import LARGE
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.ort.node_sessions import NodeSessions, as_kernel
from fnopt.runtime.ort.sessions import Sessions
from fnopt.verify.nodewise import THREADS, NodewiseContext, NodewisePlanner, SharedState
from fnopt.verify.products import LargeProducts
from fnopt.verify.runs import PlannedModel

_DECIDING = (*COMPARISONS, "ArgMax", "ArgMin", "Hardmax", "TopK", "NonMaxSuppression", "Ceil", "Floor", "Round", "Sign")
"""The results of these operators hide any change in their operands that does not happen to cross a boundary."""
_BOUNDING = ("Clip", "Min", "Max")
_SATURATING = ("Sigmoid", "Tanh", "HardSigmoid")
_MOST_WATCHED = 32


class Pair:
    """The original (`reference`) and the result (`candidate`), each planned to run one node at a time."""

    def __init__(
        self, reference: ir.Model, candidate: ir.Model, host_kernels: Mapping[Operator, HostKernel], *, is_bitwise: bool
    ) -> None:
        """With `is_bitwise`, equal nodes must give equal bits in both models."""
        sessions = Sessions(["cpu"], 0)
        self.shared = SharedState(NodeSessions(sessions, as_kernel))
        plans = [
            NodewisePlanner(NodewiseContext(model, host_kernels, sessions, shared=self.shared))
            for model in (reference, candidate)
        ]
        first, second = (list(plan.working_graph.graph.walk()) for plan in plans)
        self.names = self.shared.names = frozenset(_computed_names(first) & _computed_names(second))
        """The names of the tensors that both models compute."""
        others = {_identity(node): node for node in second}
        self._twins = {identity: node for node in first if (identity := _identity(node)) in others}
        twins = [(node, others[key]) for key, node in self._twins.items() if _is_worth_watching(node, others[key])]
        watched: dict[Node | int | str, str] = {
            node: f"the inputs of the {node.op_type} node for {node.output.name}"
            for nodes in twins[-_MOST_WATCHED:]
            for node in nodes
        }
        self.reference, self.candidate = (
            PlannedModel(
                plan,
                watched,
                self._stand_in,
                LargeProducts(sessions, plan.context.monitor, THREADS, is_bitwise=is_bitwise),
                is_reference=plan is plans[0],
            )
            for plan in plans
        )

    def _stand_in(self, node: Node, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """Make up outputs for a node that has no kernel, if both models have it. They need only be the same in both."""
        source = next((argument for argument in arguments if isinstance(argument, np.ndarray)), None)
        twin = self._twins.get(_identity(node))
        if source is None or twin is None or not node.outputs:
            return None
        try:
            return [_shaped_like(source, value.origin) for value in twin.outputs]
        except ValueError:  # as from strings to numbers
            return None


def _shaped_like(source: np.ndarray, declared: ir.Value | None) -> np.ndarray:
    if declared is not None and declared.shape is not None:
        sizes = enumerate(fixed_sizes(declared.shape))
        dims = [(*source.shape[axis:], 1)[0] if size is None else size for axis, size in sizes]
        if math.prod(dims) * source.itemsize > MOST_FEED_BYTES:
            raise ValueError("it is too large")
        source = np.resize(source, dims)
    if declared is None or not declared.dtype or declared.dtype.numpy() == source.dtype:
        return source
    return source.real.astype(declared.dtype.numpy())


def _is_worth_watching(node: Node, twin: Node) -> bool:
    """Tell whether a difference in the operands of two like nodes is a fault that the outputs might not show."""
    if node.op not in (*_DECIDING, *_BOUNDING, *_SATURATING) or node.graph.parent or twin.graph.parent:
        return False
    if node.attrs != twin.attrs or len(node.inputs) != len(twin.inputs):
        return False
    operands = list(zip(node.inputs, twin.inputs, strict=True))
    constants = [(a, b) for a, b in operands if a.tensor is not None and (a.dtype, a.shape) == (b.dtype, b.shape)]
    variables = [(a, b) for a, b in operands if a.producer and b.producer and a.name == b.name and not _is_a_size(a)]
    unchanged = [(a, b) for a, b in operands if a is b is ABSENT or (a.graph and b.graph and a.name == b.name)]
    if len(constants) + len(variables) + len(unchanged) < len(operands) or not _is_needed(node):
        return False
    if any(not np.array_equal(a.array(), b.array()) for a, b in constants if a.nbytes < LARGE):
        return node.op not in _SATURATING
    return bool(variables) and (node.op in _DECIDING or (node.op in _SATURATING and _is_an_output(node.output)))


def _is_needed(node: Node) -> bool:
    return any(value.uses for value in node.outputs)


def _is_a_size(value: Value) -> bool:
    """Exporters compare lists of sizes all the time, and a wrong one does not stay hidden."""
    for _ in range(8):
        if value.producer is None or not value.producer.inputs:
            break
        if value.producer.op in ("Shape", "Size", "Range"):
            return True
        value = value.producer.inputs[0]
    return value.tensor is not None and value.dtype == ir.DataType.INT64


def _is_an_output(value: Value) -> bool:
    """Tell whether the value leaves the model, as it is or only rearranged."""
    values = [value]
    for each in values:
        for reader, _ in each.uses:
            if reader is reader.graph.result:
                return True
            values += (
                reader.outputs if reader.op in (*VIEWS, "Identity", "Transpose", "Concat") and len(values) < 9 else ()
            )
    return False


def _computed_names(nodes: list[Node]) -> set[str]:
    return {value.name for node in nodes for value in node.outputs if value.name}


def _identity(node: Node) -> tuple[object, ...]:
    return node.domain, node.op_type, *(value.name for value in node.outputs)
