"""Clip and Relu."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.matching import clip_bounds, with_scalar
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule

_FIRST_WITH_TYPED_BOUNDS = 11
"""Before it, they were attributes in float32."""


@rule("Clip", "Relu")
def merge_clips(node: Node, rewriter: Rewriter) -> Value | None:
    """clip(clip(x, a, b), c, d) = clip(x, clip(a, c, d), clip(b, c, d))"""
    inner = node.inputs[0].made_by("Clip", "Relu")
    has_exact_bounds = rewriter.opset >= _FIRST_WITH_TYPED_BOUNDS or node.inputs[0].dtype == ir.DataType.FLOAT
    if inner is None or not (has_exact_bounds or node.op == inner.op == "Relu"):
        return None
    first, second = clip_bounds(inner), clip_bounds(node)
    if first is None or second is None:
        return None
    if second[0] <= first[0] and first[1] <= second[1]:
        return inner.output
    low, high = (second[0] if bound < second[0] else second[1] if bound > second[1] else bound for bound in first)
    if low == high == 0:  # this would let a -0.0 through that the first Clip replaces
        return None
    return _clip(rewriter, inner.inputs[0], low, high, node.output.dtype)


@rule("Min", "Max")
def clip_min_max(node: Node, rewriter: Rewriter) -> Value | None:
    """min(max(x, a), b) = clip(x, a, b), where neither bound is a zero, whose sign Max may choose"""
    outer = with_scalar(node)
    inner = outer and with_scalar(outer[0].only_from("Max" if node.op == "Min" else "Min"))
    if outer is None or inner is None or node.output.dtype != ir.DataType.FLOAT:
        return None
    low, high = (inner[1], outer[1]) if node.op == "Min" else (outer[1], inner[1])
    return _clip(rewriter, inner[0], low, high, node.output.dtype) if low and high and low <= high else None


def _clip(rewriter: Rewriter, value: Value, low: Any, high: Any, dtype: ir.DataType | None) -> Value:
    if rewriter.opset >= _FIRST_WITH_TYPED_BOUNDS:
        low, high = (rewriter.constants.of_array(bound, dtype) for bound in (low, high))
    return rewriter.add("Clip", value, min=low, max=high)
