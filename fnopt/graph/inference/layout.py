"""Shapes of the operators that move, cut or repeat elements."""

from __future__ import annotations

from fnopt.graph.dims import LARGEST_SIZE, Dim, Shape, at_least, bounds, positive, product
from fnopt.graph.inference.table import broadcast, normal_axes, normal_axis, replaced, shape_of, unknown_shape
from fnopt.graph.nodes import ABSENT, Node
from fnopt.graph.sizes import ShapeError, Sizes, is_size

TO_THE_END = 2**31 - 1
"""Exporters write this or more for "the rest of the axis", and runtimes read it so."""


@shape_of("Shape")
def shape(node: Node, sizes: Sizes) -> Shape:
    dims = node.inputs[0].shape
    if dims is None:
        return (sizes.unknown(node.output, 0),)
    return (len(dims[node.attrs.get("start") : node.attrs.get("end")]),)


@shape_of("Size")
def size(node: Node, sizes: Sizes) -> Shape:
    return ()


@shape_of("Reshape")
def reshape(node: Node, sizes: Sizes) -> Shape | None:
    source, target = node.inputs[0].shape, node.dims("shape")
    if target is None:
        return None
    zero_is_zero = node.attrs.get("allowzero")
    dims: list[Dim] = []
    for axis, wanted in enumerate(target):
        is_past_source = source is not None and axis >= len(source)
        if wanted == -1 or positive(wanted):
            dims.append(wanted)
        elif isinstance(wanted, int) and (wanted < 0 or (is_past_source and not zero_is_zero)):
            raise ShapeError(f"{wanted} is no size")
        elif not at_least(wanted, 0) or (source is None and not zero_is_zero):
            dims.append(sizes.unknown(node.output, axis))
        elif zero_is_zero or source is None or is_past_source:
            dims.append(wanted)
        else:
            dims.append(sizes.zero_copies(wanted, source[axis]))
    if -1 in dims:
        axis = dims.index(-1)
        others = (*dims[:axis], *dims[axis + 1 :])
        if -1 in others or 0 in others:
            raise ValueError("the size that -1 stands for is ambiguous")
        # ONNX Runtime puts up with a zero beside the -1 under allowzero, and also when no other size is there.
        if not zero_is_zero:
            for dim in others:
                sizes.assume_positive(dim)
        divide = sizes.quotient_without_zeros if zero_is_zero else sizes.quotient
        whole = None if source is None else divide(product(source), product(others))
        dims[axis] = sizes.unknown(node.output, axis) if whole is None else whole
    elif source is not None and source != tuple(dims):
        sizes.assume_equal(product(source), product(tuple(dims)))
    return tuple(dims)


@shape_of("Flatten")
def flatten(node: Node, sizes: Sizes) -> Shape | None:
    dims, axis = node.inputs[0].shape, node.attrs["axis"]
    if dims is None:
        return unknown_shape(node, sizes, 2)
    if abs(axis) > len(dims):
        raise ShapeError(f"rank {len(dims)} has no axis {axis}")
    return product(dims[:axis]), product(dims[axis:])


@shape_of("Squeeze")
def squeeze(node: Node, sizes: Sizes) -> Shape | None:
    dims, axes = node.inputs[0].shape, node.ints("axes")
    if dims is None or axes is None:
        return None
    if not axes:
        if "axes" in node.attrs or node.operand("axes") is not ABSENT:
            raise ValueError("runtimes disagree on whether an empty list means no axes or all")
        is_known = all(isinstance(dim, int) or at_least(dim, 2) for dim in dims)
        return tuple(dim for dim in dims if dim != 1) if is_known else None
    gone = normal_axes(axes, len(dims))
    for axis in gone:
        sizes.assume_equal(dims[axis], 1)
    return tuple(dim for axis, dim in enumerate(dims) if axis not in gone)


@shape_of("Unsqueeze")
def unsqueeze(node: Node, sizes: Sizes) -> Shape | None:
    dims, axes = node.inputs[0].shape, node.ints("axes")
    if dims is None or axes is None:
        return None
    result = list(dims)
    for axis in sorted(normal_axes(axes, len(dims) + len(axes))):
        result.insert(axis, 1)
    return tuple(result)


def permutation(node: Node) -> tuple[int, ...] | None:
    """Return a Transpose's order of axes, or None if it is the default order and the rank is unknown."""
    rank = node.inputs[0].rank
    return node.attrs.get("perm") or (None if rank is None else tuple(reversed(range(rank))))


