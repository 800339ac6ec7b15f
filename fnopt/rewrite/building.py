"""Small groups of nodes that rules of several families build."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

import onnx_ir as ir

from fnopt.graph.dims import Dim, Shape, positive, product, static
from fnopt.graph.nodes import Value
from fnopt.graph.operators import VIEWS
from fnopt.rewrite.rewriter import Rewriter

MOVABLE_TYPES = {dtype for dtype in ir.DataType if 0 < dtype <= ir.DataType.UINT64} | {ir.DataType.BFLOAT16}
"""Runtimes have every layout operator for these. For 8-bit floats and smaller types, they have only some."""

_FIRST_WITH_ALLOWZERO, _FIRST_WITH_SHAPE_RANGE = 14, 15
_MOST_READERS_SEARCHED = 32


def reshaped(rewriter: Rewriter, value: Value, shape: Shape, *, may_compute: bool = False) -> Value | None:
    """Reshape `value` with at most one node, or return None. `may_compute` allows more nodes to compute sizes."""
    source = value.shape
    if source == shape:
        return value
    if value.dtype not in MOVABLE_TYPES:
        return None
    if source is not None:
        if axes := _extra_ones(shape, source):
            return rewriter.add("Unsqueeze", value, axes=axes)
        if axes := _extra_ones(source, shape):
            return rewriter.add("Squeeze", value, axes=axes)
    if (result := reshaped_by_constant(rewriter, value, shape)) is not None:
        return result
    if source is not None and len(shape) == 2 and rewriter.opset >= 9:  # floats only before that
        for axis in range(len(source) + 1):
            if (product(source[:axis]), product(source[axis:])) == shape:
                return rewriter.add("Flatten", value, axis=axis)
    if may_compute and rewriter.opset >= _FIRST_WITH_ALLOWZERO and (target := size_vector(rewriter, shape, [value])):
        return rewriter.add("Reshape", value, target, allowzero=1)
    return None


def reshaped_by_constant(rewriter: Rewriter, value: Value, shape: Shape) -> Value | None:
    """Build a Reshape with a constant target, made of numbers, 0 for "copy" and at most one -1, or return None."""
    source = value.shape or ()
    target = [
        dim if isinstance(dim, int) and dim > 0 else 0 if axis < len(source) and dim == source[axis] else -1
        for axis, dim in enumerate(shape)
    ]
    # What -1 stands for cannot be worked out beside a size of zero.
    if -1 not in target or (
        target.count(-1) == 1 and all(positive(d) for d, t in zip(shape, target, strict=True) if t != -1)
    ):
        return rewriter.add("Reshape", value, shape=target)
    if (fixed := static(shape)) is not None and rewriter.opset >= _FIRST_WITH_ALLOWZERO:
        return rewriter.add("Reshape", value, shape=fixed, allowzero=1)
    return None


def _extra_ones(longer: Shape, shorter: Shape) -> list[int]:
    """Return the axes of size one whose removal turns `longer` into `shorter`, or [] if there are none."""
    axes: list[int] = []
    for axis, dim in enumerate(longer):
        matched = axis - len(axes)
        if matched == len(shorter) or dim != shorter[matched]:
            if dim != 1:
                return []
            axes.append(axis)
    return axes if len(longer) - len(axes) == len(shorter) else []


def transposed(rewriter: Rewriter, value: Value, order: Sequence[int]) -> Value:
    return value if list(order) == sorted(order) else rewriter.add("Transpose", value, perm=order)


def split(rewriter: Rewriter, value: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    return rewriter.add_node("Split", [value], len(lengths), {"axis": axis, "split": lengths}).outputs


def size_vector(
    rewriter: Rewriter, dims: Shape, holders: Sequence[Value], computed: Sequence[Value] = ()
) -> Value | None:
    """Build `dims` as a tensor from the shapes of the graph's inputs or of `holders`, or from `computed` sizes."""
    inputs = (rewriter.input_with_size(dim) for dim in dims if not isinstance(dim, int))
    candidates = [*filter(None, inputs), *holders]
    whole = next((holder for holder in candidates if set(dims).issubset(holder.shape or ())), None)
    singles = {value.items[0]: value for value in computed if value.items and value.shape == (1,)}

    def holder_of(dim: Dim) -> Value | None:
        if whole is not None or isinstance(dim, int) or dim in singles:
            return whole
        return next((holder for holder in candidates if dim in (holder.shape or ())), None)

    pieces = []
    for (holder, is_number), run in itertools.groupby(dims, lambda d: (holder_of(d), not whole and isinstance(d, int))):
        wanted = tuple(run)
        if holder is not None:
            pieces.append(_sizes_of(rewriter, holder, wanted))
        elif is_number:
            pieces.append(rewriter.constants.of_ints(static(wanted) or ()))
        elif singles.keys() >= set(wanted):
            pieces += map(singles.__getitem__, wanted)
        else:
            return None
    return pieces[0] if len(pieces) == 1 else rewriter.add("Concat", *pieces, axis=0)


def _sizes_of(rewriter: Rewriter, holder: Value, dims: Shape) -> Value:
    shape = holder.shape or ()
    start = shape.index(dims[0])
    if shape[start : start + len(dims)] == dims and dims != shape and rewriter.opset >= _FIRST_WITH_SHAPE_RANGE:
        return rewriter.add("Shape", holder, start=start, end=start + len(dims))
    whole = _shape_of(rewriter, holder)
    return whole if dims == shape else rewriter.add("Gather", whole, indices=[shape.index(dim) for dim in dims])


def _shape_of(rewriter: Rewriter, holder: Value) -> Value:
    for reader, _ in itertools.islice(holder.uses, _MOST_READERS_SEARCHED):
        if reader.op == "Shape" and reader.output.items == holder.shape and reader.graph.encloses(rewriter.graph):
            return rewriter.reuse(reader)[0]
    return rewriter.add("Shape", holder)


def repeated(value: Value, rewriter: Rewriter) -> tuple[Value, int, int] | None:
    """If `value` repeats each entry of a tensor along an axis, return that tensor, the axis and the count."""
    merge = value.made_by("Reshape")
    spread = merge and merge.inputs[0].only_from("Expand", "Tile")
    narrow, wide = spread and spread.inputs[0].shape, spread and spread.output.shape
    if spread is None or not narrow or not wide or len(narrow) != len(wide):
        return None
    for axis in range(len(narrow) - 1):
        before, times, after = narrow[: axis + 1], wide[axis + 1], narrow[axis + 2 :]
        is_spread = narrow[axis + 1] == 1 and isinstance(times, int) and times > 1 and wide == (*before, times, *after)
        if is_spread and value.shape == (*before[:-1], before[-1] * times, *after):
            view = spread.inputs[0].made_by(*VIEWS)
            source = reshaped(rewriter, (view or spread).inputs[0], before + after)
            return source and (source, axis, cast(int, times))
    return None
