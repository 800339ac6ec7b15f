"""Shapes of the operators that ONNX Runtime adds. Those without a rule here get only their element types."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from fnopt.graph.dims import Shape
from fnopt.graph.inference import compute
from fnopt.graph.inference.table import SHAPE_RULES, Fact, normal_axis, replaced, shape_of
from fnopt.graph.nodes import ABSENT, Node
from fnopt.graph.sizes import Sizes


def facts(node: Node, sizes: Sizes) -> list[Fact]:
    """Derive the types and shapes of the outputs of a node that is not standard."""
    assert node.signature is not None
    dtypes = node.signature.output_types([value.dtype for value in node.inputs], len(node.outputs))
    if node.op == "com.microsoft.QGemm":  # Its schema does not tie the result's type to an input.
        dtypes = [ir.DataType.FLOAT if node.operand("y_scale") is ABSENT else node.operand("y_zero_point").dtype]
    shapes = SHAPE_RULES[node.op](node, sizes) if node.op in SHAPE_RULES else None
    return list(itertools.zip_longest(dtypes, shapes if isinstance(shapes, list) else [shapes]))


def _microsoft(names: str) -> list[str]:
    return [f"com.microsoft.{name}" for name in names.split()]


shape_of(
    *("SimplifiedLayerNormalization", "onnxruntime.LayerNormalization"),
    *_microsoft("BiasGelu FastGelu Gelu QuickGelu RotaryEmbedding Trilu"),
    *_microsoft("DequantizeLinear QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QuantizeLinear"),
)(compute.unchanged)
shape_of(*_microsoft("DynamicQuantizeMatMul MatMulIntegerToFloat"))(compute.matmul)
shape_of(*_microsoft("FusedGemm QGemm"))(compute.gemm)
shape_of(*_microsoft("FusedConv"))(compute.windowed)


@shape_of(*_microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def skip_normalization(node: Node, sizes: Sizes) -> list[Shape | None]:
    return [node.inputs[0].shape, None, None, node.inputs[0].shape]


@shape_of(*_microsoft("EmbedLayerNormalization"))
def embedding(node: Node, sizes: Sizes) -> list[Shape | None] | None:
    ids, table = node.inputs[0].shape, node.operand("word_embedding").shape
    return None if ids is None or table is None else [(*ids, table[-1]), None, (*ids, table[-1])]


@shape_of(*_microsoft("MatMulNBits"))
def packed_matmul(node: Node, sizes: Sizes) -> Shape | None:
    left = node.inputs[0].shape
    return (*left[:-1], node.attrs["N"]) if left else None


@shape_of(*_microsoft("FusedMatMul"))
def transposing_matmul(node: Node, sizes: Sizes) -> Shape | None:
    left, right, attrs = node.inputs[0].shape or (), node.inputs[1].shape or (), node.attrs
    if min(len(left), len(right)) < 2 or attrs["transBatchA"] or attrs["transBatchB"]:
        return None
    left, right = (
        (*dims[:-2], dims[-1], dims[-2]) if attrs[flag] else dims
        for dims, flag in ((left, "transA"), (right, "transB"))
    )
    return compute.product_shape(left, right, sizes)


@shape_of(*_microsoft("GatherBlockQuantized"))
def packed_gather(node: Node, sizes: Sizes) -> Shape | None:
    table, indices = node.inputs[0], node.inputs[1].shape
    if not table.shape or table.dtype is None or indices is None:
        return None
    per_element = table.dtype.bitwidth // node.attrs.get("bits", 4)  # One uint8 holds several numbers.
    return replaced((*table.shape[:-1], table.shape[-1] * per_element), node.attrs["gather_axis"], *indices)


@shape_of(*_microsoft("Attention QAttention"))
def projecting_attention(node: Node, sizes: Sizes) -> Shape | None:
    data, weights, widths = node.inputs[0].shape, node.inputs[1].shape, node.attrs.get("qkv_hidden_sizes")
    if data is None or weights is None:
        return None
    return (*data[:2], widths[2] if widths else sizes.floor_divide(weights[1], 3))


@shape_of(*_microsoft("MultiHeadAttention"))
def multi_head_attention(node: Node, sizes: Sizes) -> Shape | None:
    query, value = node.inputs[0].shape or (), node.operand("value").shape or ()
    if len(query) != 3 or len(value) not in (3, 4):
        return None
    return (*query[:2], value[2] if len(value) == 3 else value[1] * value[3])


@shape_of(*_microsoft("GroupQueryAttention"))
def group_query_attention(node: Node, sizes: Sizes) -> Shape | None:
    query, heads = node.inputs[0].shape, node.attrs["num_heads"]
    if query is None or len(query) != 3:
        return None
    if node.operand("key") is not ABSENT:
        return query
    return (*query[:2], sizes.floor_divide(query[2], heads + 2 * node.attrs["kv_num_heads"]) * heads)


@shape_of(*_microsoft("DynamicQuantizeLSTM"))
def recurrent(node: Node, sizes: Sizes) -> list[Shape | None] | None:
    data, width = node.inputs[0].shape, node.attrs.get("hidden_size")
    if data is None or width is None:
        return None
    state = (2 if node.attrs["direction"] == "bidirectional" else 1, data[1], width)
    return [(data[0], *state), state, state]


@shape_of(*_microsoft("QLinearAdd QLinearMul"))
def quantized_elementwise(node: Node, sizes: Sizes) -> Shape | None:
    return compute.broadcast_shape([node.operand("A"), node.operand("B")], sizes)


@shape_of(*_microsoft("QLinearGlobalAveragePool"))
def quantized_global_pool(node: Node, sizes: Sizes) -> Shape | None:
    dims = node.inputs[0].shape
    if dims is None or not node.attrs["channels_last"]:
        return compute.global_pool(node, sizes)
    return (dims[0], *(1,) * (len(dims) - 2), dims[-1])


@shape_of(*_microsoft("QLinearConcat"))
def quantized_concat(node: Node, sizes: Sizes) -> Shape | None:
    parts = [value.shape for value in node.inputs[2::3]]  # Each tensor is followed by its scale and zero point.
    if not parts[0] or not all(parts):
        return None
    axis = normal_axis(node.attrs["axis"], len(parts[0]))
    return replaced(parts[0], axis, sum(dims[axis] for dims in parts if dims))
