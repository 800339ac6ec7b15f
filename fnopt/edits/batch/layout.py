"""Following the batch through the operators that take sizes or move elements, which is where nodes are mended."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from fnopt.edits.batch.follower import MIXES_ROWS, Follower, ObstacleError, Place, Places, follows
from fnopt.edits.batch.layers import only_in_first
from fnopt.graph.dims import Dim, Shape, product, static
from fnopt.graph.inference.layout import TO_THE_END, pad_amounts, permutation, slice_ranges
from fnopt.graph.nodes import ABSENT, Node
from fnopt.graph.operators import VIEWS

_ADDRESSES_ROWS = "addresses the rows of the old batch one by one"


@follows("Shape", "Size")
def measure(follower: Follower, node: ir.Node, old: Node) -> Places:
    """The graph goes on computing with the old sizes."""
    sizes = follower.old_sizes(node.inputs[0])[old.attrs.get("start") : old.attrs.get("end")]
    vector = follower.vector(sizes) if sizes else follower.constant([])
    follower.become(node, "Identity", vector if old.op == "Shape" else follower.add("ReduceProd", vector, keepdims=0))
    return None


@follows(*VIEWS)
def view(follower: Follower, node: ir.Node, old: Node) -> Places:
    place = only_in_first(follower, node)
    before, after = follower.shape(node.inputs[0]), follower.shape(node.outputs[0])
    if old.op in ("Squeeze", "Unsqueeze") and (axes := old.ints("axes")):
        changed = {axis % max(len(before), len(after)) for axis in axes}
        if old.op == "Unsqueeze" and before[place.axis] == follower.old:  # A merged batch may get the new axis.
            return place.at([axis for axis in range(len(after)) if axis not in changed][place.axis])
        if old.op == "Squeeze" and place.axis not in changed:
            return place.at(place.axis - sum(axis < place.axis for axis in changed))
    if old.op == "Flatten" and place.axis < len(leading := before[: old.attrs["axis"]]) < len(before):
        return Place(0, place.inner * product(leading[place.axis + 1 :]))
    found = _place_in(follower, after, place.inner * product(before[place.axis + 1 :]))
    sizes = _old_target(follower, node, old)
    entry = sizes[found.axis]
    has_free_size = any(
        not isinstance(size, int) or size == -1 for axis, size in enumerate(sizes) if axis != found.axis
    )
    if not (isinstance(entry, int) and entry == -1):
        sizes[found.axis] = follower.new_size(entry) if has_free_size else -1
    follower.become(node, "Reshape", node.inputs[0], follower.vector(sizes))  # type: ignore[arg-type]
    return found


def _place_in(follower: Follower, dims: Shape, row: Dim) -> Place:
    """Find the batch in a shape, given how many elements lie between the starts of two of its rows."""
    found = []
    for axis, dim in enumerate(dims):
        inner = follower.sizes.exact_quotient(row, product(dims[axis + 1 :]))
        outer = None if inner is None else follower.sizes.exact_quotient(dim, inner * follower.old)
        if inner is not None and outer is not None:
            # An axis of its own is best. The last axis usually holds features, which the next layer will mix.
            found.append(((dim != follower.old, axis == len(dims) - 1, outer != 1, axis), Place(axis, inner)))
    if not found:
        raise ObstacleError("has no axis in its result that could hold the batch")
    return min(found, key=lambda each: each[0])[1]


def _old_target(follower: Follower, node: ir.Node, old: Node) -> list[int | ir.Value]:
    """Return each old size of a view's result, or -1 for the one that follows from the others."""
    before, after = follower.shape(node.inputs[0]), follower.shape(node.outputs[0])
    given, measured = old.dims("shape") if old.op == "Reshape" else None, list[int | ir.Value]()
    sizes: list[int | ir.Value] = []
    for axis, dim in enumerate(after):
        if isinstance(dim, int):
            sizes.append(dim)
        elif dim in before:
            measured = measured or follower.old_sizes(node.inputs[0])
            sizes.append(measured[before.index(dim)])
        elif given and given[axis] not in (0, -1):
            sizes.append(follower.add("Gather", node.inputs[1], [axis]))
        else:
            sizes.append(-1)
    if sum(isinstance(size, int) and size == -1 for size in sizes) > 1:
        raise ObstacleError("has a result with several sizes that cannot be derived")
    return sizes


@follows("Transpose")
def transpose(follower: Follower, node: ir.Node, old: Node) -> Places:
    place = follower.places[node.inputs[0]]
    return place.at((permutation(old) or tuple(reversed(range(len(follower.shape(node.inputs[0])))))).index(place.axis))


@follows("Expand")
def expand(follower: Follower, node: ir.Node, old: Node) -> Places:
    place, after = only_in_first(follower, node), follower.shape(node.outputs[0])
    before, (length,) = follower.shape(node.inputs[0]), static(follower.shape(node.inputs[1])) or (0,)
    axis = place.axis + len(after) - len(before)
    if after[axis] != before[place.axis]:
        raise ObstacleError("repeats the rows of the batch")
    if (index := axis - len(after) + length) >= 0:
        is_batch = np.arange(length) == index
        node.replace_input_with(1, follower.add("Add", follower.add("Mul", node.inputs[1], ~is_batch), is_batch))
    return place.at(axis)


