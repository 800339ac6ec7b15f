"""Decomposed LayerNormalization and RMSNormalization."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import static, with_rank
from fnopt.graph.inference.compute import reduced_axes
from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.matching import with_constant, with_scalar
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule
from fnopt.runtime.ort.support import FUSED_TYPES


@rule("Div", "Mul", stage=Stage.FUSE, rounds=True)
def fuse_normalization(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """x / sqrt(mean(x * x) + eps) * g = rms_norm(x, g), and for x = y - mean(y), plus b, layer_norm(y, g, b)"""
    found = _normalized(node)
    if found is None:
        return None
    x, axis, epsilon = found
    dims = static((x.shape or ())[axis:])
    if not dims or 0 in dims:
        rewriter.decline("the normalized axes do not have fixed sizes", "--input-shape")
        return None
    if x.dtype not in FUSED_TYPES:
        rewriter.decline("ONNX Runtime has the fused operator only for float32 and float16")
        return None
    centred = x.made_by("Sub")
    if centred is not None and _mean_axis(centred.inputs[1], of=centred.inputs[0]) == axis:
        op, x = "LayerNormalization", centred.inputs[0]
    else:
        op = "RMSNormalization"
    rewriter.require(op)
    x, result = _without_upcast(x, node.output)
    result, gain = _followed_by("Mul", result, dims, rewriter)
    operands = [x, gain or rewriter.constants.of_array(np.ones(dims), x.dtype)]
    if op == "LayerNormalization":
        result, bias = _followed_by("Add", result, dims, rewriter)
        operands += [bias] if bias else []
    return {result: rewriter.add(op, *operands, axis=axis, epsilon=epsilon)}


def _normalized(node: Node) -> tuple[Value, int, float] | None:
    """If `node` is x / sqrt(mean(x * x) + epsilon), return x, the first normalized axis and epsilon."""
    x, divisor = node.inputs
    if node.op == "Div":
        root = divisor.only_from("Sqrt") or _power(divisor, 0.5)
    else:
        x, divisor = (divisor, x) if x.made_by("Pow") and not divisor.made_by("Pow") else (x, divisor)
        root = _power(divisor, -0.5)
    pair = root and with_scalar(root.inputs[0].only_from("Add"))
    mean = pair and pair[0].only_from("ReduceMean")
    if pair is None or mean is None or not 0 <= pair[1] < np.inf:
        return None
    square = _power(mean.inputs[0], 2) or mean.inputs[0].only_from("Mul")
    if square is None or square.inputs[0] is not x or (square.op == "Mul" and square.inputs[1] is not x):
        return None
    axis = _mean_axis(pair[0], of=mean.inputs[0])
    return None if axis is None else (x, axis, pair[1])


def _power(value: Value, exponent: float) -> Node | None:
    node = value.only_from("Pow")
    return node if (pair := with_scalar(node)) and pair[1] == exponent else None


def _mean_axis(value: Value, of: Value) -> int | None:
    """If `value` is the mean of `of` over its trailing axes, return the first of them, counted from the end."""
    mean = value.made_by("ReduceMean")
    if mean is None or mean.inputs[0] is not of or not mean.attrs["keepdims"] or not (axes := reduced_axes(mean)):
        return None
    return -len(axes) if axes[0] + len(axes) == of.rank else None


def _without_upcast(x: Value, result: Value) -> tuple[Value, Value]:
    """Look through the casts to float32 and back around a normalization, which the operators do themselves."""
    before, after = x.made_by("Cast"), result.reader()
    if before and after and after.op == "Cast" and before.inputs[0].dtype == after.output.dtype == ir.DataType.FLOAT16:
        return before.inputs[0], after.output
    return x, result


def _followed_by(op: str, value: Value, dims: tuple[int, ...], rewriter: Rewriter) -> tuple[Value, Value | None]:
    """If `value` is only combined with a parameter of the normalized shape, return the result and the parameter."""
    reader = value.reader()
    if reader is None or reader.op != op or reader.output.shape != value.shape:
        return value, None
    other = reader.inputs[reader.inputs[0] is value]
    if other.producer is None and other.shape == dims:  # nothing computed, which might come from this very result
        return reader.output, other
    if with_constant(reader) and other.dtype and other.shape == with_rank(dims, other.rank or 0):
        return reader.output, rewriter.constants.computed(np.asarray, [other], other.dtype, dims)
    return value, None
