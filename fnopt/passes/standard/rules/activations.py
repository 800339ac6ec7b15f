"""Decomposed activation functions. Each is `x` times a gate that depends on `x`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.matching import (
    both_orders,
    clip_bounds,
    is_about,
    scalar_beside,
    unscaled,
    with_scalar,
)
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule
from fnopt.runtime.ort.support import FUSED_TYPES, LAST_RUNNABLE_OPSET

_CUBIC = 0.044715


@rule("Mul", "Div", stage=Stage.FUSE, rounds=True)
def fuse_gelu(node: Node, rewriter: Rewriter) -> Value | None:
    """x * (1 + erf(x / sqrt(2))) / 2 = gelu(x), and likewise the form with tanh"""
    for x, gate, factor in _gated(node):
        pair = with_scalar(gate.only_from("Add"))
        curve = pair and pair[0].only_from("Erf", "Tanh")
        if pair is None or curve is None or pair[1] != 1 or factor != 0.5:
            continue
        argument, scale = unscaled(curve.inputs[0])
        if curve.op == "Erf" and argument is x and is_about(scale, math.sqrt(0.5), x.dtype):
            return rewriter.add("Gelu", x)
        if curve.op == "Tanh" and _is_tanh_argument(curve.inputs[0], x):
            return rewriter.add("Gelu", x, approximate="tanh")
        if curve.op == "Erf" and argument is x:
            rewriter.decline("the factor inside Erf is not 1 / sqrt(2) to the precision of its type")
    return None


@rule("Mul", "Div", stage=Stage.FUSE, rounds=True)
def fuse_hard_swish(node: Node, rewriter: Rewriter) -> Value | None:
    """x * clip(x + 3, 0, 6) / 6 = x * hard_sigmoid(x, 1/6, 1/2) = hard_swish(x)"""
    for x, gate, factor in _gated(node):
        if (ramp := gate.only_from("HardSigmoid")) and ramp.inputs[0] is x:
            is_usual = factor == 1 and is_about(ramp.attrs["alpha"], 1 / 6, None) and ramp.attrs["beta"] == 0.5
            if is_usual and rewriter.has("HardSwish"):  # this form is as fast, and no reason for a later opset
                return rewriter.add("HardSwish", x)
        elif _ramp_input(gate) is x and is_about(factor, 1 / 6, x.dtype):
            return rewriter.add("HardSwish", x)
    return None


@rule("Mul", "Div", stage=Stage.REGROUP, rounds=True)
def fuse_hard_sigmoid(node: Node, rewriter: Rewriter) -> Value | None:
    """clip(x + 3, 0, 6) / 6 = hard_sigmoid(x, 1/6, 1/2)"""
    pair = with_scalar(node)
    x = pair and _ramp_input(pair[0])
    if pair is None or x is None or x.dtype not in FUSED_TYPES:
        return None
    is_sixth = is_about(pair[1], 6 if node.op == "Div" else 1 / 6, x.dtype)
    return rewriter.add("HardSigmoid", x, alpha=1 / 6, beta=0.5) if is_sixth else None


@rule("Mul", stage=Stage.FUSE, rounds=True)
def fuse_swish(node: Node, rewriter: Rewriter) -> Value | None:
    """x * sigmoid(x / c) = swish(x, 1 / c); without the division, ONNX Runtime has a faster fusion of its own"""
    if rewriter.opset > LAST_RUNNABLE_OPSET["Swish"]:
        return None
    for x, gate in both_orders(node):
        sigmoid = gate.only_from("Sigmoid")
        if sigmoid and x.dtype in FUSED_TYPES and sigmoid.inputs[0].made_by("Div"):
            argument, scale = unscaled(sigmoid.inputs[0])
            if argument is x and sigmoid.inputs[0] is not x:
                return rewriter.add("Swish", x, alpha=scale)
    return None


def _gated(node: Node) -> Iterator[tuple[Value, Value, float]]:
    """Yield each way to read `node` as `x * gate * factor`, wherever the scalars stand among the products."""
    if node.output.dtype not in FUSED_TYPES:
        return
    factor, product = 1.0, node
    if (pair := with_scalar(node)) is not None:
        inner = pair[0].only_from("Mul")
        if inner is None or not pair[1]:
            return
        factor, product = pair[1] if node.op == "Mul" else 1 / pair[1], inner
    if product.op == "Mul":
        (a, a_factor), (b, b_factor) = map(unscaled, product.inputs)
        yield a, b, factor * a_factor * b_factor
        yield b, a, factor * a_factor * b_factor


def _ramp_input(value: Value) -> Value | None:
    """Return `x` if `value` is clip(x + 3, 0, 6)."""
    clip = value.only_from("Clip")
    pair = clip and with_scalar(clip.inputs[0].only_from("Add"))
    return pair[0] if pair and pair[1] == 3 and clip_bounds(clip) == (0, 6) else None


def _is_tanh_argument(value: Value, x: Value) -> bool:
    """Whether `value` is sqrt(2 / pi) * (x + 0.044715 * x ** 3), however that is factored."""
    terms = _polynomial(value, x, depth=8)
    if terms is None or terms.keys() != {1, 3}:
        return False
    return is_about(terms[1], math.sqrt(2 / math.pi), x.dtype) and is_about(terms[3] / terms[1], _CUBIC, x.dtype)


def _polynomial(value: Value, x: Value, depth: int) -> dict[int, float] | None:
    """Return the coefficients of `value` as a polynomial in `x`, by power."""
    if value is x:
        return {1: 1.0}
    if (scalar := scalar_beside(value, x)) is not None:
        return {0: scalar}
    node = value.made_by("Add", "Mul", "Pow")
    if node is None or not depth:
        return None
    left, right = (_polynomial(operand, x, depth - 1) for operand in node.inputs)
    if left is None or right is None:
        return None
    if node.op == "Pow":
        return {int(right[0]): 1.0} if left == {1: 1.0} and right in ({0: 2}, {0: 3}) else None
    products = [(p + q, a * b) for p, a in left.items() for q, b in right.items()]
    terms: dict[int, float] = {}
    for power, coefficient in products if node.op == "Mul" else [*left.items(), *right.items()]:
        terms[power] = terms.get(power, 0) + coefficient
    return terms
