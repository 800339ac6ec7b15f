"""Concatenations."""

from __future__ import annotations

from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.matching import part_of
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule


@rule("Concat")
def flatten_concats(node: Node, rewriter: Rewriter) -> Value | None:
    """concat(a, concat(b, c)) = concat(a, b, c)"""
    reader = node.output.reader()
    if reader is not None and _along_same_axis(reader, node):  # the outermost does it for all, in one step
        return None
    operands, pending = [], node.inputs[::-1]
    while pending:
        value = pending.pop()
        inner = value.only_from("Concat")
        if inner is not None and _along_same_axis(inner, node):
            pending += inner.inputs[::-1]
        else:
            operands.append(value)
    return None if operands == node.inputs else rewriter.like(node, *operands)


@rule("Concat")
def drop_empty_operands(node: Node, rewriter: Rewriter) -> Value | None:
    """concat(a, []) = concat(a)"""
    axis, shape = node.attrs["axis"], node.output.shape
    kept = [value for value in node.inputs if value.shape is None or value.shape[axis] != 0]
    if not kept or len(kept) == len(node.inputs):
        return None
    result = rewriter.like(node, *kept)
    return result if shape is not None and result.shape == shape else None


@rule("Concat")
def rejoin_parts(node: Node, rewriter: Rewriter) -> Value | None:
    """concat(split(x)) = x"""
    first, rank = node.inputs[0].made_by("Split", "Slice"), node.output.rank
    if first is None or rank is None:
        return None
    whole, axis = first.inputs[0], node.attrs["axis"] % rank
    if first.op == "Split":
        return whole if first.outputs == node.inputs and first.attrs["axis"] % rank == axis else None
    end = 0
    for value in node.inputs:
        part = part_of(value, rewriter)
        if part is None or (part.whole, part.axis, part.start) != (whole, axis, end):
            return None
        end = part.end
    return whole if whole.shape and whole.shape[axis] == end else None


def _along_same_axis(other: Node, node: Node) -> bool:
    if other.op != "Concat":
        return False
    rank, axes = node.output.rank, (other.attrs["axis"], node.attrs["axis"])
    return bool(axes[0] == axes[1] or (rank and axes[0] % rank == axes[1] % rank))
