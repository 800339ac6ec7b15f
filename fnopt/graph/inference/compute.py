"""Shape rules for arithmetic, products, convolutions, pools and reductions."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fnopt.graph.dims import Dim, Shape
from fnopt.graph.inference.table import broadcast, normal_axes, replaced, shape_of, unknown_shape
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import BROADCASTING, REDUCTIONS, UNARY
from fnopt.graph.sizes import ShapeError, Sizes, is_size
from fnopt.kernels.resize import scaled_length

_SAME_SHAPE = (
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
    *("RMSNormalization", "LRN", "Softmax", "LogSoftmax", "Hardmax", "RotaryEmbedding"),
    *("CastLike", "Clip", "CumSum", "Dropout", "Identity", "ScatterElements", "ScatterND", "Trilu"),
)


@shape_of(*UNARY, *_SAME_SHAPE)
def unchanged(node: Node, sizes: Sizes) -> Shape | None:
    return node.inputs[0].shape


# PRelu's slope should not widen the input, but ONNX Runtime lets it.
@shape_of(*BROADCASTING, "PRelu")
def elementwise(node: Node, sizes: Sizes) -> Shape | None:
    return broadcast_shape(node.inputs, sizes)


def broadcast_shape(values: Iterable[Value], sizes: Sizes) -> Shape | None:
    result: Shape = ()
    for value in values:
        if value.shape is None:
            return None
        result = broadcast(sizes, result, value.shape)
    return result


@shape_of("MatMul", "MatMulInteger")
def matmul(node: Node, sizes: Sizes) -> Shape | None:
    left, right = node.inputs[0].shape, node.inputs[1].shape
    return None if left is None or right is None else product_shape(left, right, sizes)


def product_shape(left: Shape, right: Shape, sizes: Sizes) -> Shape:
    sizes.assume_equal(left[-1], right[-2:][0])
    return broadcast(sizes, left[:-2], right[:-2]) + left[-2:-1] + (right[-1:] if len(right) > 1 else ())


@shape_of("Gemm")
def gemm(node: Node, sizes: Sizes) -> Shape | None:
    left, right = node.inputs[0].shape, node.operand("B").shape
    if left is None or right is None:
        return None
    if len(left) != 2:
        raise ValueError("the rules know Gemm only on matrices")
    rows, inner = left[::-1] if node.attrs["transA"] else left
    other_inner, columns = right[::-1] if node.attrs["transB"] else right
    sizes.assume_equal(inner, other_inner)
    return rows, columns


@shape_of("Einsum")
def einsum(node: Node, sizes: Sizes) -> Shape | None:
    """Derive an Einsum's shape. Axes under an ellipsis broadcast, and runtimes let those of one letter do so too."""
    operands, arrow, result = node.attrs["equation"].replace(" ", "").replace("...", ".").partition("->")
    lengths: dict[str, Shape] = {".": ()}
    for term, value in zip(operands.split(","), node.inputs, strict=True):
        if value.shape is None:
            return None if "." in operands or not arrow else unknown_shape(node, sizes, len(result))
        spare, start = len(value.shape) - len(term.replace(".", "")), 0
        if spare < 0 or (spare and term.count(".") != 1):
            raise ShapeError(f"the term {term!r} is not for rank {len(value.shape)}")
        for label in term:
            end = start + (spare if label == "." else 1)
            lengths[label], start = broadcast(sizes, lengths.get(label, ()), value.shape[start:end]), end
    if not arrow:
        result = "." + "".join(sorted(label for label in lengths if label != "." and operands.count(label) == 1))
    if not lengths.keys() >= set(result) or (lengths["."] and "." not in result):
        raise ValueError("the result has a letter that no operand has, or lacks their ellipsis")
    return tuple(dim for label in result for dim in lengths[label])


def reduced_axes(node: Node) -> list[int] | None:
    rank, axes = node.inputs[0].rank, node.ints("axes")
    if rank is None or axes is None:
        return None
    return sorted(normal_axes(axes or range(0 if node.attrs.get("noop_with_empty_axes") else rank), rank))


@shape_of(*REDUCTIONS)
def reduction(node: Node, sizes: Sizes) -> Shape | None:
    dims, axes, keep = node.inputs[0].shape, reduced_axes(node), node.attrs["keepdims"]
    if dims is None or axes is None:
        return unknown_shape(node, sizes, node.inputs[0].rank) if keep else None
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(dims) if keep or axis not in axes)


@shape_of("Attention")
def attention(node: Node, sizes: Sizes) -> Shape | list[Shape | None] | None:
    query, key, value = (operand.shape for operand in node.inputs[:3])
    if query is None or value is None:
        return unknown_shape(node, sizes, node.inputs[0].rank)
    heads, kv_heads = node.attrs.get("q_num_heads", 0), node.attrs.get("kv_num_heads", 0)
    result = (*query[:3], value[3]) if len(query) == 4 else (*query[:2], sizes.quotient(value[2], kv_heads) * heads)
    if node.inputs[2].dtype != node.inputs[0].dtype:  # Each shape in a list goes with the query's type.
        return result
    caches = zip((node.input(4).shape, node.input(5).shape), (key, value), strict=True)
    return [result, *(replaced(past, 2, past[2] + new[-2]) if past and new else None for past, new in caches)]


