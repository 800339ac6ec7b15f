"""The opsets and element types that ONNX Runtime supports."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from fnopt.graph.nodes import Node, Value
from fnopt.kernels.signature import signature
from fnopt.model.extra_fields import innermost_type

NEWEST_OPSET = 28
LAST_RUNNABLE_OPSET = {
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), 21),
    **dict.fromkeys(("Bernoulli", "Multinomial", "GlobalLpPool", "MaxRoiPool", "RoiAlign"), 21),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "ReduceLogSum", "ReduceLogSumExp"), 27),
    **dict.fromkeys(("Optional", "OptionalGetElement", "OptionalHasElement"), 27),
    "Swish": 24,
}
"""The last opset in which ONNX Runtime 1.32 has a kernel, for the operators that it has not kept up with."""
_LOSE_FLOAT64 = "Elu HardSigmoid HardSwish LeakyRelu Mish PRelu Selu Softplus Softsign ThresholdedRelu"
LAST_RUNNABLE_OPSET_BY_TYPE = {(op, ir.DataType.DOUBLE): 18 for op in _LOSE_FLOAT64.split()} | {
    ("Relu", ir.DataType.INT64): 18
}
"""The last opset with a kernel, for the operators that lose only one element type after it."""

PASSABLE_TYPES = {dtype for dtype in ir.DataType if 0 < dtype <= ir.DataType.UINT64}
"""The element types that a session can take and return as NumPy arrays."""
FUSED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""The element types for which the fused operators, such as Gelu and Attention, have kernels."""
GEMM_TYPES = (*FUSED_TYPES, ir.DataType.DOUBLE)
"""The element types for which Gemm has a kernel. MatMul also takes integers."""


def runtime_opsets(opsets: Mapping[str, int]) -> dict[str, int]:
    """Return a model's opsets with the default one capped. That changes only the nodes for which `is_too_new` holds."""
    return {**opsets, "": min(opsets.get("") or NEWEST_OPSET, NEWEST_OPSET)}


def is_too_new(node: Node, opset: int) -> bool:
    """Tell whether the node, in a model of `opset`, is a version of its operator that ONNX Runtime does not know."""
    known = None if node.domain else signature(node.op_type, opset)
    return known is not None and known.since > NEWEST_OPSET


def is_passable(value: Value) -> bool:
    """Tell whether the value's type is known, and is one that a session can take or return."""
    if value.type is None:
        return value.dtype in PASSABLE_TYPES
    inner = innermost_type(value.type)
    return inner.HasField("map_type") or inner.tensor_type.elem_type in PASSABLE_TYPES
