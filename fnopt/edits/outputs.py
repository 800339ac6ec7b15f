"""Declaring the types and shapes that a model's outputs have after an edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from fnopt.edits.analysis import Analysis
from fnopt.graph.dims import static
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import BROADCASTING, UNARY
from fnopt.graph.shape_notes import refreshed_shape
from fnopt.graph.spelling import UNKNOWN, Speller, dim_name

_SIZED_BY_DATA = {"Compress", "ImageDecoder", "Loop", "NonMaxSuppression", "NonZero", "StringSplit", "Unique"}
_KEEP_SIZES = {*UNARY, *BROADCASTING, "CastLike", "Clip", "DequantizeLinear", "Dropout", "Identity", "QuantizeLinear"}
_KEEP_SIZES |= {"ArgMax", "ArgMin", "Gemm", "MatMul", "Squeeze", "Transpose", "Unsqueeze", "LogSoftmax", "Softmax"}
_KEEP_SIZES |= {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"}
"""Each size of their result is 1 or a size of an operand."""
_KEEP_THE_BATCH = {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}


def describe_outputs(analysis: Analysis, outputs: Sequence[ir.Value], *, with_names: bool) -> None:
    """Give these outputs the shapes that follow from the inputs, and if wanted, a name for each dynamic dimension."""
    speller = Speller(analysis.working.graph.inputs)
    for output in outputs:
        derived = analysis.working.values[output]
        if derived.shape is not None and not output.is_graph_input():
            output.shape = refreshed_shape(derived, output.shape)
            if with_names:
                output.shape = _with_names(output.shape, speller.shape(derived) or [])


def _with_names(shape: ir.Shape, spelled: list[int | str]) -> ir.Shape:
    for axis, name in enumerate(spelled):
        if name != UNKNOWN and not dim_name(shape[axis]):
            shape = shape.copy()
            shape[axis] = name
    return shape


def forget_shapes(model: ir.Model) -> None:
    """Drop the declared shapes that a changed input may have made wrong. An output keeps its rank."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        inner = (value for body in graph.subgraphs() for value in body.inputs if value.shape and len(value.shape) > 1)
        for value in (*inner, *(value for node in graph.all_nodes() for value in node.outputs)):
            if value.shape is not None and value.is_graph_output() and value.graph is model.graph:
                value.shape = ir.Shape([None if isinstance(dim, int) else dim for dim in value.shape])
            else:
                value.shape = None


def dim_names(shape: ir.Shape | None) -> list[str | None]:
    return list(map(dim_name, shape or ()))


def fix_named_sizes(analysis: Analysis, outputs: Sequence[ir.Value], sizes: Mapping[str, int]) -> None:
    """Where an unknown operator hides an output's size, use the size of the fixed input dimension of that name.

    Exporters reuse names carelessly, so a name is not believed if any derived size contradicts it.
    """
    values, believed = analysis.working.values, dict(sizes)
    for output in outputs:
        for name, dim in zip(dim_names(output.shape), values[output].shape or (), strict=False):
            if name and isinstance(dim, int) and dim != believed.get(name):
                believed.pop(name, None)
    for output in outputs:
        for axis, name in enumerate(dim_names(output.shape)):
            if output.shape is not None and name in believed and _is_hidden(values[output], axis):
                output.shape = output.shape.copy()
                output.shape[axis] = believed[name]


def _is_hidden(output: Value, axis: int) -> bool:
    """Whether the size comes unchanged from an unknown operator, and depends on no tensor's data."""
    found, seen, pending = False, set(), [(output, True)]
    while pending:
        value, is_after = state = pending.pop()
        node = value.producer
        if state in seen or value is ABSENT or static(value.shape) is not None:
            continue
        seen.add(state)
        if node is None:
            if is_after:  # an input that is still dynamic may be where the size comes from
                return False
        elif node.op_type in _SIZED_BY_DATA or (is_after and node.is_standard and not _keeps_size(node, axis)):
            return False
        else:
            found = found or not node.is_standard
            pending += ((operand, is_after and node.is_standard) for operand in node.reads())
    return found


def _keeps_size(node: Node, axis: int) -> bool:
    if node.op in ("Concat", "Gather"):
        return axis == 0 and node.attrs["axis"] > 0
    if node.op in ("Flatten", "Reshape"):
        return axis == 0 and (node.attrs.get("axis") == 1 or (node.dims("shape") or ())[:1] == (0,))
    return node.op in _KEEP_SIZES or node.op.startswith("Reduce") or (axis == 0 and node.op in _KEEP_THE_BATCH)
