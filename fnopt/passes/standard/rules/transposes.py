"""Transposes: merged, cancelled, and moved past the operators that do not care about the order of axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnopt.graph.dims import product, static, with_rank
from fnopt.graph.inference.compute import reduced_axes
from fnopt.graph.inference.layout import pad_amounts, permutation
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import BROADCASTING, REDUCTIONS, UNARY
from fnopt.passes.standard.exactness import has_one_right_result
from fnopt.rewrite.building import MOVABLE_TYPES, reshaped, transposed
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule

_LARGEST_REGION = 48
_ELEMENTWISE = {*UNARY, *BROADCASTING, "PRelu"}


@rule("Transpose")
def merge_transposes(node: Node, rewriter: Rewriter) -> Value | None:
    """transpose(transpose(x, p), q) = transpose(x, p[q]), and the order 0, 1, 2, ... does nothing"""
    source, order = node.inputs[0], permutation(node)
    if order is None:
        return None
    inner = source.made_by("Transpose")
    if inner is not None and (first := permutation(inner)) is not None:
        return transposed(rewriter, inner.inputs[0], [first[axis] for axis in order])
    return source if list(order) == sorted(order) else None


@rule("Reshape")
def transpose_without_merging(node: Node, rewriter: Rewriter) -> Value | None:
    """reshape(transpose(reshape(x))) = transpose(x), where the reshapes only merge and restore the leading axes"""
    middle = node.inputs[0].only_from("Transpose")
    inner, order = middle and middle.inputs[0].only_from("Reshape", "Flatten"), middle and permutation(middle)
    if not (middle and inner and order and inner.output.shape and middle.output.shape and node.output.shape):
        return None
    kept = next((axis for axis, source in enumerate(order) if axis != source), 0)
    before, after = inner.output.shape[kept:], middle.output.shape[kept:]
    leading = node.output.shape[: -len(after)]
    if not 0 < kept < len(leading) or node.output.shape != leading + after:
        return None
    if product(leading) != product(inner.output.shape[:kept]):
        return None
    source = reshaped(rewriter, inner.inputs[0], leading + before, may_compute=True)
    shift = len(leading) - kept
    return source and transposed(rewriter, source, [*range(len(leading)), *(axis + shift for axis in order[kept:])])


@rule("Transpose", stage=Stage.REGROUP, must_shrink=True)
def move_transposes(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """f(transpose(x), transpose(y)) = transpose(f(x, y)), over a whole region, where transposes then cancel"""
    order = permutation(node)
    region = _region(node, order, rewriter.exact) if order and node.inputs[0].dtype in MOVABLE_TYPES else {}
    if order is None or not region or not _may_pay(region, order):
        return None
    moved: dict[Value, Value] = {}
    for member in region:
        operands = [moved.get(value) or _untransposed(value, order, rewriter) for value in _data_inputs(member)]
        rest = member.inputs[len(operands) :]
        moved[member.output] = rewriter.like(member, *operands, *rest, **_moved_parameters(member, order) or {})
    replacements = {}
    for old, new in moved.items():
        outside = [reader for reader, _ in old.uses if reader not in region]
        if all(reader.op == "Transpose" and reader.graph is node.graph for reader in outside):
            for reader in outside:
                replacements[reader.output] = transposed(rewriter, new, [order[a] for a in permutation(reader) or ()])
        else:
            replacements[old] = transposed(rewriter, new, order)
    return replacements


def _region(start: Node, order: tuple[int, ...], exact: bool) -> dict[Node, None]:
    """Return the nodes after `start`, in order, that can work on untransposed values without a new Transpose."""
    region: dict[Node, None] = {}
    values = [start.output]
    for value in values:
        for reader, _ in value.uses if len(value.uses) <= _LARGEST_REGION else ():
            if reader in region or reader.graph is not start.graph or _moved_parameters(reader, order) is None:
                continue
            if exact and not has_one_right_result(reader):
                continue
            operands = _data_inputs(reader)
            is_ready = value in operands and all(v.producer in region or _is_free(v, order) for v in operands)
            if is_ready and len(region) < _LARGEST_REGION and reader.output.dtype in MOVABLE_TYPES:
                region[reader] = None
                values.append(reader.output)
    return region


def _may_pay(region: dict[Node, None], order: tuple[int, ...]) -> bool:
    entries = {value for node in region for value in node.inputs if value.made_by("Transpose")}
    return len(entries) > 1 or any(reader.op == "Transpose" for node in region for reader, _ in node.output.uses)


def _data_inputs(node: Node) -> Sequence[Value]:
    return node.inputs if node.op in _ELEMENTWISE or node.op == "Concat" else node.inputs[:1]


def _is_free(value: Value, order: tuple[int, ...]) -> bool:
    if (source := value.made_by("Transpose")) is not None and permutation(source) == order:
        return True
    if value.shape is None or len(value.shape) > len(order):
        return False
    return all(dim == 1 for dim in value.shape) or (value.tensor is not None and value.dtype in MOVABLE_TYPES)


def _untransposed(value: Value, order: tuple[int, ...], rewriter: Rewriter) -> Value:
    if (source := value.made_by("Transpose")) is not None and permutation(source) == order:
        return source.inputs[0]
    dims = static(value.shape) or ()
    if value.dtype is None or all(dim == 1 for dim in dims):
        return value
    padded, inverse = with_rank(dims, len(order)), np.argsort(order)
    return rewriter.constants.computed(
        lambda array: array.reshape(padded).transpose(inverse), [value], value.dtype, [padded[a] for a in inverse]
    )


def _moved_parameters(node: Node, order: tuple[int, ...]) -> dict[str, Any] | None:
    """Return the parameters that change when `node` works on untransposed values, or None if it cannot."""
    if len(node.outputs) != 1 or node.output.rank != len(order):
        return None
    if node.op in _ELEMENTWISE or node.op == "Clip":
        return {}
    if node.op == "Concat":
        return {"axis": order[node.attrs["axis"]]}
    if node.op == "Pad" and node.attrs["mode"] == "constant" and node.operand("axes") is ABSENT and node.ints("pads"):
        amounts = pad_amounts(node)
        return {"pads": np.array(amounts)[np.argsort(order)].T.ravel().tolist()} if amounts else None
    # Along the last axis, reductions are fastest, and are what runtimes look for in a normalization.
    if node.op in REDUCTIONS and (axes := reduced_axes(node)) and (len(order) - 1 not in axes or len(axes) > 1):
        return {"axes": sorted(order[axis] for axis in axes)}
    return None