@follows("Split", "Tile", "Pad", "Resize", "Upsample", "Slice")
def along_other_axes(follower: Follower, node: ir.Node, old: Node) -> Places:
    place, dims = only_in_first(follower, node), follower.shape(node.inputs[0])
    if any(follower.shape(value)[place.axis] != dims[place.axis] for value in node.outputs):
        raise ObstacleError("changes the number of rows in the batch")
    if old.op == "Pad" and (pads := pad_amounts(old)) and pads[place.axis] != (0, 0):
        raise ObstacleError(MIXES_ROWS)
    if old.op == "Slice":
        _take_all_rows(follower, node, old, place)
    if old.op == "Resize" and old.operand("sizes") is not ABSENT and old.operand("sizes").shape != (0,):
        axes = [axis % len(dims) for axis in old.attrs.get("axes") or range(len(dims))]
        sizes = [follower.add("Gather", node.inputs[3], [index]) for index in range(len(axes))]
        mended = [
            follower.new_size(size) if axis == place.axis else size for axis, size in zip(axes, sizes, strict=True)
        ]
        node.replace_input_with(3, follower.vector(mended))
    return place


def _take_all_rows(follower: Follower, node: ir.Node, old: Node, place: Place) -> None:
    """Mend a Slice that names the axis of the batch, and took all of it."""
    if (ranges := slice_ranges(old)) is None or (place.axis in ranges and ranges[place.axis][2] != 1):
        raise ObstacleError(_ADDRESSES_ROWS)
    if place.axis in ranges:
        is_batch = np.array([axis == place.axis for axis in ranges])
        for index, (name, bound) in enumerate((("starts", 0), ("ends", TO_THE_END)), start=1):
            if name in old.attrs:
                node.attributes.add(ir.AttrInt64s(name, np.where(is_batch, bound, old.attrs[name]).tolist()))
            else:
                wide = follower.add("Cast", node.inputs[index], to=int(ir.DataType.INT64))
                largest = min(bound, np.iinfo(np.int32).max) if old.inputs[1].dtype == ir.DataType.INT32 else bound
                mended = follower.add("Add", follower.add("Mul", wide, ~is_batch), is_batch * largest)
                node.replace_input_with(index, follower.add("Cast", mended, to=int(old.inputs[1].dtype or 0)))


@follows("Concat", "GatherElements", "ScatterElements")
def side_by_side(follower: Follower, node: ir.Node, old: Node) -> Places:
    value = next(value for value in node.inputs if value in follower.places)
    place, dims = follower.places[value], follower.shape(value)
    if old.attrs["axis"] % len(dims) == place.axis:
        raise ObstacleError("joins or addresses tensors along the axis of the batch")
    for index in range(len(node.inputs)):
        follower.align(node, index, place, dims[place.axis])
    return place


@follows("OneHot")
def one_hot(follower: Follower, node: ir.Node, old: Node) -> Places:
    place = only_in_first(follower, node)
    return place.at(place.axis + (old.attrs["axis"] % len(follower.shape(node.outputs[0])) <= place.axis))


@follows("Gather")
def gather(follower: Follower, node: ir.Node, old: Node) -> Places:
    data, indices = map(follower.places.get, node.inputs)
    axis = old.attrs["axis"] % len(follower.shape(node.inputs[0]))
    if data is None and indices is not None:
        return indices.at(axis + indices.axis)
    if data is None or indices is not None:
        raise ObstacleError("takes other elements from each row of the batch")
    if data.axis != axis:
        return data if data.axis < axis else data.at(data.axis + len(follower.shape(node.inputs[1])) - 1)
    return _for_each_row(follower, node, [0], axis=axis)


@follows("GatherND", "ScatterND")
def by_coordinates(follower: Follower, node: ir.Node, old: Node) -> Places:
    if old.attrs.get("batch_dims"):
        return _in_first_axis(follower, node)
    if node.inputs[1] in follower.places:
        raise ObstacleError("takes other elements from each row of the batch")
    return _for_each_row(follower, node, [0, 2] if old.op == "ScatterND" else [0])


def _in_first_axis(follower: Follower, node: ir.Node) -> Place:
    place = next(follower.places[value] for value in node.inputs if value in follower.places).at(0)
    for index in range(len(node.inputs)):
        follower.align(node, index, place, follower.shape(node.inputs[0])[0])
    return place


def _for_each_row(follower: Follower, node: ir.Node, indices: list[int], **changes: int) -> Place:
    """Apply a node that indexes into its one row to each row, by giving its operands the batch as a last axis."""
    add, after = follower.add, follower.shape(node.outputs[0])
    if follower.old != 1 or not after:
        raise ObstacleError(_ADDRESSES_ROWS)
    operands = list(node.inputs)
    for index in indices:
        value, sizes = node.inputs[index], follower.old_sizes(node.inputs[index])
        if (place := follower.places.get(value)) is None:
            rows = add("Expand", add("Reshape", value, [-1, 1]), follower.batch)
        elif product(follower.shape(value)[: place.axis + 1]) == place.inner:
            rows = add("Transpose", add("Reshape", value, follower.vector([follower.batch, -1])))
        else:
            raise ObstacleError(_ADDRESSES_ROWS)
        operands[index] = add("Reshape", rows, follower.vector([*sizes, follower.batch]))
    result = add(node.op_type, *operands, **({key: each.value for key, each in node.attributes.items()} | changes))
    rest = [add("Gather", add("Shape", result), list(range(1, len(after))))] if len(after) > 1 else []
    rows = add("Transpose", result, perm=[len(after), *range(len(after))])
    follower.become(node, "Reshape", rows, follower.vector([-1, *rest]))
    return Place(0, after[0])
