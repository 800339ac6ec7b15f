"""The work of one run of a node, from its derived shapes. It is None where that depends on a dynamic size."""

from __future__ import annotations

from fnopt.graph.dims import Dim, Shape, product
from fnopt.graph.nodes import ABSENT, Node
from fnopt.model.weights import byte_size

_PRODUCTS = {"MatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
_PRODUCTS |= {"Gemm", "FusedGemm", "QGemm", "FusedMatMul"}
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3, "ConvTranspose": 1}
"""Each with the index of its weights."""
_RECURRENT = ("GRU", "LSTM", "RNN")


def multiply_adds(node: Node) -> int | None:
    """Count those of products, convolutions, attention and recurrent layers. Any other node has none."""
    op = node.op_type
    if op not in (*_PRODUCTS, *_CONVOLUTIONS, *_RECURRENT, "Attention", "MultiHeadAttention", "Einsum"):
        return 0
    shapes = [value.shape for value in (*node.inputs, node.outputs[0]) if value is not ABSENT]
    if not node.op or None in shapes:
        return None
    count = _count(node, node.inputs[0].shape or (), shapes[-1] or ())
    return count if isinstance(count, int) else None


def _count(node: Node, first: Shape, result: Shape) -> Dim | None:
    op, second = node.op_type, node.input(_CONVOLUTIONS.get(node.op_type, 1)).shape or ()
    if op in _PRODUCTS:
        return product(result) * first[-2 if node.attrs.get("transA") else -1]
    if op in _CONVOLUTIONS:
        return product(first if op == "ConvTranspose" else result) * product(second[1:])
    if op in _RECURRENT:
        return product(first[:2]) * (product(second) + product(node.inputs[2].shape or ()))
    if op == "Einsum":
        terms = node.attrs["equation"].replace(" ", "").partition("->")[0].split(",")
        sizes: dict[object, Dim] = {}
        for term, value in zip(terms, node.inputs, strict=True):
            before, _, after = term.partition("...")
            dims = value.shape or ()
            sizes |= zip((*before, *range(len(before) + len(after) - len(dims), 0), *after), dims, strict=True)
        return product(tuple(sizes.values())) * (len(terms) > 1)
    if node.op == "com.microsoft.Attention":  # It has its projections inside.
        return product(first[:2]) * product(second) + 2 * product(result) * first[1]
    past = node.input(4 if node.is_standard else 6).shape
    return (product(first) + product(result)) * (second[-2] + (past[-2] if past else 0)) if len(second) > 2 else None


def bytes_touched(node: Node) -> int | None:
    """Add up the sizes of the node's operands and results. Of a table, a Gather reads only what it returns."""
    values = [value for value in (*node.inputs, *node.named_outputs) if value is not ABSENT]
    values = values[1:] if node.op in ("Shape", "Size") else values
    values = [*values[1:], node.output] if node.op in ("Gather", "GatherND", "Slice") else values
    total = 0
    for value in values:
        if value.dtype is None or value.shape is None or not isinstance(count := product(value.shape), int):
            return None
        total += count * 8 if value.dtype.name == "STRING" else byte_size(value.dtype, [count])
    return total