@shape_of("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: Node, sizes: Sizes) -> Shape | None:
    dims = node.inputs[0].shape
    return None if dims is None else dims[:2] + (1,) * (len(dims) - 2)


@shape_of("Conv", "ConvInteger", "ConvTranspose", "AveragePool", "MaxPool", "LpPool")
def windowed(node: Node, sizes: Sizes) -> Shape | None:
    dims, weights, attrs = node.inputs[0].shape, node.input(1).shape, node.attrs
    is_pool = node.op.endswith("Pool")
    if dims is None or (weights is None and not is_pool):
        return unknown_shape(node, sizes, node.inputs[0].rank or node.input(1).rank)
    if weights is None:
        channels, window = dims[1], attrs["kernel_shape"]
    else:
        channels, window = weights[1] * attrs["group"] if node.op == "ConvTranspose" else weights[0], weights[2:]
    count = len(dims) - 2
    strides, dilations = attrs.get("strides") or (1,) * count, attrs.get("dilations") or (1,) * count
    pads = attrs.get("pads") or (0,) * 2 * count
    result = [dims[0], channels]
    for axis, (dim, width, stride, dilation) in enumerate(zip(dims[2:], window, strides, dilations, strict=True)):
        reach, padding = (width - 1) * dilation + 1, (pads[axis], pads[count + axis])
        length: Dim | None = None
        if attrs["auto_pad"] in ("NOTSET", "VALID") and (attrs["auto_pad"] == "NOTSET" or not any(pads)):
            if node.op != "ConvTranspose":
                length = _window_count(node, sizes, dim, reach, stride, padding)
            elif "output_shape" not in attrs:
                length = (dim - 1) * stride + reach - sum(padding) + attrs.get("output_padding", (0,) * count)[axis]
        elif attrs["auto_pad"].startswith("SAME") and node.op != "ConvTranspose" and dilation == 1:
            length = None if attrs.get("ceil_mode") else sizes.floor_divide(dim + (stride - 1), stride)
        result.append(sizes.unknown(node.output, axis + 2) if length is None else length)
    return tuple(result)


def _window_count(node: Node, sizes: Sizes, dim: Dim, reach: Dim, stride: int, padding: tuple[int, int]) -> Dim | None:
    room = dim + sum(padding) - reach
    if isinstance(room, int) and room < 0:
        raise ValueError("the window is larger than the input")
    if node.op == "Conv":
        sizes.assume_not_negative(room)
    # A pool's window may overhang a small input, and runtimes differ in how they then round.
    if node.op.endswith("Pool") and not isinstance(room, int) and (stride > 1 or node.attrs.get("ceil_mode")):
        return sizes.atom("size", (room, stride, padding, node.op, node.attrs.get("ceil_mode")))
    if not node.attrs.get("ceil_mode"):
        return sizes.floor_divide(room, stride) + 1
    assert isinstance(room, int)
    steps = -(-room // stride)
    # Opsets differ on whether a last window counts that starts in the padding.
    return steps + 1 if isinstance(dim, int) and steps * stride < dim + padding[0] else None


@shape_of("Resize", "Upsample")
def resize(node: Node, sizes: Sizes) -> Shape | None:
    source, wanted, scales = node.inputs[0].shape, node.dims("sizes"), node.operand("scales")
    result = unknown_shape(node, sizes, node.inputs[0].rank)
    if source is None or result is None or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return result
    axes = normal_axes(node.attrs.get("axes") or range(len(source)), len(source))
    lengths: list[Dim | None] = [None] * len(axes)
    is_cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if wanted:
        lengths = [dim if is_size(dim) else None for dim in wanted]
    elif wanted == () and not is_cropped and (scales is ABSENT or scales.tensor is not None):
        factors = node.attrs.get("scales", ()) if scales is ABSENT else scales.array().tolist()
        lengths = [_scaled(source[axis], factor) for axis, factor in zip(axes, factors, strict=True)]
    for axis, length in zip(axes, lengths, strict=True):
        source = replaced(source, axis, result[axis] if length is None else length)
    return source


def _scaled(dim: Dim, factor: float) -> Dim | None:
    """Return a scaled length, unless ONNX Runtime's kernel and its shape inference disagree, as on 10 * 0.7."""
    if not 0 < factor < math.inf:
        return None
    if isinstance(dim, int):
        return length if (length := math.floor(dim * factor)) == scaled_length(dim, factor) or factor == 1 else None
    return dim * int(factor) if factor.is_integer() else None
