"""Two models, planned to run side by side."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import Node
from fnopt.limits import MOST_FEED_BYTES
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.sessions import Sessions
from fnopt.verify.inputs import Feed
from fnopt.verify.nodewise import Nodewise, NodewiseSetting, Shared
from fnopt.verify.runs import Run


class Pair:
    def __init__(self, reference: ir.Model, candidate: ir.Model, host_kernels: Mapping[Operator, HostKernel]) -> None:
        shared, sessions = Shared(), Sessions(["cpu"], 0)
        self.reference, self.candidate = (
            Nodewise(NodewiseSetting(model, host_kernels, sessions, shared=shared)) for model in (reference, candidate)
        )
        first, second = (list(plan.unit.graph.walk()) for plan in (self.reference, self.candidate))
        self.names = shared.names = frozenset(_computed_names(first) & _computed_names(second))
        """The tensors that a node computes in both."""
        common = set(map(_identity, second))
        self._twins = {identity: node for node in first if (identity := _identity(node)) in common}

    def run(self, feeds: Sequence[Feed], *, of_reference: bool, only: Sequence[int] | None = None) -> Run:
        plan, live = self.reference if of_reference else self.candidate, range(len(feeds)) if only is None else only
        return Run(plan, feeds, live, self._stand_in, is_reference=of_reference)

    def _stand_in(self, node: Node, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """Outputs for a node that has no kernel, if both models have it: any will do that are the same in both."""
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
        dims = [
            d if isinstance(d, int) and d >= 0 else (*source.shape[axis:], 1)[0]
            for axis, d in enumerate(declared.shape)
        ]
        if math.prod(dims) * source.itemsize > MOST_FEED_BYTES:
            raise ValueError("it is too large")
        source = np.resize(source, dims)
    if declared is None or not declared.dtype or declared.dtype.numpy() == source.dtype:
        return source
    return source.real.astype(declared.dtype.numpy())


def _computed_names(nodes: list[Node]) -> set[str]:
    return {value.name for node in nodes for value in node.outputs if value.name}


def _identity(node: Node) -> tuple[object, ...]:
    return node.domain, node.op_type, *(value.name for value in node.outputs)
