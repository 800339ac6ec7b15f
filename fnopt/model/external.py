"""Which tensors may be kept outside a model's proto. Shape inference fails on external data that it must read."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from fnopt.model.walk import Body, Parts
from fnopt.model.weights import LARGE, byte_size

READ_BY_INFERENCE = {"OneHot": 0, "Split": 1, "SplitToSequence": 1}
"""The input whose data the inference of onnx and ONNX Runtime reads, for the operators where it can be large.

All else that they read, in ONNX Runtime's own operators too, is a scalar or has an entry or two for each axis.
"""

_LONGEST_INLINE_LIST = 16 << 20
"""Lists of integers below this many bytes stay inline, as onnx's `data_prop` reads those of Gather and others."""


def belongs_outside(dtype: ir.DataType, dims: Sequence[int]) -> bool:
    """Whether a tensor should be external data, unless it is an input in `READ_BY_INFERENCE`."""
    is_list = dtype in (ir.DataType.INT64, ir.DataType.INT32) and len(dims) == 1
    return byte_size(dtype, dims) >= (_LONGEST_INLINE_LIST if is_list else LARGE)


def tensors_for_data_file(parts: Parts) -> list[onnx.TensorProto]:
    """Return the tensors to store externally. Runtimes allow that only for initializers and Constant nodes."""
    bodies: list[Body] = [*parts.graphs, *parts.functions]
    nodes = [node for body in bodies for node in body.node]
    named = [(tensor.name, tensor) for graph in parts.graphs for tensor in graph.initializer]
    named += (
        (node.output[0], attribute.t)
        for node in nodes
        if node.op_type == "Constant" and node.output
        for attribute in node.attribute
        if attribute.name == "value"
    )
    large = [
        (name, tensor)
        for name, tensor in named
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        and belongs_outside(ir.DataType(tensor.data_type), tensor.dims)
    ]
    read = _names_read_by_inference(nodes, parts.functions) if large else set()
    return [tensor for name, tensor in large if name not in read]


def _names_read_by_inference(nodes: list[onnx.NodeProto], functions: list[onnx.FunctionProto]) -> set[str]:
    """Return the names whose data shape inference reads, also through Identity nodes and calls, in any scope."""
    pending = [
        name
        for node in nodes
        if (at := READ_BY_INFERENCE.get(node.op_type)) is not None
        for name in node.input[at : at + 1]
    ]
    by_identifier = {(each.domain, each.name, each.overload): each for each in functions}
    sources: dict[str, list[str]] = {}
    for node in nodes if pending else ():
        copies = list(zip(node.output, node.input, strict=False)) if node.op_type == "Identity" else []
        if function := by_identifier.get((node.domain, node.op_type, node.overload)):
            copies += zip(function.input, node.input, strict=False)
            copies += zip(node.output, function.output, strict=False)
        for copy, source in copies:
            sources.setdefault(copy, []).append(source)
    read = set(pending)
    while pending:
        found = set(sources.pop(pending.pop(), ())) - read
        read |= found
        pending += found
    return read
