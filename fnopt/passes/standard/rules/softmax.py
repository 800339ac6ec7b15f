"""Decomposed Softmax and LogSoftmax."""

from __future__ import annotations

from fnopt.graph.inference.compute import reduced_axes
from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule
from fnopt.runtime.ort.support import FUSED_TYPES


@rule("Div", "Sub", stage=Stage.FUSE, rounds=True)
def fuse_softmax(node: Node, rewriter: Rewriter) -> Value | None:
    """for s = x - max(x): exp(s) / sum(exp(s)) = softmax(x), and s - log(sum(exp(s))) = log_softmax(x)"""
    first, second = node.inputs
    if node.op == "Sub" and (logarithm := second.only_from("Log")):
        op, total = "LogSoftmax", logarithm.inputs[0].only_from("ReduceSum")
    else:
        op, total = "Softmax", second.only_from("ReduceSum") if node.op == "Div" else None
    power = total and total.inputs[0].made_by("Exp")
    shift = power and power.inputs[0].made_by("Sub")
    peak = shift and shift.inputs[1].only_from("ReduceMax")
    if not (total and power and shift and peak) or first is not (power if op == "Softmax" else shift).output:
        return None
    x, axis = shift.inputs[0], _kept_axis(total)
    if peak.inputs[0] is not x or axis is None or axis != _kept_axis(peak) or x.dtype not in FUSED_TYPES:
        return None
    # Before opset 13, these operators take all the axes from the given one on.
    return rewriter.add(op, x, axis=axis) if rewriter.opset >= 13 or axis + 1 == x.rank else None


def _kept_axis(reduction: Node) -> int | None:
    axes = reduced_axes(reduction)
    return next(iter(axes)) if axes and len(axes) == 1 and reduction.attrs["keepdims"] else None
