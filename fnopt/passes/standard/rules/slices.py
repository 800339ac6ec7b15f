"""Slices and splits."""

from __future__ import annotations

import itertools

from fnopt.graph.dims import LARGEST_SIZE
from fnopt.graph.inference.layout import TO_THE_END, slice_ranges
from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.analyses import analysis
from fnopt.rewrite.building import MOVABLE_TYPES, split
from fnopt.rewrite.matching import part_of
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Stage, rule

_Ranges = dict[int, tuple[int, int, int]]
_BEFORE_THE_START = -(2**63)


@rule("Slice", mends=True)
def spell_backward_end(node: Node, rewriter: Rewriter) -> Value | None:
    """x[a:INT_MAX:-1] = x[a::-1], as ONNX Runtime computes it; its shape inference takes the first for empty"""
    steps = node.ints("steps")
    ends = node.ints("ends") if steps and min(steps) < 0 else None
    dtype = node.operand("ends").dtype
    if not steps or not ends or len(ends) != len(steps) or dtype is None:
        return None
    least, largest = int(dtype.min), (TO_THE_END, LARGEST_SIZE)
    spelled = tuple(least if step < 0 and end in largest else end for end, step in zip(ends, steps, strict=True))
    if spelled == ends:
        return None
    data, starts, _, *others = node.inputs
    return rewriter.add("Slice", data, starts, rewriter.constants.of_ints(spelled, dtype), *others)


@rule("Slice")
def merge_slices(node: Node, rewriter: Rewriter) -> Value | None:
    """x[a, :][:, b] = x[a, b], and x[2:][:3] = x[2:5]"""
    inner = node.inputs[0].only_from("Slice")
    first, second = inner and _fixed_ranges(inner), _fixed_ranges(node)
    if inner is None or not first or not second:
        return None
    dims, merged = inner.inputs[0].shape or (), first | second
    for axis in first.keys() & second.keys():
        if not isinstance(length := dims[axis], int):
            return None
        picked = _picked(_picked(range(length), first[axis]), second[axis])
        stop = picked.stop if picked.stop >= 0 else _BEFORE_THE_START
        merged[axis] = (picked.start, stop, picked.step) if len(picked) > 1 else (*_one_or_none(picked), 1)
    starts, ends, steps = zip(*merged.values(), strict=True)
    strides = None if set(steps) == {1} else steps
    return rewriter.add("Slice", inner.inputs[0], starts=starts, ends=ends, axes=list(merged), steps=strides)


@rule("Slice", "Split")
def take_concat_operand(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """concat(a, b)[:len(a)] = a"""
    concat = node.inputs[0].made_by("Concat")
    if concat is None or (rank := concat.output.rank) is None:
        return None
    axis = concat.attrs["axis"] % rank
    taken = {}
    for output, start in _starts(node, axis, rewriter):
        index = _operands_by_start(rewriter, concat, axis).get(start)
        if index is not None and concat.inputs[index].shape == output.shape:
            taken[output] = concat.inputs[index]
    return taken


@rule("Slice", stage=Stage.REGROUP)
def merge_slices_into_split(node: Node, rewriter: Rewriter) -> dict[Value, Value] | None:
    """x[:2], x[2:5], x[5:] = split(x, [2, 3, rest])"""
    whole, own = node.inputs[0], part_of(node.output, rewriter)
    if len(whole.uses) < 2 or own is None or own.start != 0 or whole.shape is None or whole.dtype not in MOVABLE_TYPES:
        return None
    axis = own.axis
    siblings = (reader.output for reader, _ in whole.uses if reader.op == "Slice" and reader.graph is node.graph)
    found = ((value, part_of(value, rewriter)) for value in siblings)
    stretches = {p.start: (value, p.end) for value, p in found if p and (p.whole, p.axis) == (whole, axis)}
    values, edges = [node.output], [0, own.end]
    while edges[-1] in stretches and stretches[edges[-1]][1] > edges[-1]:
        value, end = stretches[edges[-1]]
        values.append(value)
        edges.append(end)
    if len(values) < 2 or edges[-1] != whole.shape[axis]:
        return None
    parts = split(rewriter, whole, axis, [end - start for start, end in itertools.pairwise(edges)])
    return dict(zip(values, parts, strict=True))


@analysis
def _operands_by_start(rewriter: Rewriter, concat: Node, axis: int) -> dict[object, int]:
    """Map each place along `axis` at which an operand of a Concat begins to the index of that operand."""
    shapes = list(itertools.takewhile(lambda dims: dims is not None, (value.shape for value in concat.inputs)))
    starts = itertools.accumulate((dims[axis] for dims in shapes if dims), initial=0)
    return dict(zip(starts, range(len(shapes)), strict=False))


def _starts(node: Node, axis: int, rewriter: Rewriter) -> list[tuple[Value, object]]:
    """Return where each output of a Slice or Split begins along `axis`, if it is contiguous along that axis."""
    if node.op == "Slice":
        part = part_of(node.output, rewriter)
        return [(node.output, part.start)] if part and part.axis == axis else []
    if node.attrs["axis"] % (node.inputs[0].rank or 1) != axis:
        return []
    starts = itertools.accumulate((value.shape[axis] for value in node.outputs if value.shape), initial=0)
    return list(zip(node.outputs, starts, strict=False))


def _fixed_ranges(node: Node) -> _Ranges | None:
    fixed = {}
    for axis, (start, end, step) in (slice_ranges(node) or {}).items():
        if not (isinstance(start, int) and isinstance(end, int)):
            return None
        fixed[axis] = start, end, step
    return fixed


def _picked(indices: range, bounds: tuple[int, int, int]) -> range:
    start, end, step = bounds
    return indices[max(start, -len(indices)) : end : step]


def _one_or_none(picked: range) -> tuple[int, int]:
    return (picked[0], picked[0] + 1) if picked else (0, 0)
