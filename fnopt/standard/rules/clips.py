"""Clip and Relu."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.standard.matching import with_scalar
from fnopt.standard.rewriter import Rewriter
from fnopt.standard.rule import rule


def clip_bounds(node: Node | None) -> tuple[Any, Any] | None:
    """The range that a Clip or Relu keeps. A bound that Clip leaves out is the type's largest finite value."""
    if node is None or (dtype := node.inputs[0].dtype) is None:
        return None
    if node.op == "Relu":
        return (0, dtype.max) if dtype.is_integer() else (0.0, math.inf)
    low, high = (
        np.array(node.attrs.get(name, default), dtype.numpy()).item()
        if (given := node.operand(name)) is ABSENT
        else given.scalar()
        for name, default in (("min", dtype.min), ("max", dtype.max))
    )
    return (low, high) if low is not None and high is not None and low <= high else None


@rule("Clip", "Relu")
def merge_clips(node: Node, rewriter: Rewriter) -> Value | None:
    """clip(clip(x, a, b), c, d) = clip(x, clip(a, c, d), clip(b, c, d))"""
    inner = node.inputs[0].made_by("Clip", "Relu")
    if inner is None or (
        node.inputs[0].dtype != ir.DataType.FLOAT and rewriter.opset < 11 and "Clip" in (node.op, inner.op)
    ):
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
    if rewriter.opset >= 11:
        low, high = (rewriter.constants.of_array(bound, dtype) for bound in (low, high))
    return rewriter.add("Clip", value, min=low, max=high)
