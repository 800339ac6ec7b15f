"""Gathers with known indices, and what can be written as one."""

from __future__ import annotations

import math

import numpy as np

from fnopt.graph.dims import static
from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import VIEWS
from fnopt.rewrite.building import repeated, reshaped
from fnopt.rewrite.matching import part_of
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule

_LEAST_BLOCK = 8
"""Gather copies block by block, which is slow where the blocks are a few elements each."""
_MOST_INDICES = 128


@rule("Gather")
def remove_gather_of_all(node: Node, rewriter: Rewriter) -> Value | None:
    """x[[0, 1, ..., n - 1]] = x"""
    data, indices = node.inputs
    if data.shape is None or node.output.shape is None:
        return None
    length = data.shape[node.attrs["axis"]]
    if (source := indices.made_by("Range")) is not None:
        is_all = [value.items for value in source.inputs] == [(0,), (length,), (1,)]
        return data if is_all else None
    picked = static(indices.items)
    if not picked or length != len(picked) or any(index % length != place for place, index in enumerate(picked)):
        return None
    return reshaped(rewriter, data, node.output.shape)


@rule("Gather")
def merge_gathers(node: Node, rewriter: Rewriter) -> Value | None:
    """x[a][b] = x[a[b]], for constant a and b along one axis"""
    inner = node.inputs[0].only_from("Gather")
    if inner is None or (rank := inner.inputs[0].rank) is None or inner.inputs[1].rank != 1:
        return None
    first, second = inner.inputs[1], node.inputs[1]
    if first.tensor is None or second.tensor is None or (inner.attrs["axis"] - node.attrs["axis"]) % rank:
        return None
    if second.items is None:  # the others have been checked to be in range
        return None
    return rewriter.like(node, inner.inputs[0], rewriter.constants.of_array(first.array()[second.array()]))


@rule("Gather", must_shrink=True)
def take_stacked_operand(node: Node, rewriter: Rewriter) -> Value | None:
    """stack(a, b)[1] = b"""
    concat, index = node.inputs[0].made_by("Concat"), node.inputs[1].scalar()
    if concat is None or index is None or not (dims := concat.output.shape) or node.output.shape is None:
        return None
    axis = node.attrs["axis"]
    if (concat.attrs["axis"] - axis) % len(dims) or dims[axis] != len(concat.inputs):
        return None
    if any(value.shape is None or value.shape[axis] != 1 for value in concat.inputs):
        return None
    operand = concat.inputs[index]
    view = operand.made_by(*VIEWS)
    return reshaped(rewriter, view.inputs[0] if view else operand, node.output.shape)


@rule(*VIEWS)
def reshape_indices(node: Node, rewriter: Rewriter) -> Value | None:
    """unsqueeze(x[3]) = x[[3]], and squeeze(x[3:4]) = x[3]"""
    picked, shape = node.inputs[0], node.output.shape
    inner = picked.only_from("Gather", "Slice")
    if inner is None or shape is None or (dims := inner.inputs[0].shape) is None:
        return None
    if inner.op == "Gather" and inner.inputs[1].tensor is not None:
        axis, indices = inner.attrs["axis"] % len(dims), static(inner.inputs[1].items)
    elif (part := part_of(picked, rewriter)) and part.end - part.start == 1:
        axis, indices = part.axis, (part.start,)
        if math.prod(static(dims[axis + 1 :]) or [0]) == 1:  # blocks of one element
            return None
    else:
        return None
    end = len(shape) - len(dims) + axis + 1
    layout = static(shape[axis:end])
    if not indices or layout is None or end < axis or shape[:axis] + shape[end:] != dims[:axis] + dims[axis + 1 :]:
        return None
    if math.prod(layout) != len(indices):
        return None
    return rewriter.add("Gather", inner.inputs[0], rewriter.constants.of_ints(indices, dims=layout), axis=axis)


@rule("Reshape", stage=Stage.REGROUP, must_shrink=True)
def gather_repeats(node: Node, rewriter: Rewriter) -> Value | None:
    """reshape(expand(unsqueeze(x))) = x[[0, 0, 1, 1, ...]], which repeats each entry along an axis"""
    found = repeated(node.output, rewriter)
    if found is None:
        return None
    source, axis, times = found
    dims = source.shape or ()
    length, block = dims[axis], math.prod(dim for dim in dims[axis + 1 :] if isinstance(dim, int))
    if not isinstance(length, int) or length * times > _MOST_INDICES or block < _LEAST_BLOCK:
        return None
    return rewriter.add("Gather", source, indices=np.arange(length).repeat(times).tolist(), axis=axis)
