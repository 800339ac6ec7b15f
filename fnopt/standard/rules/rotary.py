"""Decomposed rotary position embeddings."""

from __future__ import annotations

import numpy as np

from fnopt.graph.dims import Shape
from fnopt.graph.inference.layout import permutation, slice_ranges
from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import FLOATS, UNARY, VIEWS
from fnopt.standard.building import reshaped, size_vector, transposed
from fnopt.standard.matching import FUSED_TYPES, both_orders, part_of, with_scalar
from fnopt.standard.rewriter import Rewriter
from fnopt.standard.rule import Stage, rule

SWAP_HEADS = (0, 2, 1, 3)
"""Between [batch, sequence, heads, size] and [batch, heads, sequence, size]."""
_DEEPEST_SEARCH = 10


@rule("Add", stage=Stage.FUSE, rounds=True)
def fuse_rotary_embedding(node: Node, rewriter: Rewriter) -> Value | None:
    """x * cos + concat(-x2, x1) * sin = rotary_embedding(x), where cos and sin are each one table twice over"""
    found = _rotation(node, rewriter)
    if found is None or (x := found[0]).dtype not in FUSED_TYPES or x.shape != node.output.shape or x.rank != 4:
        return None
    heads_axis = next((axis for axis in (1, 2) if all(_padded(table)[axis] == 1 for table in found[1:])), None)
    dims = x.shape or ()
    if heads_axis is None or not isinstance(heads := dims[heads_axis], int) or not heads:
        return None
    batch, length, size = dims[0], dims[3 - heads_axis], dims[3]
    halves = [
        half for table in found[1:] if _padded(table)[3] == size and (half := _half(table, rewriter, _DEEPEST_SEARCH))
    ]
    if len(halves) < 2:
        return None
    rewriter.require("RotaryEmbedding")
    caches = [cache for half in halves if (cache := _cache(half, heads_axis, (batch, length), x, rewriter))]
    if len(caches) < 2:
        return None
    swap = x.made_by("Transpose")
    if heads_axis == 1 and not (swap and permutation(swap) == SWAP_HEADS):
        return rewriter.add("RotaryEmbedding", x, *caches)
    # With the heads last and merged, the nodes around it that rearrange them can cancel.
    merged = reshaped(rewriter, swap.inputs[0] if swap and heads_axis == 1 else x, (batch, length, heads * size))
    rotated = merged and rewriter.add("RotaryEmbedding", merged, *caches, num_heads=heads)
    result = rotated and reshaped(rewriter, rotated, (batch, length, heads, size))
    return result and (transposed(rewriter, result, SWAP_HEADS) if heads_axis == 1 else result)


@rule("Mul", stage=Stage.REGROUP)
def negate_shared_factor(node: Node, rewriter: Rewriter) -> Value | None:
    """concat(-a, b) * s = concat(a, b) * (s * [-1, ..., 1, ...]), whose last product all the readers of s share"""
    for value, factor in both_orders(node):
        concat = value.only_from("Concat")
        if (
            concat is None
            or len(concat.inputs) != 2
            or len(factor.uses) < 2
            or value.dtype not in FLOATS
            or not value.shape
        ):
            continue
        negation, length = concat.inputs[0].only_from("Neg"), value.shape[-1]
        if negation is None or concat.attrs["axis"] not in (-1, len(value.shape) - 1) or not isinstance(length, int):
            continue
        if (
            (first := negation.output.shape)
            and isinstance(first[-1], int)
            and factor.shape
            and factor.shape[-1] == length
        ):
            signs = rewriter.constants.of_array(np.where(np.arange(length) < first[-1], -1, 1), value.dtype)
            joined = rewriter.like(concat, negation.inputs[0], concat.inputs[1])
            return rewriter.add("Mul", joined, rewriter.add("Mul", factor, signs))
    return None


def _rotation(node: Node, rewriter: Rewriter) -> tuple[Value, Value, Value] | None:
    """`x`, the cosines and the sines."""
    for plain, turned in both_orders(node):
        first, second = plain.only_from("Mul"), turned.only_from("Mul")
        if first is None or second is None:
            return None
        for swapped, sines in both_orders(second):
            x = _rotated_halves(swapped, rewriter)
            if x is not None and x in first.inputs:
                cosines = first.inputs[first.inputs[0] is x]
                return (x, cosines, sines) if cosines.rank and sines.rank else None
    return None


def _rotated_halves(value: Value, rewriter: Rewriter) -> Value | None:
    """`x`, if `value` is concat(-x2, x1) for the halves of its last axis."""
    concat = value.only_from("Concat")
    negation = concat and concat.inputs[0].only_from("Neg")
    if concat is None or negation is None or len(concat.inputs) != 2 or concat.attrs["axis"] not in (-1, 3):
        return None
    low, high = part_of(concat.inputs[1], rewriter), part_of(negation.inputs[0], rewriter)
    if low is None or high is None:
        return None
    x, half = low[0], low[3]
    is_rotation = low == (x, 3, 0, half) and high == (x, 3, half, 2 * half) and (x.shape or ())[3] == 2 * half
    return x if is_rotation and half else None


def _padded(table: Value) -> Shape:
    dims = table.shape or ()
    return (1,) * (4 - len(dims)) + dims


def _half(table: Value, rewriter: Rewriter, depth: int) -> Value | None:
    """The first half of the last axis, if the second half is provably the same."""
    node, dims = table.producer, table.shape
    if not dims or not isinstance(size := dims[-1], int) or size % 2:
        return None
    if table.tensor is not None:
        key = "has equal halves", table
        if key not in rewriter.memo:
            rewriter.memo[key] = len({half.tobytes() for half in np.split(table.array(), 2, axis=-1)}) == 1
        return (
            rewriter.add("Slice", table, starts=[0], ends=[size // 2], axes=[len(dims) - 1])
            if rewriter.memo[key]
            else None
        )
    if node is None or not node.op or not node.inputs or not depth:
        return None
    if node.op == "Concat":
        is_twice = node.inputs == [node.inputs[0]] * 2 and node.attrs["axis"] in (-1, len(dims) - 1)
        return node.inputs[0] if is_twice else None
    pair = with_scalar(node) if node.op in ("Mul", "Div") else None
    source = pair[0] if pair else node.inputs[0]
    if not (source.shape and source.shape[-1] == size and (pair or _keeps_last_axis(node))):
        return None
    half = _half(source, rewriter, depth - 1)
    if half is None or node.op in VIEWS:
        return half and reshaped(rewriter, half, (*dims[:-1], size // 2))
    return rewriter.like(node, *(half if value is source else value for value in node.inputs))


def _keeps_last_axis(node: Node) -> bool:
    last = (node.inputs[0].rank or 0) - 1
    if node.op == "Gather":
        return node.attrs["axis"] not in (-1, last)
    if node.op == "Slice":
        return last not in (slice_ranges(node) or [last])
    return node.op in UNARY or node.op in VIEWS


def _cache(half: Value, heads_axis: int, leading: Shape, x: Value, rewriter: Rewriter) -> Value | None:
    """The table as [batch, sequence, size / 2], in full, as runtimes do not broadcast it."""
    dims = _padded(half)
    table = reshaped(rewriter, half, (dims[0], dims[3 - heads_axis], dims[3]))
    if table is None or (dims[0], dims[3 - heads_axis]) == leading:
        return table
    target = size_vector(rewriter, (*leading, 1), [x])
    return target and rewriter.add("Expand", table, target)
