"""Decomposed rotary position embeddings."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fnopt.graph.dims import Shape, with_rank
from fnopt.graph.inference.layout import permutation, slice_ranges
from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import FLOATS, UNARY, VIEWS
from fnopt.rewrite.analyses import analysis
from fnopt.rewrite.building import repeated, reshaped, size_vector, transposed
from fnopt.rewrite.matching import SWAP_HEADS, both_orders, part_of, with_scalar
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule
from fnopt.runtime.ort.support import FUSED_TYPES

_DEEPEST_SEARCH = 10


@dataclass
class _Rotation:
    x: Value
    tables: tuple[Value, Value]
    """The cosines and the sines."""
    is_interleaved: bool
    """Whether neighbours turn together, rather than an element of each half."""


@rule("Add", stage=Stage.FUSE, rounds=True)
def fuse_rotary_embedding(node: Node, rewriter: Rewriter) -> Value | None:
    """x * cos + concat(-x2, x1) * sin = rotary_embedding(x), where cos and sin are each one table twice over"""
    found = _rotation(node, rewriter)
    if found is None or found.x.dtype not in FUSED_TYPES or found.x.shape != node.output.shape or found.x.rank != 4:
        return None
    x, dims = found.x, found.x.shape or ()
    heads_axis = next((axis for axis in (1, 2) if all(_padded(table)[axis] == 1 for table in found.tables)), None)
    if heads_axis is None or not isinstance(dims[heads_axis], int) or not dims[heads_axis]:
        return None
    halves = [_half(table, found.is_interleaved, rewriter) for table in found.tables if _padded(table)[3] == dims[3]]
    caches = [cache for half in halves if half and (cache := _cache(half, heads_axis, x, rewriter))]
    return _rotate(x, caches, heads_axis, int(found.is_interleaved), rewriter) if len(caches) == 2 else None


def _rotate(x: Value, caches: list[Value], heads_axis: int, interleaved: int, rewriter: Rewriter) -> Value | None:
    dims, swap = x.shape or (), x.made_by("Transpose")
    if heads_axis == 1 and not (swap and permutation(swap) == SWAP_HEADS):
        return rewriter.add("RotaryEmbedding", x, *caches, interleaved=interleaved)
    # With the heads last and merged, the nodes around it that rearrange them can cancel.
    batch, length, heads, size = dims[0], dims[3 - heads_axis], dims[heads_axis], dims[3]
    merged = reshaped(rewriter, swap.inputs[0] if swap and heads_axis == 1 else x, (batch, length, heads * size))
    rotated = merged and rewriter.add("RotaryEmbedding", merged, *caches, num_heads=heads, interleaved=interleaved)
    result = rotated and reshaped(rewriter, rotated, (batch, length, heads, size))
    return result and (transposed(rewriter, result, SWAP_HEADS) if heads_axis == 1 else result)


@rule("Mul", stage=Stage.REGROUP)
def negate_shared_factor(node: Node, rewriter: Rewriter) -> Value | None:
    """concat(-a, b) * s = concat(a, b) * (s * [-1, ..., 1, ...]), whose last product all the readers of s share"""
    for value, factor in both_orders(node):
        concat = value.only_from("Concat")
        negation = concat and concat.inputs[0].only_from("Neg")
        if concat is None or negation is None or len(concat.inputs) != 2 or value.dtype not in FLOATS:
            continue
        if not (value.shape and factor.shape and negation.output.shape) or len(factor.uses) < 2:
            continue
        length, negated = value.shape[-1], negation.output.shape[-1]
        is_along_last = concat.attrs["axis"] in (-1, len(value.shape) - 1) and factor.shape[-1] == length
        if is_along_last and isinstance(length, int) and isinstance(negated, int):
            signs = rewriter.constants.of_array(np.where(np.arange(length) < negated, -1, 1), value.dtype)
            joined = rewriter.like(concat, negation.inputs[0], concat.inputs[1])
            return rewriter.add("Mul", joined, rewriter.add("Mul", factor, signs))
    return None


def _rotation(node: Node, rewriter: Rewriter) -> _Rotation | None:
    for plain, turned in both_orders(node):
        first, second = plain.only_from("Mul"), turned.only_from("Mul")
        if first is None or second is None:
            return None
        for swapped, sines in both_orders(second):
            x = _rotated_halves(swapped, rewriter) or _rotated_pairs(swapped)
            if x is not None and x in first.inputs:
                cosines = first.inputs[first.inputs[0] is x]
                is_interleaved = swapped.made_by("Concat") is None
                return _Rotation(x, (cosines, sines), is_interleaved) if cosines.rank and sines.rank else None
    return None


def _rotated_pairs(value: Value) -> Value | None:
    """Return `x` if `value` is -x[1], x[0], -x[3], x[2], ... along its last axis."""
    merge = value.only_from(*VIEWS)
    stack = merge and merge.inputs[0].only_from("Concat")
    if stack is None or len(stack.inputs) != 2 or stack.attrs["axis"] not in (-1, 4) or stack.output.rank != 5:
        return None
    first, second = (part.only_from(*VIEWS) for part in stack.inputs)
    negation = first and first.inputs[0].only_from("Neg")
    odd, even = negation and negation.inputs[0].made_by("Slice"), second and second.inputs[0].made_by("Slice")
    if odd is None or even is None or (x := odd.inputs[0]) is not even.inputs[0] or x.shape != value.shape:
        return None
    picks = [
        [(axis, start, step) for axis, (start, _, step) in (slice_ranges(cut) or {}).items()] for cut in (odd, even)
    ]
    halved = odd.output.shape or ()
    is_whole = len(halved) == 4 and x.shape == (*halved[:3], halved[3] * 2) and stack.output.shape == (*halved, 2)
    return x if is_whole and picks == [[(3, 1, 2)], [(3, 0, 2)]] and even.output.shape == halved else None


def _rotated_halves(value: Value, rewriter: Rewriter) -> Value | None:
    """Return `x` if `value` is concat(-x2, x1), where x1 and x2 are the halves of its last axis."""
    concat = value.only_from("Concat")
    negation = concat and concat.inputs[0].only_from("Neg")
    if concat is None or negation is None or len(concat.inputs) != 2 or concat.attrs["axis"] not in (-1, 3):
        return None
    low, high = part_of(concat.inputs[1], rewriter), part_of(negation.inputs[0], rewriter)
    if low is None or high is None:
        return None
    x, half = low.whole, low.end
    is_rotation = low == (x, 3, 0, half) and high == (x, 3, half, 2 * half) and (x.shape or ())[3] == 2 * half
    return x if is_rotation and half else None


def _padded(table: Value) -> Shape:
    return with_rank(table.shape or (), 4)


def _half(table: Value, is_interleaved: bool, rewriter: Rewriter, depth: int = _DEEPEST_SEARCH) -> Value | None:
    """Halve a table of sines or cosines along its last axis, if the two entries of each pair are provably equal."""
    node, dims = table.producer, table.shape
    if not dims or not isinstance(size := dims[-1], int) or size % 2:
        return None
    if table.tensor is not None:
        return _constant_half(table, size, is_interleaved, rewriter)
    if node is None or not node.op or not node.inputs or not depth:
        return None
    if is_interleaved and (found := repeated(table, rewriter)) and found[1:] == (len(dims) - 1, 2):
        return found[0]
    if node.op == "Concat":
        is_twice = node.inputs == [node.inputs[0]] * 2 and node.attrs["axis"] in (-1, len(dims) - 1)
        return node.inputs[0] if is_twice and not is_interleaved else None
    pair = with_scalar(node) if node.op in ("Mul", "Div") else None
    source = pair[0] if pair else node.inputs[0]
    if not (source.shape and source.shape[-1] == size and (pair or _keeps_last_axis(node))):
        return None
    half = _half(source, is_interleaved, rewriter, depth - 1)
    if half is None or node.op in VIEWS:
        return half and reshaped(rewriter, half, (*dims[:-1], size // 2))
    return rewriter.like(node, *(half if value is source else value for value in node.inputs))


def _constant_half(table: Value, size: int, is_interleaved: bool, rewriter: Rewriter) -> Value | None:
    if not _has_equal_halves(rewriter, table, is_interleaved):
        return None
    end, steps = (size, [2]) if is_interleaved else (size // 2, None)
    return rewriter.add("Slice", table, starts=[0], ends=[end], axes=[(table.rank or 0) - 1], steps=steps)


@analysis
def _has_equal_halves(rewriter: Rewriter, table: Value, is_interleaved: bool) -> bool:
    array = table.array()
    middle = array.shape[-1] // 2
    one, other = (np.s_[::2], np.s_[1::2]) if is_interleaved else (np.s_[:middle], np.s_[middle:])
    return array[..., one].tobytes() == array[..., other].tobytes()


def _keeps_last_axis(node: Node) -> bool:
    last = (node.inputs[0].rank or 0) - 1
    if node.op == "Gather":
        return node.attrs["axis"] not in (-1, last)
    if node.op == "Slice":
        return last not in (slice_ranges(node) or [last])
    return node.op in UNARY or node.op in VIEWS


def _cache(half: Value, heads_axis: int, x: Value, rewriter: Rewriter) -> Value | None:
    """Expand the table to [batch, sequence, size / 2], as runtimes do not broadcast it."""
    rewriter.require("RotaryEmbedding")
    dims, whole = _padded(half), x.shape or ()
    leading = whole[0], whole[3 - heads_axis]
    table = reshaped(rewriter, half, (dims[0], dims[3 - heads_axis], dims[3]))
    if table is None or (dims[0], dims[3 - heads_axis]) == leading:
        return table
    target = size_vector(rewriter, (*leading, 1), [x])
    return target and rewriter.add("Expand", table, target)
