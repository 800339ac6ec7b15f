"""Choosing between MatMul and Gemm."""

from __future__ import annotations

import numpy as np

from fnopt.graph.dims import product, static
from fnopt.graph.inference.layout import permutation
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import VIEWS
from fnopt.rewrite.matching import both_orders
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule
from fnopt.runtime.ort.support import GEMM_TYPES

_FIRST_WITH_OPTIONAL_BIAS = 11


@rule("Add", stage=Stage.REGROUP, rounds=True)
def form_gemm(node: Node, rewriter: Rewriter) -> Value | None:
    """a @ b + c = gemm(a, b, c), for matrices, where c does not widen the result"""
    for value, bias in both_orders(node):
        inner = value.only_from("MatMul", "Gemm")
        if inner and inner.input(2) is ABSENT and _suits_gemm(inner) and value.shape == node.output.shape:
            return rewriter.add("Gemm", *inner.inputs, bias, **inner.attrs | {"beta": 1.0})
    return None


@rule("MatMul", "Gemm", stage=Stage.REGROUP, rounds=True)
def absorb_transposes(node: Node, rewriter: Rewriter) -> Value | None:
    """transpose(a) @ b = gemm(a, b, transA=1)"""
    if not _suits_gemm(node) or (node.op == "MatMul" and rewriter.opset < _FIRST_WITH_OPTIONAL_BIAS):
        return None
    operands, attrs = list(node.inputs), dict(node.attrs)
    for index, flag in enumerate(("transA", "transB")):
        if (inner := operands[index].made_by("Transpose")) and permutation(inner) == (1, 0):
            operands[index], attrs[flag] = inner.inputs[0], int(not attrs.get(flag))
    return None if operands == node.inputs else rewriter.add("Gemm", *operands, **attrs)


@rule("Reshape", "Unsqueeze", must_shrink=True, rounds=True)
def unflatten_matmul(node: Node, rewriter: Rewriter) -> Value | None:
    """reshape(flatten(x) @ w + b, [*rows of x, n]) = x @ w + b"""
    inner = node.inputs[0].only_from("Gemm", "MatMul")
    view = inner and inner.inputs[0].made_by(*VIEWS)
    if not (inner and view and _suits_gemm(inner)) or inner.attrs.get("transA") or inner.attrs.get("alpha", 1) != 1:
        return None
    source, weights, bias = view.inputs[0], inner.inputs[1], inner.input(2)
    dims, flat, result = source.shape, view.output.shape, inner.output.shape
    if not dims or not result or flat != (product(dims[:-1]), dims[-1]) or node.output.shape != (*dims[:-1], result[1]):
        return None
    if bias is not ABSENT and (inner.attrs["beta"] != 1 or bias.rank not in (0, 1)):
        return None
    if inner.attrs.get("transB"):
        if weights.tensor is None or weights.dtype is None:
            return None
        turned = (static(weights.shape) or ())[::-1]
        weights = rewriter.constants.computed(np.transpose, [weights], weights.dtype, turned)
    whole = rewriter.add("MatMul", source, weights)
    return whole if bias is ABSENT else rewriter.add("Add", whole, bias)


def _suits_gemm(node: Node) -> bool:
    left, right = node.inputs[:2]
    # Runtimes look for a MatMul between quantizing nodes, and give a Gemm there stricter conditions.
    is_quantized = left.made_by("DequantizeLinear") or right.made_by("DequantizeLinear")
    return left.rank == 2 and right.rank == 2 and left.dtype in GEMM_TYPES and not is_quantized
