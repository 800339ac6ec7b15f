"""The empty operands on which ONNX Runtime crashes, hangs or returns uninitialized memory, instead of failing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fnopt.graph.nodes import ABSENT, Node

Hazard = Callable[[Sequence[Any]], bool]
"""Tells from a node's arguments whether it is unsafe to run."""


def hazard_of(node: Node) -> Hazard | None:
    """Return the check for this node, if it needs one. Few kernels outside the default domain expect empty data."""
    if not node.domain:
        return _HAZARDS.get(node.op_type)
    places = [place for place, value in enumerate(node.inputs) if value.tensor is None and value is not ABSENT]
    return lambda arguments: any(getattr(arguments[place], "size", 1) == 0 for place in places)


_HAZARDS: dict[str, Hazard] = {
    "Conv": lambda arguments: not arguments[1].size,
    "ConvInteger": lambda arguments: not arguments[1].size,
    "QLinearConv": lambda arguments: not arguments[3].size,
    "ConvTranspose": lambda arguments: not arguments[1].size or 0 in arguments[0].shape[1:],
    **dict.fromkeys(("GRU", "LSTM", "RNN"), lambda arguments: not arguments[0].size),
    "MatMulInteger": lambda arguments: 0 in arguments[0].shape[-1:],
    "QLinearMatMul": lambda arguments: 0 in arguments[0].shape[-1:],
}
