"""Doing once, on a whole, what several nodes do to its parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from fnopt.graph.dims import static
from fnopt.graph.inference.layout import permutation
from fnopt.graph.inference.table import replaced
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import FLOATS, UNARY
from fnopt.standard.building import MOVABLE_TYPES, reshaped, split, transposed
from fnopt.standard.matching import both_orders, with_constant
from fnopt.standard.rewriter import Rewriter
from fnopt.standard.rule import Stage, rule
from fnopt.standard.rules.redundancy import operation_key

_LARGEST_WEIGHT = 32 << 20
"""Products larger than this gain nothing from being one, and the merged weight is in memory while it is written."""
_LEAST_DEPTH, _NARROW = 32, 256
"""Splitting the result copies it, which shows unless the product is deep enough to dwarf that, or the result narrow."""
_MOST_READERS = 256


@rule("MatMul", "Gemm", "MatMulInteger", stage=Stage.REGROUP)
def merge_sibling_matmuls(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """x @ a, x @ b, x @ c = split(x @ concat(a, b, c))"""
    source = node.inputs[0]
    if not 1 < len(source.uses) <= _MOST_READERS or (kind := _kind(node)) is None:
        return None
    group = [other for other, index in source.uses if index == 0 and other.graph is node.graph and _kind(other) == kind]
    group.sort(key=lambda other: other.position)
    while len(group) > 1 and sum(other.inputs[1].nbytes for other in group) > _LARGEST_WEIGHT:
        group.pop()
    # Two products and their Split are as many nodes as before, unless their biases merge too.
    if len(group) < 2 or (len(group) == 2 and not all(map(_has_more_to_merge, group))):
        return None
    axis = 0 if node.attrs.get("transB") else 1
    weights = [other.inputs[1] for other in group]
    shapes = [static(weight.shape) or () for weight in weights]
    widths, depth = [dims[axis] for dims in shapes], shapes[0][1 - axis]
    if depth < _LEAST_DEPTH and sum(widths) > _NARROW:
        return None
    operands = [source, _concatenated(weights, axis, rewriter)]
    if node.op == "MatMulInteger":
        operands.append(node.input(2))  # the zero point of the input that they share
    for index in range(len(operands), len(node.inputs)):
        if (joined := _join([other.inputs[index] for other in group], -1, widths, rewriter)) is None:
            return None
        operands.append(joined)
    whole = rewriter.like(node, *operands)
    parts = split(rewriter, whole, (whole.rank or 0) - 1, widths)
    return {other.output: part for other, part in zip(group, parts, strict=True)}


@rule("Split", stage=Stage.REGROUP, must_shrink=True)
def hoist_over_split(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """f(split(x)[0]), f(split(x)[1]) = split(f(x))"""
    whole, readers = node.inputs[0], [part.reader() for part in node.outputs]
    if whole.rank is None or whole.dtype not in MOVABLE_TYPES or any(part.shape is None for part in node.outputs):
        return None
    axis = node.attrs["axis"] % whole.rank
    lengths = static(tuple(part.shape[axis] for part in node.outputs if part.shape))
    if not lengths or not all(lengths):
        return None
    if any(reader and reader.op == "Add" for reader in readers) and whole.dtype in FLOATS:
        return _hoist_biases(node, axis, lengths, rewriter)
    present = [
        reader for reader in readers if reader is not None and reader.outputs and reader.output.shape is not None
    ]
    if len(present) < len(readers) or len({reader.op for reader in present}) > 1:
        return None
    hoist = _HOISTS.get(present[0].op)
    results = hoist and hoist(node, present, axis, lengths, rewriter)
    return {reader.output: result for reader, result in zip(present, results, strict=True)} if results else None


def _kind(node: Node) -> Hashable:
    """Equal for the products that can be one. None for a node that is no product with a weight of its own."""
    if node.op not in ("MatMul", "Gemm", "MatMulInteger") or node.output.dtype not in MOVABLE_TYPES:
        return None
    weights = node.inputs[1]
    if (
        weights.tensor is None
        or weights.rank != 2
        or len(weights.uses) > 1
        or not weights.nbytes
        or not node.output.rank
    ):
        return None
    if node.op == "MatMulInteger":  # not every runtime takes a zero point for each column
        own = node.input(3)
        return node.op, weights.dtype, node.input(2), own if own.scalar() is not None or own.tensor is None else None
    return (
        node.op,
        operation_key(node),
        len(node.inputs),
        node.input(2) is ABSENT or node.input(2).tensor is not None or node,
    )


def _has_more_to_merge(node: Node) -> bool:
    reader = node.output.reader()
    return reader is not None and (reader.op == "Cast" or (reader.op == "Add" and with_constant(reader) is not None))


def _concatenated(constants: Sequence[Value], axis: int, rewriter: Rewriter) -> Value:
    shapes, dtype = [static(constant.shape) or () for constant in constants], constants[0].dtype
    assert dtype is not None
    dims = static(replaced(shapes[0], axis, sum(shape[axis] for shape in shapes))) or ()
    return rewriter.constants.computed(lambda *arrays: np.concatenate(arrays, axis), constants, dtype, dims)


def _join(values: Sequence[Value], axis: int, lengths: Sequence[int], rewriter: Rewriter) -> Value | None:
    """One operand that does for the whole what each of `values` does for a part. `axis` counts from the end."""
    first = values[0]
    is_flat = first.shape is not None and (len(first.shape) < -axis or first.shape[axis] == 1)
    if all(value is first for value in values) and (is_flat or first is ABSENT):
        return first
    if all(value.tensor is not None for value in values):
        shapes = [static(value.shape) or () for value in values]
        rank = max(-axis, *map(len, shapes))
        padded = [(1,) * (rank - len(dims)) + dims for dims in shapes]
        others = {replaced(dims, axis, 1) for dims in padded if max(dims) > 1} or {(1,) * rank}
        if (
            len(others) > 1
            or first.dtype is None
            or any(d[axis] not in (1, n) for d, n in zip(padded, lengths, strict=True))
        ):
            return None
        (common,) = others
        targets = [static(replaced(common, axis, length)) or () for length in lengths]

        def compute(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate(list(map(np.broadcast_to, arrays, targets)), axis)

        return rewriter.constants.computed(
            compute, values, first.dtype, static(replaced(common, axis, sum(lengths))) or ()
        )
    # Dynamic quantization scales each part by one shared number times a constant.
    pairs = [pair for value in values if (pair := with_constant(value.only_from("Mul")))]
    if len(pairs) < len(values) or any(pair[0] is not pairs[0][0] for pair in pairs) or pairs[0][0].rank != 0:
        return None
    constant = _join([pair[1] for pair in pairs], axis, lengths, rewriter)
    return constant and rewriter.add("Mul", pairs[0][0], constant)


def _hoist_biases(node: Node, axis: int, lengths: Sequence[int], rewriter: Rewriter) -> dict[Value, Value] | None:
    """A part that gets no bias is given -0.0, which changes no number."""
    whole, results, biases = node.inputs[0], [], []
    for part in node.outputs:
        reader = part.reader()
        pair = with_constant(reader) if reader and reader.op == "Add" and reader.output.shape == part.shape else None
        results.append(reader.output if reader and pair else part)
        biases.append(pair[1] if pair else rewriter.constants.of_array(-0.0, whole.dtype))
    bias = _join(biases, axis - (whole.rank or 0), lengths, rewriter)
    return bias and dict(zip(results, split(rewriter, rewriter.add("Add", whole, bias), axis, lengths), strict=True))


def _hoist_unary(
    node: Node, readers: list[Node], axis: int, lengths: Sequence[int], rewriter: Rewriter
) -> list[Value] | None:
    if len(set(map(operation_key, readers))) > 1 or readers[0].output.dtype not in MOVABLE_TYPES:
        return None
    return split(rewriter, rewriter.like(readers[0], node.inputs[0]), axis, lengths)


def _hoist_scales(
    node: Node, readers: list[Node], axis: int, lengths: Sequence[int], rewriter: Rewriter
) -> list[Value] | None:
    pairs = list(zip(readers, node.outputs, strict=True))
    if any(reader.output.shape != part.shape for reader, part in pairs):
        return None
    factors = [next(other for own, other in both_orders(reader) if own is part) for reader, part in pairs]
    factor = _join(factors, axis - (node.inputs[0].rank or 0), lengths, rewriter)
    return factor and split(rewriter, rewriter.add("Mul", node.inputs[0], factor), axis, lengths)


def _hoist_reshapes(
    node: Node, readers: list[Node], axis: int, lengths: Sequence[int], rewriter: Rewriter
) -> list[Value] | None:
    """For reshapes that only divide the split axis into blocks of one shape, as into attention heads."""
    dims, shapes = node.inputs[0].shape or (), [reader.output.shape or () for reader in readers]
    if any(
        len(shape) <= axis or shape[:axis] != dims[:axis] or shape[axis + 1 :] != shapes[0][axis + 1 :]
        for shape in shapes
    ):
        return None
    counts = static(tuple(shape[axis] for shape in shapes))
    if (
        not counts
        or not all(counts)
        or any(count * lengths[0] != counts[0] * n for count, n in zip(counts, lengths, strict=True))
    ):
        return None
    whole = reshaped(rewriter, node.inputs[0], replaced(shapes[0], axis, sum(counts)))
    return whole and split(rewriter, whole, axis, counts)


def _hoist_transposes(
    node: Node, readers: list[Node], axis: int, lengths: Sequence[int], rewriter: Rewriter
) -> list[Value]:
    orders = [permutation(reader) or () for reader in readers]
    ((common, _),) = Counter(orders).most_common(1)
    parts = split(rewriter, transposed(rewriter, node.inputs[0], common), common.index(axis), lengths)
    return [
        transposed(rewriter, part, [common.index(a) for a in order]) for part, order in zip(parts, orders, strict=True)
    ]


_HOISTS = {
    **dict.fromkeys(UNARY, _hoist_unary),
    "Mul": _hoist_scales,
    "Reshape": _hoist_reshapes,
    "Transpose": _hoist_transposes,
}
