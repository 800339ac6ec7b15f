"""Following the batch through the operators that compute."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from fnopt.edits.batch.follower import MIXES_ROWS, Follower, ObstacleError, Place, Places, bodies_of, follows
from fnopt.graph.inference.compute import reduced_axes
from fnopt.graph.nodes import Node
from fnopt.graph.operators import BROADCASTING, POOLS, REDUCTIONS, UNARY

_BY_IMAGE = (*POOLS, "Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DepthToSpace", "SpaceToDepth", "LRN")
_BY_IMAGE += ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "com.microsoft.FusedConv")
_BY_IMAGE += ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "com.microsoft.QLinearGlobalAveragePool")
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "onnxruntime.LayerNormalization")
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_FIRST_WITH_ONE_AXIS = 13
_OWN_OF_THE_RUNTIME = "BiasGelu FastGelu Gelu QuickGelu QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu"


def only_in_first(follower: Follower, node: ir.Node) -> Place:
    """Return where the first operand has the batch, and refuse a node whose other operands have it."""
    if other := next((value for value in node.inputs[1:] if value in follower.places), None):
        raise ObstacleError(f"takes {other.name!r} as a parameter, and that differs between the rows of the batch")
    return follower.places[node.inputs[0]]


def broadcast(follower: Follower, node: ir.Node, indices: Sequence[int], place: Place | None = None) -> Place:
    """Give these operands the batch in one axis of the result: at `place`, or else where the largest has it."""
    dims = follower.shape(node.outputs[0])
    if place is None:
        value = max(
            (node.inputs[i] for i in indices if node.inputs[i] in follower.places), key=lambda v: _bulk(follower, v)
        )
        place = follower.places[value].at(follower.places[value].axis + len(dims) - len(follower.shape(value)))
    for index in indices:
        if (value := node.inputs[index]) in follower.places and len(follower.shape(value)) < len(dims) - place.axis:
            raise ObstacleError("has operands with the batch in different places")
        follower.align(node, index, place.at(place.axis - len(dims)), dims[place.axis], may_broadcast=True)
    return place


def _bulk(follower: Follower, value: ir.Value | None) -> tuple[int, int]:
    dims = follower.shape(value)
    return len(dims), sum(dim != 1 for dim in dims)


@follows(*UNARY, *BROADCASTING, "Clip", "Dropout", "Identity", "PRelu")
@follows(*(f"com.microsoft.{op}" for op in _OWN_OF_THE_RUNTIME.split()))
def by_element(follower: Follower, node: ir.Node, old: Node) -> Places:
    return (
        follower.places[node.inputs[0]] if len(node.inputs) == 1 else broadcast(follower, node, range(len(node.inputs)))
    )


@follows("CastLike")
def cast_like(follower: Follower, node: ir.Node, old: Node) -> Places:
    return follower.places.get(node.inputs[0])


@follows("QuantizeLinear", "DequantizeLinear")
def on_a_fixed_grid(follower: Follower, node: ir.Node, old: Node) -> Places:
    place = only_in_first(follower, node)
    if any(dim != 1 for dim in follower.shape(node.inputs[1])):
        _require_other_axis(
            follower, node, place, [old.attrs.get("axis", 1)], "has a scale for each row of the old batch"
        )
    return place


@follows("DynamicQuantizeLinear")
def on_one_grid(follower: Follower, node: ir.Node, old: Node) -> Places:
    raise ObstacleError("would round all the rows of the batch to one grid; change the batch before quantizing")


@follows(*_BY_IMAGE)
def by_image(follower: Follower, node: ir.Node, old: Node) -> Places:
    if (place := only_in_first(follower, node)).axis or old.attrs.get("training_mode"):
        raise ObstacleError(MIXES_ROWS)
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise ObstacleError("has a further output that counts across the rows of the batch")
    return place


@follows("GridSample", "Attention", "RotaryEmbedding", "DeformConv")
def by_example(follower: Follower, node: ir.Node, old: Node) -> Places:
    place = next(follower.places[value] for value in node.inputs if value in follower.places)
    has_tables = old.op == "RotaryEmbedding" and len(node.inputs) > 3
    operands = {"Attention": (0, 1, 2, 4, 5, 6), "DeformConv": (0, 2, 4)}.get(
        old.op, (0, 3) if has_tables else (0, 1, 2)
    )
    others = [index for index, value in enumerate(node.inputs) if index not in operands and value in follower.places]
    if place.axis or (
        others and (old.op, others, len(follower.shape(node.inputs[others[0]]))) != ("Attention", [3], 4)
    ):
        raise ObstacleError(MIXES_ROWS)
    size = follower.shape(node.inputs[0])[0]
    for index in operands:
        follower.align(node, index, place, size)
    if old.op == "Attention":
        follower.align(node, 3, place.at(-4), size, may_broadcast=True)
    return place


@follows(*_SOFTMAXES, *_NORMS, "LpNormalization", "TopK", "CumSum", "Trilu", "com.microsoft.MatMulNBits")
def along_other_axes(follower: Follower, node: ir.Node, old: Node) -> Places:
    place, rank = only_in_first(follower, node), len(follower.shape(node.inputs[0]))
    axes = old.ints("axis") if old.op == "CumSum" else (-2, -1) if old.op == "Trilu" else (old.attrs.get("axis", -1),)
    if axes and (old.op in _NORMS or (old.op in _SOFTMAXES and follower.opset < _FIRST_WITH_ONE_AXIS)):
        axes = tuple(range(axes[0] % rank, rank))
    _require_other_axis(follower, node, place, axes)
    return place


@follows(*REDUCTIONS, "ArgMax", "ArgMin")
def reducing(follower: Follower, node: ir.Node, old: Node) -> Places:
    place, rank = only_in_first(follower, node), len(follower.shape(node.inputs[0]))
    axes = reduced_axes(old) if old.op in REDUCTIONS else [old.attrs["axis"] % rank]
    _require_other_axis(follower, node, place, axes)
    return place if old.attrs["keepdims"] else place.at(place.axis - sum(axis < place.axis for axis in axes or ()))


def _require_other_axis(
    follower: Follower, node: ir.Node, place: Place, axes: Sequence[int] | None, complaint: str = MIXES_ROWS
) -> None:
    if axes is None or place.axis in (axis % len(follower.shape(node.inputs[0])) for axis in axes):
        raise ObstacleError(complaint)


@follows("MatMul", "MatMulInteger", "QLinearMatMul")
def product(follower: Follower, node: ir.Node, old: Node) -> Places:
    indices = (0, 3) if old.op == "QLinearMatMul" else (0, 1)
    (left, right), rank = (follower.places.get(node.inputs[i]) for i in indices), len(follower.shape(node.outputs[0]))
    left_rank, right_rank = (len(follower.shape(node.inputs[index])) for index in indices)
    in_rows, in_columns = left and left.axis == left_rank - 2, right and right.axis == right_rank - 1
    is_summed = (left and left.axis == left_rank - 1) or (right and right.axis == max(right_rank - 2, 0))
    if is_summed or not (left or right) or (in_rows and right) or (in_columns and left):
        raise ObstacleError(MIXES_ROWS)
    if left and (in_rows or right_rank == 1):
        return left.at(left.axis + rank - left_rank + (right_rank == 1))
    if right and (in_columns or left_rank == 1):
        return right.at(rank - 1 if in_columns else right.axis)
    return broadcast(follower, node, indices)


@follows("Gemm")
def gemm(follower: Follower, node: ir.Node, old: Node) -> Places:
    left, right = map(follower.places.get, node.inputs[:2])
    if left and not right and left.axis == old.attrs["transA"]:
        return broadcast(follower, node, range(2, len(node.inputs)), left.at(0))
    if right and not left and right.axis != old.attrs["transB"]:
        return broadcast(follower, node, range(2, len(node.inputs)), right.at(1))
    raise ObstacleError(MIXES_ROWS)


@follows("Einsum")
def einsum(follower: Follower, node: ir.Node, old: Node) -> Places:
    left, _, right = old.attrs["equation"].replace(" ", "").partition("->")
    *terms, result = (
        term.replace("...", "0123456789"[10 - len(follower.shape(value)) + len(term) - 3 :])
        for term, value in zip((*left.split(","), right), (*node.inputs, node.outputs[0]), strict=True)
    )
    place, term = next((follower.places[v], t) for v, t in zip(node.inputs, terms, strict=True) if v in follower.places)
    if (letter := term[place.axis]) not in result:
        raise ObstacleError(MIXES_ROWS)
    for index, term in enumerate(terms):
        if letter in term:
            follower.align(
                node, index, place.at(term.index(letter)), follower.shape(node.outputs[0])[result.index(letter)]
            )
        elif node.inputs[index] in follower.places:
            raise ObstacleError(MIXES_ROWS)
    return place.at(result.index(letter))


@follows("LSTM", "GRU", "RNN")
def recurrent(follower: Follower, node: ir.Node, old: Node) -> Places:
    axis = 0 if old.attrs.get("layout") else 1
    place = next(follower.places[value] for value in node.inputs if value in follower.places).at(axis)
    if any(value in follower.places for value in (*node.inputs[1:4], *node.inputs[7:])):
        raise ObstacleError(MIXES_ROWS)
    for index, own in ((0, axis), (4, 0), (5, axis), (6, axis)):
        follower.align(node, index, place.at(own), follower.shape(node.inputs[0])[axis])
    return [place.at(2 * axis), place, place]


@follows("If")
def branches(follower: Follower, node: ir.Node, old: Node) -> Places:
    if node.inputs[0] in follower.places:
        raise ObstacleError("may take another branch for each row of the batch")
    first, second = (follower.follow(body, list(body)) for body in bodies_of(node))
    if first != second:
        raise ObstacleError("has the batch in different places in its two branches")
    return first
