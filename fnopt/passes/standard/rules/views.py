"""Reshape, Flatten, Squeeze and Unsqueeze, which all keep the elements in their order."""

from __future__ import annotations

from fnopt.graph.dims import positive, with_rank
from fnopt.graph.inference.layout import permutation
from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import UNARY, VIEWS
from fnopt.rewrite.building import reshaped, reshaped_by_constant
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule


def _is_view(node: Node) -> bool:
    """Tell whether the node keeps the order of elements, as a Transpose or Expand of axes of size one also does."""
    if node.op in VIEWS:
        return True
    before, after = node.inputs[0].shape, node.output.shape
    if before is None or after is None:
        return False
    if node.op == "Transpose":
        moved = [axis for axis in permutation(node) or () if before[axis] != 1]
        return moved == sorted(moved)
    return after == with_rank(before, len(after))


@rule(*VIEWS, "Transpose", "Expand")
def merge_views(node: Node, rewriter: Rewriter) -> Value | None:
    """reshape(reshape(x, a), b) = reshape(x, b), once b copies no size from a"""
    inner = node.inputs[0].made_by(*VIEWS, "Transpose", "Expand")
    if inner is None or not (_is_view(inner) and _is_view(node)):
        return None
    source, shape = inner.inputs[0], node.output.shape
    if shape is not None and (result := reshaped(rewriter, source, shape)) is not None:
        return result
    target = node.dims("shape") if node.op == "Reshape" else None
    if target and all(dim == -1 or positive(dim) for dim in target):
        return rewriter.like(node, source, node.inputs[1])
    return None


@rule("Reshape")
def fix_reshape_target(node: Node, rewriter: Rewriter) -> Value | None:
    """reshape(x, [shape(x)[0], 12, 64]) = reshape(x, [0, 12, 64])"""
    source, shape = node.inputs[0], node.output.shape
    if shape is None or node.inputs[1].tensor is not None:
        return None
    return reshaped_by_constant(rewriter, source, shape) or reshaped(rewriter, source, shape)


@rule(*VIEWS, stage=Stage.REGROUP, must_shrink=True)
def merge_views_across(node: Node, rewriter: Rewriter) -> Value | None:
    """reshape(f(reshape(x))) = reshape(f(x)), for an elementwise f"""
    middle = node.inputs[0].only_from(*UNARY)
    inner = middle and middle.inputs[0].made_by(*VIEWS)
    if middle is None or inner is None or node.output.shape is None:
        return None
    return reshaped(rewriter, rewriter.like(middle, inner.inputs[0]), node.output.shape)