@shape_of("Transpose")
def transpose(node: Node, sizes: Sizes) -> Shape | None:
    dims, order = node.inputs[0].shape, permutation(node)
    if order is None:
        return None
    if sorted(order) != list(range(len(order if dims is None else dims))):
        raise ShapeError(f"{order} is no permutation of the axes")
    return unknown_shape(node, sizes, len(order)) if dims is None else tuple(dims[axis] for axis in order)


@shape_of("Concat")
def concat(node: Node, sizes: Sizes) -> Shape | None:
    shapes = [value.shape for value in node.inputs if value.shape is not None]
    if not shapes:
        return None
    axis = normal_axis(node.attrs["axis"], len(shapes[0]))
    length: Dim = (
        sum(dims[axis] for dims in shapes) if len(shapes) == len(node.inputs) else sizes.unknown(node.output, axis)
    )
    # ONNX Runtime does not look at the other sizes of an empty operand, so only a filled one tells them.
    filled = [dims for dims in shapes if all(map(positive, dims))] if len(shapes[0]) > 1 else []
    result = [length] * len(shapes[0])
    for other, column in enumerate(zip(*(filled or shapes), strict=True)):
        if other != axis:
            is_known = filled or (len(set(column)) == 1 and len(shapes) == len(node.inputs))
            fixed = next((dim for dim in column if isinstance(dim, int)), None)
            result[other] = fixed if fixed is not None else column[0] if is_known else sizes.unknown(node.output, other)
    return tuple(result)


@shape_of("Split")
def split(node: Node, sizes: Sizes) -> list[Shape | None]:
    dims, parts, count = node.inputs[0].shape, node.dims("split"), len(node.outputs)
    if dims is None:
        return [None] * count
    axis = normal_axis(node.attrs["axis"], len(dims))
    if parts == ():
        most = sizes.floor_divide(dims[axis] + (count - 1), count)
        parts = (most,) * (count - 1) + (dims[axis] - most * (count - 1) if "num_outputs" in node.attrs else most,)
    if parts is None or not all(map(is_size, parts)):
        return [replaced(dims, axis, sizes.unknown(value, axis)) for value in node.outputs]
    if len(parts) != count or any(bounds(part)[1] < 0 for part in parts):
        raise ShapeError(f"{parts} are not the sizes of {count} parts")
    sizes.assume_equal(sum(parts), dims[axis])
    return [replaced(dims, axis, part) for part in parts]


def slice_ranges(node: Node) -> dict[int, tuple[Dim | None, Dim | None, int]] | None:
    """Return the start, end and step for each axis that a Slice names. An unknown bound is None."""
    rank, axes, steps = node.inputs[0].rank, node.ints("axes"), node.ints("steps")
    starts, ends = node.dims("starts"), node.dims("ends")
    count = next((len(known) for known in (axes or None, starts, ends) if known is not None), None)
    if rank is None or axes is None or steps is None or count is None:
        return None
    unknown = (None,) * count
    ranges = zip(
        unknown if starts is None else starts, unknown if ends is None else ends, steps or (1,) * count, strict=True
    )
    return dict(zip(normal_axes(axes or range(count), rank), ranges, strict=True))


@shape_of("Slice")
def slice_(node: Node, sizes: Sizes) -> Shape | None:
    dims, ranges = node.inputs[0].shape, slice_ranges(node)
    if dims is None or ranges is None:
        return unknown_shape(node, sizes, node.inputs[0].rank)
    result = list(dims)
    for axis, (start, end, step) in ranges.items():
        length = None if start is None or end is None else _slice_length(sizes, dims[axis], start, end, step)
        result[axis] = sizes.unknown(node.output, axis) if length is None else length
    return tuple(result)


def _slice_length(sizes: Sizes, dim: Dim, start: Dim, end: Dim, step: int) -> Dim | None:
    if step == 0 or (step < 0 and at_least(end, TO_THE_END)):
        raise ValueError("a step of zero is invalid, and runtimes disagree on going backwards to the largest integer")
    if isinstance(dim, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(dim)[max(start, -dim) : end : step])
    if step < 0:
        is_reversal = step == -1 and (start == -1 or at_least(start, TO_THE_END)) and at_least(-TO_THE_END, end)
        return dim if is_reversal else None
    first, last = slice_position(sizes, dim, start), slice_position(sizes, dim, end)
    if first is None or last is None:
        return None
    span = last if first == 0 else sizes.maximum(last - first, 0)
    return span if step == 1 else sizes.floor_divide(span + (step - 1), step)


def slice_position(sizes: Sizes, dim: Dim, index: Dim) -> Dim | None:
    """Return the index at which a bound of a forward Slice falls on an axis of size `dim`, if its sign is known."""
    if index == 0 or index == dim:
        return index
    if not is_size(index):
        return None
    if at_least(index, 0):
        return dim if at_least(index, TO_THE_END) else sizes.minimum(index, dim)
    if at_least(-1, index):
        return 0 if at_least(-TO_THE_END, index) else sizes.maximum(dim + index, 0)
    return None


