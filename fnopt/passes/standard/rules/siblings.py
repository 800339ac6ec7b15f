"""Rules that merge like operations on the parts of a tensor into one operation on the whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from fnopt.graph.dims import static, with_rank
from fnopt.graph.inference.layout import permutation
from fnopt.graph.inference.table import replaced
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import FLOATS, UNARY
from fnopt.passes.standard.exactness import has_one_right_result
from fnopt.rewrite.building import MOVABLE_TYPES, reshaped, split, transposed
from fnopt.rewrite.matching import operation_key, with_constant
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule
from fnopt.runtime.ort.optimizer import LARGEST_MERGED_WEIGHT

_LEAST_DEPTH, _NARROW = 32, 256
"""Merging costs a copy, which shows unless the product is deep enough to dwarf it, or the result is narrow."""
_MOST_READERS = 64


@rule("MatMul", "Gemm", stage=Stage.REGROUP, rounds=True)  # the width of a product decides how its sums are grouped
def merge_sibling_matmuls(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """x @ a, x @ b, x @ c = split(x @ concat(a, b, c))"""
    group = _siblings(node)
    # Two products and their Split are as many nodes as before, unless their biases merge too.
    if len(group) < 2 or (len(group) == 2 and not all(_bias(other.output) for other in group)):
        return None
    axis = 0 if node.attrs.get("transB") else 1
    weights = [other.inputs[1] for other in group]
    shapes = [static(weight.shape) or () for weight in weights]
    widths, depth = [dims[axis] for dims in shapes], shapes[0][1 - axis]
    if sum(weight.nbytes for weight in weights) > LARGEST_MERGED_WEIGHT or (
        depth < _LEAST_DEPTH and sum(widths) > _NARROW
    ):
        return None
    merged = _joined(weights, axis - 2, widths, rewriter)
    bias = ABSENT if node.input(2) is ABSENT else _joined([other.inputs[2] for other in group], -1, widths, rewriter)
    if merged is None or bias is None:
        return None
    whole = rewriter.like(node, node.inputs[0], merged, bias)
    parts = split(rewriter, whole, (whole.rank or 0) - 1, widths)
    return {other.output: part for other, part in zip(group, parts, strict=True)}


def _siblings(node: Node) -> list[Node]:
    source = node.inputs[0]
    if not 1 < len(source.uses) <= _MOST_READERS or (kind := _kind(node)) is None:
        return []
    group = [other for other, index in source.uses if not index and other.graph is node.graph and _kind(other) == kind]
    return sorted(group, key=lambda other: other.position)


def _kind(node: Node) -> Hashable:
    """Return a key that is equal for products which can be merged, or None unless the node has a weight of its own."""
    if node.op not in ("MatMul", "Gemm") or node.output.dtype not in MOVABLE_TYPES or not node.output.rank:
        return None
    weights = node.inputs[1]
    if not weights.nbytes or weights.rank != 2 or len(weights.uses) > 1:
        return None
    return node.op, operation_key(node), len(node.inputs)


def _bias(value: Value) -> Value | None:
    """Return the constant that the only reader of `value` adds to it."""
    reader = value.reader()
    pair = with_constant(reader) if reader and reader.op == "Add" and reader.output.shape == value.shape else None
    return pair and pair[1]


def _joined(constants: Sequence[Value], axis: int, lengths: Sequence[int], rewriter: Rewriter) -> Value | None:
    """Join the parts' constants into one operand for the whole tensor. `axis` counts from the end."""
    dtype = constants[0].dtype
    if dtype is None or any(value.tensor is None for value in constants):
        return None
    shapes = [static(value.shape) or () for value in constants]
    rank = max(-axis, *map(len, shapes))
    padded = [with_rank(dims, rank) for dims in shapes]
    others = {replaced(dims, axis, 1) for dims in padded if set(dims) != {1}} or {(1,) * rank}
    if len(others) > 1 or any(dims[axis] not in (1, length) for dims, length in zip(padded, lengths, strict=True)):
        return None
    (common,) = others
    targets = [static(replaced(common, axis, length)) or () for length in lengths]

    def compute(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(list(map(np.broadcast_to, arrays, targets)), axis)

    return rewriter.constants.computed(compute, constants, dtype, static(replaced(common, axis, sum(lengths))) or ())


@dataclass
class _Parts:
    """The outputs of a Split, with the one reader of each."""

    whole: Value
    axis: int
    lengths: Sequence[int]
    readers: list[Node]


@rule("Split", stage=Stage.REGROUP, must_shrink=True)
def hoist_over_split(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """f(split(x)[0]), f(split(x)[1]) = split(f(x))"""
    whole = node.inputs[0]
    if whole.rank is None or whole.dtype not in MOVABLE_TYPES:
        return None
    axis = node.attrs["axis"] % whole.rank
    lengths = static(tuple(part.shape[axis] for part in node.outputs if part.shape))
    if not lengths or not all(lengths):
        return None
    if whole.dtype in FLOATS and any(map(_bias, node.outputs)):
        return _hoist_biases(node, axis, lengths, rewriter)
    readers = [reader for part in node.outputs if (reader := part.reader()) and reader.op in _HOISTS]
    if len(readers) < len(lengths) or any(r.op != readers[0].op or r.output.shape is None for r in readers):
        return None
    results = _HOISTS[readers[0].op](_Parts(whole, axis, lengths, readers), rewriter)
    return {reader.output: result for reader, result in zip(readers, results, strict=True)} if results else None


def _hoist_biases(node: Node, axis: int, lengths: Sequence[int], rewriter: Rewriter) -> dict[Value, Value] | None:
    """Add the parts' biases before the Split. A part without one gets -0.0, which changes no number."""
    whole, biases = node.inputs[0], [_bias(part) for part in node.outputs]
    results = [
        reader.output if bias and (reader := part.reader()) else part
        for part, bias in zip(node.outputs, biases, strict=True)
    ]
    nothing = rewriter.constants.of_array(-0.0, whole.dtype)
    bias = _joined([bias or nothing for bias in biases], axis - (whole.rank or 0), lengths, rewriter)
    return bias and dict(zip(results, split(rewriter, rewriter.add("Add", whole, bias), axis, lengths), strict=True))


def _hoist_unary(parts: _Parts, rewriter: Rewriter) -> list[Value] | None:
    first = parts.readers[0]
    if rewriter.exact and not has_one_right_result(first):
        return None
    if len(set(map(operation_key, parts.readers))) > 1 or first.output.dtype not in MOVABLE_TYPES:
        return None
    return split(rewriter, rewriter.like(first, parts.whole), parts.axis, parts.lengths)


def _hoist_reshapes(parts: _Parts, rewriter: Rewriter) -> list[Value] | None:
    """Reshape before the Split, if each part's reshape only divides the split axis into like blocks, such as heads."""
    axis, lengths, shapes = parts.axis, parts.lengths, [reader.output.shape or () for reader in parts.readers]
    before, block = (parts.whole.shape or ())[:axis], shapes[0][axis + 1 :]
    if any(len(shape) <= axis or shape[:axis] != before or shape[axis + 1 :] != block for shape in shapes):
        return None
    counts = static(tuple(shape[axis] for shape in shapes))
    if not counts or 0 in counts or any(c * lengths[0] != counts[0] * n for c, n in zip(counts, lengths, strict=True)):
        return None
    whole = reshaped(rewriter, parts.whole, (*before, sum(counts), *block))
    return whole and split(rewriter, whole, axis, counts)


def _hoist_transposes(parts: _Parts, rewriter: Rewriter) -> list[Value]:
    orders = [permutation(reader) or () for reader in parts.readers]
    ((common, _),) = Counter(orders).most_common(1)
    pieces = split(rewriter, transposed(rewriter, parts.whole, common), common.index(parts.axis), parts.lengths)
    return [
        transposed(rewriter, piece, [common.index(axis) for axis in order])
        for piece, order in zip(pieces, orders, strict=True)
    ]


_HOISTS = {**dict.fromkeys(UNARY, _hoist_unary), "Reshape": _hoist_reshapes, "Transpose": _hoist_transposes}
