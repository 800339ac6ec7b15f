"""Computing only the rows that are read, as when a classifier takes one token from its last layer."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fnopt.graph.dims import static
from fnopt.graph.inference.compute import reduced_axes
from fnopt.graph.inference.layout import TO_THE_END, permutation, slice_ranges
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import BROADCASTING, REDUCTIONS, UNARY
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule

_NORMALIZING = ("LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax")
_POSITIONAL = ("is_causal", "left_window_size", "right_window_size")
_LEAST_WEIGHTS = 1024
"""Only a product with a matrix of this many elements saves more than the extra nodes cost."""
_MOST_ROWS = 16
"""If the axis has an unknown length, the rule is only for this many rows or fewer. More may be most of the axis."""

_Axes = list[int | None]
"""For each operand, the axis that becomes the chosen one of the result, or None if it is needed whole."""


@dataclass(frozen=True)
class _Selection:
    axis: int
    take: Callable[[Value, int], Value]
    """Takes the same rows from another value, along the given axis. The result keeps that axis."""
    is_one_end: bool
    """Whether it is the first row or the last, which an operand of length 1 has too."""


@rule("Gather", "Slice", stage=Stage.REGROUP, rounds=True)
def select_rows_early(node: Node, rewriter: Rewriter) -> Value | None:
    """f(x)[i] = f(x[i]), where f works row by row and includes a large product"""
    source = node.inputs[0]
    selection = _selection(node, rewriter) if source.producer and source.reader() else None
    region = _row_wise_region(source, selection) if selection else {}
    if selection is None or not any(map(_is_heavy, region)):
        return None
    taken = (
        v for inner, (_, axes) in region.items() for v, own in zip(inner.inputs, axes, strict=True) if own is not None
    )
    if not all(rewriter.has(node.op, value.dtype) for value in taken):  # A Cast reads types that Gather does not.
        return None
    built: dict[tuple[Value, int], Value] = {}
    for inner, (axis, axes) in reversed(region.items()):
        for value, own in zip(inner.inputs, axes, strict=True):
            if own is not None and (value, own) not in built:
                built[value, own] = selection.take(value, own)
        operands = [value if own is None else built[value, own] for value, own in zip(inner.inputs, axes, strict=True)]
        if inner.op == "Reshape":
            target = [0] * (axis + 1) + list(static((inner.output.shape or ())[axis + 1 :]) or ())
            built[inner.output, axis] = rewriter.add("Reshape", operands[0], shape=target)
        else:
            built[inner.output, axis] = rewriter.like(inner, *operands)
    rows = built[source, selection.axis]
    return rows if node.output.rank == source.rank else rewriter.add("Squeeze", rows, axes=[selection.axis])


def _selection(node: Node, rewriter: Rewriter) -> _Selection | None:
    """Describe the node, if it takes a few rows that are known beforehand."""
    if not (dims := node.inputs[0].shape):
        return None
    if node.op == "Gather":
        axis, indices = node.attrs["axis"] % len(dims), static(node.inputs[1].items)
        if not indices or node.inputs[1].rank not in (0, 1):
            return None
        count, is_one_end = len(indices), indices in ((0,), (-1,))

        def take(value: Value, own: int) -> Value:
            return rewriter.add("Gather", value, indices=list(indices), axis=own)
    else:
        if len(ranges := slice_ranges(node) or {}) != 1:
            return None
        ((axis, (start, end, step)),) = ranges.items()
        if not (isinstance(start, int) and isinstance(end, int) and step == 1):
            return None
        count = -start if start < 0 else end - start if end >= 0 else TO_THE_END
        is_one_end = (start, end) == (0, 1) or (start == -1 and end >= TO_THE_END)

        def take(value: Value, own: int) -> Value:
            return rewriter.add("Slice", value, starts=[start], ends=[end], axes=[own])

    most = length // 2 if isinstance(length := dims[axis], int) else _MOST_ROWS
    return _Selection(axis, take, is_one_end) if 0 < count <= most else None


def _row_wise_region(source: Value, selection: _Selection) -> dict[Node, tuple[int, _Axes]]:
    """Return the nodes of whose results only the selected rows are read, with readers before their producers.

    Each comes with the axis of those rows in its result, and in its operands.
    """
    region: dict[Node, tuple[int, _Axes]] = {}
    reads, ready = Counter[tuple[Value, int]](), [(source, selection.axis)]
    for value, axis in ready:
        node = value.producer
        if node is None or len(node.outputs) > 1 or node.graph is not next(iter(value.uses))[0].graph:
            continue
        if (axes := _operand_axes(node, axis, selection.is_one_end)) is not None:
            region[node] = axis, axes
            for operand, own in zip(node.inputs, axes, strict=True):
                if own is not None:
                    reads[operand, own] += 1
                    ready += [(operand, own)] if reads[operand, own] == len(operand.uses) else []
    return region


def _operand_axes(node: Node, axis: int, is_one_end: bool) -> _Axes | None:
    """Return None unless each row of the node's result along `axis` comes from the same row of its operands."""
    dims, first = node.output.shape, node.input(0).shape
    if dims is None or first is None or not node.is_standard:
        return None
    rest: _Axes = [None] * (len(node.inputs) - 1)
    if node.op == "Transpose":
        return [order[axis]] if (order := permutation(node)) else None
    if node.op == "Reshape":
        inner = static(dims[axis + 1 :])
        return [axis, *rest] if first[: axis + 1] == dims[: axis + 1] and inner is not None and all(inner) else None
    if node.op in REDUCTIONS:
        reduced = reduced_axes(node)
        return [axis, *rest] if node.attrs["keepdims"] and reduced is not None and axis not in reduced else None
    if node.op == "Attention":
        return _query_axes(node) if axis == len(dims) - 2 and is_one_end else None
    if node.op == "MatMul":
        if axis == len(dims) - 1 or any((value.rank or 0) < 2 for value in node.inputs):
            return None
        if axis == len(dims) - 2:
            return [len(first) - 2, None]
    elif node.op in _NORMALIZING:
        if axis >= node.attrs["axis"] % len(dims):
            return None
    elif node.op not in (*UNARY, *BROADCASTING, "Clip"):
        return None
    return _broadcast_axes(node, axis, is_one_end)


def _query_axes(attention: Node) -> _Axes | None:
    """A row of the result needs its own query and its row of the mask, unless its position counts."""
    assert attention.signature is not None
    defaults, mask = attention.signature.defaults, attention.input(3)
    counts_positions = any(attention.attrs[name] != defaults[name] for name in _POSITIONAL if name in defaults)
    if counts_positions or len(attention.inputs) > 4 or (mask is not ABSENT and (mask.rank or 0) < 2):
        return None
    axes = [(attention.inputs[0].rank or 0) - 2, None, None, None if mask is ABSENT else (mask.rank or 0) - 2]
    return axes[: len(attention.inputs)]


def _broadcast_axes(node: Node, axis: int, is_one_end: bool) -> _Axes | None:
    dims, axes = node.output.shape or (), _Axes()
    for value in node.inputs:
        if value is not ABSENT and value.shape is None:
            return None
        own = axis - len(dims) + (value.rank or 0)
        length = value.shape[own] if value.shape and own >= 0 else 1
        if length not in (1, dims[axis]) and not is_one_end:  # It may or may not be broadcast.
            return None
        axes.append(None if length == 1 else own)
    return axes if any(own is not None for own in axes) else None


def _is_heavy(node: Node) -> bool:
    return node.op == "MatMul" and math.prod(static((node.inputs[1].shape or ())[-2:]) or [0]) >= _LEAST_WEIGHTS
