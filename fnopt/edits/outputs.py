"""Declaring the types and shapes that a model's outputs have after an edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from fnopt.edits.analysis import Analysis
from fnopt.edits.inputs import dim_names
from fnopt.graph.dims import static
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import BROADCASTING, UNARY
from fnopt.graph.shape_notes import refreshed_shape

_SIZED_BY_DATA = {"Compress", "ImageDecoder", "Loop", "NonMaxSuppression", "NonZero", "StringSplit", "Unique"}
_KEEP_SIZES = {*UNARY, *BROADCASTING, "CastLike", "Clip", "DequantizeLinear", "Dropout", "Identity", "QuantizeLinear"}
_KEEP_SIZES |= {"ArgMax", "ArgMin", "Gemm", "MatMul", "Squeeze", "Transpose", "Unsqueeze", "LogSoftmax", "Softmax"}
_KEEP_SIZES |= {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"}
"""Each size of their result is 1 or a size of an operand."""
_KEEP_THE_BATCH = {"AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}


def describe_outputs(analysis: Analysis, outputs: Sequence[ir.Value], notes: list[str]) -> None:
    """Give these outputs the types and shapes that follow from the inputs."""
    for output in outputs:
        derived = analysis.working.values[output]
        if derived.dtype is not None and output.type is None:
            output.dtype = derived.dtype
        if derived.shape is not None and not output.is_graph_input():
            output.shape = refreshed_shape(derived, output.shape)
        if output.type is None:
            notes.append(f"The type of the output {output.name!r} cannot be derived, so the model does not declare it.")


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