@shape_of("Gather")
def gather(node: Node, sizes: Sizes) -> Shape | None:
    data, indices = node.inputs
    if data.shape is None or indices.shape is None:
        return None
    length = data.shape[node.attrs["axis"]]
    if isinstance(length, int) and any(isinstance(i, int) and not -length <= i < length for i in indices.items or ()):
        raise ShapeError("an index is out of range")
    return replaced(data.shape, node.attrs["axis"], *indices.shape)


@shape_of("GatherElements")
def gather_elements(node: Node, sizes: Sizes) -> Shape | None:
    return node.inputs[1].shape


@shape_of("GatherND")
def gather_nd(node: Node, sizes: Sizes) -> Shape | None:
    data, indices = node.inputs[0].shape, node.inputs[1].shape
    if data is None or indices is None or not isinstance(depth := indices[-1], int):
        return None
    return indices[:-1] + data[node.attrs.get("batch_dims", 0) + depth :]


def _as_shape(node: Node, sizes: Sizes, items: Shape | None) -> Shape | None:
    if items is None:
        return None
    if any(bounds(dim)[1] < 0 for dim in items):
        raise ShapeError("a size is negative")
    return tuple(dim if is_size(dim) else sizes.atom("size", (dim,)) for dim in items)


@shape_of("Expand")
def expand(node: Node, sizes: Sizes) -> Shape | None:
    dims, wanted = node.inputs[0].shape, _as_shape(node, sizes, node.dims("shape"))
    return None if dims is None or wanted is None else broadcast(sizes, dims, wanted)


@shape_of("ConstantOfShape")
def constant_of_shape(node: Node, sizes: Sizes) -> Shape | None:
    return _as_shape(node, sizes, node.dims("input"))


@shape_of("Tile")
def tile(node: Node, sizes: Sizes) -> Shape | None:
    dims, repeats = node.inputs[0].shape, _as_shape(node, sizes, node.dims("repeats"))
    if dims is None or repeats is None:
        return unknown_shape(node, sizes, node.inputs[0].rank)
    return tuple(dim * times for dim, times in zip(dims, repeats, strict=True))


def pad_amounts(node: Node) -> list[tuple[Dim, Dim]] | None:
    """Return how much a Pad adds before and after each axis."""
    rank, pads, axes = node.inputs[0].rank, node.dims("pads"), node.ints("axes")
    if rank is None or pads is None or axes is None:
        return None
    half = len(pads) // 2
    given = dict(zip(normal_axes(axes or range(rank), rank), zip(pads[:half], pads[half:], strict=True), strict=True))
    return [given.get(axis, (0, 0)) for axis in range(rank)]


@shape_of("Pad")
def pad(node: Node, sizes: Sizes) -> Shape | None:
    dims, amounts = node.inputs[0].shape, pad_amounts(node)
    if dims is None or amounts is None:
        return unknown_shape(node, sizes, node.inputs[0].rank)
    padded = (
        dim + before + after if is_size(before) and is_size(after) else sizes.unknown(node.output, axis)
        for axis, (dim, (before, after)) in enumerate(zip(dims, amounts, strict=True))
    )
    return _as_shape(node, sizes, tuple(padded))


@shape_of("Range")
def range_(node: Node, sizes: Sizes) -> Shape:
    start, limit, step = (value.items[0] if value.items else None for value in node.inputs)
    if start == 0 and step == 1 and limit is not None:
        return (sizes.maximum(limit, 0),)
    if start is None or limit is None or not isinstance(step, int) or not (is_size(start) and is_size(limit)):
        return (sizes.unknown(node.output, 0, _least_steps(node)),)
    span = limit - start if step > 0 else start - limit
    return (sizes.maximum(sizes.floor_divide(span + (abs(step) - 1), abs(step)), 0),)


def _least_steps(node: Node) -> int:
    """Return a lower bound on the length of a Range of floats, which runtimes round in different ways."""
    start, limit, step = (value.scalar() for value in node.inputs)
    count = 0 if start is None or limit is None or not step else (limit - start) / step
    return int(count / 2) if 4 <= count <= LARGEST_SIZE else 0


@shape_of("NonZero")
def nonzero(node: Node, sizes: Sizes) -> Shape:
    # For a scalar, the specification gives no row and ONNX Runtime gives one.
    return node.inputs[0].rank or sizes.unknown(node.output, 0), sizes.unknown(node.output, 1)
