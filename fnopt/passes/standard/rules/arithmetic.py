"""Identities of arithmetic and logic. They hold for NaN, infinities and signed zero, or say why they need not."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import FLOATS
from fnopt.passes.standard.exactness import has_one_right_result
from fnopt.rewrite.matching import both_orders, scalar_beside, uniform, with_scalar
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False, "Xor": False}
_OPPOSITE = {"Less": "GreaterOrEqual", "Greater": "LessOrEqual", "LessOrEqual": "Greater", "GreaterOrEqual": "Less"}
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


@rule(*_NEUTRAL)
def remove_neutral_operand(node: Node, rewriter: Rewriter) -> Value | None:
    """x * 1 = x, x - 0 = x, x and true = x; but -0.0 + 0.0 is 0.0"""
    for value, constant in [tuple(node.inputs)] if node.op in ("Sub", "Div", "Pow") else both_orders(node):
        if constant.tensor is None or (element := uniform(constant, rewriter)) != _NEUTRAL[node.op]:
            continue
        keeps_shape = constant.rank == 0 or (value.shape is not None and value.shape == node.output.shape)
        is_float_zero = isinstance(element, float) and not element
        clears_sign = is_float_zero and (math.copysign(1, element) > 0) == (node.op == "Add")
        if keeps_shape and (not clears_sign or (not rewriter.exact and _zero_sign_is_free(value, node))):
            return value
    return None


def _zero_sign_is_free(operand: Value, node: Node) -> bool:
    """Tell whether the sign of a zero may change: in a sum, in a normalized difference, or if no reader can tell."""
    reader, quotient = node.output.reader(), operand.made_by("Div")
    if quotient and quotient.inputs[0].made_by("Sub") and quotient.inputs[1].made_by("Sqrt"):
        return True
    return bool(operand.made_by("MatMul", "Gemm", "Conv", "ConvTranspose") or (reader and reader.op == "Softmax"))


@rule("Neg", "Not")
def cancel_negations(node: Node, rewriter: Rewriter) -> Value | None:
    """-(-x) = x"""
    inner = node.inputs[0].made_by(node.op)
    return inner and inner.inputs[0]


@rule("Abs", "Floor", "Ceil", "Round", "Sign")
def remove_repeated(node: Node, rewriter: Rewriter) -> Value | None:
    """abs(abs(x)) = abs(x), and a whole number needs no rounding"""
    same = ("Floor", "Ceil", "Round") if node.op in ("Floor", "Ceil", "Round") else (node.op,)
    return node.inputs[0] if node.inputs[0].made_by(*same) else None


@rule("Add", "Sub")
def absorb_negation(node: Node, rewriter: Rewriter) -> Value | None:
    """x + (-y) = x - y, and x - (-y) = x + y"""
    for value, other in both_orders(node) if node.op == "Add" else [tuple(node.inputs)]:
        if (negation := other.only_from("Neg")) and value.dtype in (*FLOATS, *_INDEX_TYPES):
            return rewriter.add("Sub" if node.op == "Add" else "Add", value, negation.inputs[0])
    return None


@rule("Mul", rounds=True)
def divide_directly(node: Node, rewriter: Rewriter) -> Value | None:
    """x * (1 / y) = x / y, but for rounding"""
    for value, other in both_orders(node):
        inverse = other.only_from("Reciprocal", "Div")
        if inverse is None or other.dtype not in FLOATS:
            continue
        if inverse.op == "Reciprocal" or scalar_beside(*inverse.inputs) == 1:
            return rewriter.add("Div", value, inverse.inputs[-1])
    return None


@rule("Add", "Mul", stage=Stage.REGROUP, rounds=True)
def merge_constant_operands(node: Node, rewriter: Rewriter) -> Value | None:
    """(x * a) * b = x * (a * b), and for integers the same with +; with floats, (x + a) + b is how one rounds"""
    outer, dtype = with_scalar(node), node.output.dtype
    inner = outer and with_scalar(outer[0].only_from(node.op))
    if outer is None or inner is None or dtype is None or not (dtype.is_integer() or node.op == "Mul"):
        return None
    a, b = (np.array([factor], dtype.numpy()) for factor in (inner[1], outer[1]))
    with np.errstate(all="ignore"):
        merged = (a * b if node.op == "Mul" else a + b)[0]
    # Factors that pull the same way overflow together exactly where they do apart.
    if not dtype.is_integer() and not ((abs(a) >= 1) == (abs(b) >= 1) and dtype.tiny <= abs(merged) <= dtype.max):
        return None
    return rewriter.add(node.op, inner[0], rewriter.constants.of_array(merged, dtype))


@rule("Not")
def invert_comparison(node: Node, rewriter: Rewriter) -> Value | None:
    """not(a < b) = a >= b, for integers; with NaN both are false"""
    inner = node.inputs[0].only_from(*_OPPOSITE)
    if inner is None or inner.inputs[0].dtype not in _INDEX_TYPES or not rewriter.has(_OPPOSITE[inner.op]):
        return None
    return rewriter.add(_OPPOSITE[inner.op], *inner.inputs)


@rule("Where")
def simplify_where(node: Node, rewriter: Rewriter) -> Value | None:
    """where(true, a, b) = a, where(c, a, a) = a, and where(not c, a, b) = where(c, b, a)"""
    if rewriter.exact and not has_one_right_result(node):
        return None
    condition, chosen, otherwise = node.inputs
    if negation := condition.only_from("Not"):
        return rewriter.like(node, negation.inputs[0], otherwise, chosen)
    always = True if chosen is otherwise else uniform(condition, rewriter)
    result = chosen if always else otherwise
    return result if always is not None and result.shape is not None and result.shape == node.output.shape else None
