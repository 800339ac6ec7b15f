"""The empty operands on which ONNX Runtime crashes, hangs or returns uninitialized memory, instead of failing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from fnopt.graph.nodes import ABSENT, Node
from fnopt.model.walk import Parts

FAIL_ON_EMPTY = {
    *("Attention", "CausalConvWithState", "Col2Im", "ConvInteger", "ConvTranspose", "DeformConv", "DFT", "Einsum"),
    *("FeatureVectorizer", "GridSample", "GRU", "LinearAttention", "LSTM", "MatMulInteger", "Multinomial"),
    *("QLinearConv", "QLinearMatMul", "Scan", "StringNormalizer", "TfIdfVectorizer", "Unique"),
}
"""With an empty operand these raise an error, return memory that was never written, or end the process."""

GUARDED_LAYERS = {"GRU": (0, 0, -1), "LSTM": (-1, 0, 0)}
"""The layers that can abort the process, each with a Reshape target that fails on exactly the inputs that do so."""

Hazard = Callable[[Sequence[Any]], bool]
"""Tells from a node's arguments whether it is unsafe to run."""


def hazard_of(node: Node) -> Hazard | None:
    """Return the check for this node, if it needs one. Few kernels outside the default domain expect empty data."""
    if not node.domain:
        return _HAZARDS.get(node.op_type)
    places = [place for place, value in enumerate(node.inputs) if value.tensor is None and value is not ABSENT]
    return lambda arguments: any(getattr(arguments[place], "size", 1) == 0 for place in places)


def guard_recurrent_layers(model: onnx.ModelProto) -> None:
    """Put a Reshape before each GRU and LSTM, so that an empty batch is an error and does not abort the process.

    The Reshape changes nothing, but it cannot work out its -1 when the sizes that it copies include a zero.
    """
    for graph in Parts(model).graphs:
        for place, layer in reversed(list(enumerate(graph.node))):
            if layer.op_type in GUARDED_LAYERS and not layer.domain:
                label = f"ONNX Runtime cannot run the {layer.op_type} node {layer.name} on an empty input"
                target, checked = f"{label}: shape", f"{label}: data"
                sizes = onnx.helper.make_tensor(target, onnx.TensorProto.INT64, [3], GUARDED_LAYERS[layer.op_type])
                graph.initializer.append(sizes)
                guard = onnx.helper.make_node("Reshape", [layer.input[0], target], [checked], label)
                layer.input[0] = checked
                graph.node.insert(place, guard)


_HAZARDS: dict[str, Hazard] = {
    "Conv": lambda arguments: not arguments[1].size,
    "ConvInteger": lambda arguments: not arguments[1].size,
    "QLinearConv": lambda arguments: not arguments[3].size,
    "ConvTranspose": lambda arguments: not arguments[1].size or 0 in arguments[0].shape[1:],
    **dict.fromkeys(("GRU", "LSTM", "RNN"), lambda arguments: not arguments[0].size),
    "MatMulInteger": lambda arguments: 0 in arguments[0].shape[-1:],
    "QLinearMatMul": lambda arguments: 0 in arguments[0].shape[-1:],
}
