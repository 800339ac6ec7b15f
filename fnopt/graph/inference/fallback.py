"""onnx's own inference, one node at a time, for the operators that do no arithmetic on dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable

import onnx
import onnx_ir as ir

from fnopt.graph.dims import Dim
from fnopt.graph.inference.table import Fact
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.sizes import Sizes
from fnopt.kernels.signature import node_proto
from fnopt.model.extra_fields import messages
from fnopt.model.weights import LARGE

# onnx infers other sizes for these than runtimes give, for some of their attributes.
_RANK_ONLY = {"Col2Im", "DFT", "MaxRoiPool", "MaxUnpool", "STFT", "StringNormalizer", "TfIdfVectorizer"}
_STAND_IN = 5040
"""A size that most things divide."""


def infer_with_onnx(node: Node, sizes: Sizes, opset: int) -> list[Fact]:
    if any(value.dtype is None and value.type is None for value in node.inputs if value is not ABSENT):
        return []
    symbols = {str(id(dim)): dim for value in node.inputs for dim in value.shape or () if not isinstance(dim, int)}
    types = _infer(node, opset, lambda dim: str(id(dim)))
    # Some of its functions read a dynamic size as zero. A number is believed only if it stays when the sizes change.
    checks = _infer(node, opset, lambda dim: _STAND_IN) if symbols and types else types

    def dim(value: Value, axis: int, proto: onnx.TensorShapeProto.Dimension, check: onnx.TypeProto.Tensor) -> Dim:
        if node.op not in _RANK_ONLY:
            if proto.dim_param in symbols:
                return symbols[proto.dim_param]
            if proto.HasField("dim_value") and proto.dim_value >= 0 and check.shape.dim[axis : axis + 1] == [proto]:
                return int(proto.dim_value)
        return sizes.unknown(value, axis)

    facts: list[Fact] = []
    for index, value in enumerate(node.outputs):
        tensor, check = (found.get(str(index), onnx.TypeProto()).tensor_type for found in (types, checks))
        value.type = shapeless(types.get(str(index)))
        shape = tuple(dim(value, axis, proto, check) for axis, proto in enumerate(tensor.shape.dim))
        facts.append((ir.DataType(tensor.elem_type) or None, shape if tensor.HasField("shape") else None))
    return facts


def shapeless(type_proto: onnx.TypeProto | None) -> onnx.TypeProto | None:
    """Return the type of a non-tensor value without its elements' shapes, which no runtime checks."""
    if type_proto is None or type_proto.WhichOneof("value") in (None, "tensor_type"):
        return None
    for message in messages(type_proto):
        if isinstance(message, onnx.TypeProto.Tensor):
            message.ClearField("shape")
    return type_proto


def _infer(node: Node, opset: int, spell: Callable[[Dim], int | str]) -> dict[str, onnx.TypeProto]:
    """Return the outputs' types by index, or an empty dict if onnx rejects the node."""
    assert node.signature is not None and node.signature.schema is not None
    names = ["" if value is ABSENT else f"input{index}" for index, value in enumerate(node.inputs)]
    types, constants = {}, {}
    for name, value in zip(names, node.inputs, strict=True):
        if value.dtype is not None:
            dims = None if value.shape is None else [dim if isinstance(dim, int) else spell(dim) for dim in value.shape]
            types[name] = onnx.helper.make_tensor_type_proto(value.dtype, dims)
        elif value.type is not None:
            types[name] = value.type
        if value.tensor is not None and value.nbytes < LARGE:
            constants[name] = ir.serde.serialize_tensor(value.tensor)
    proto = node_proto(node.signature, names, len(node.outputs), {a.name: a.value for a in node.attributes})
    try:
        return onnx.shape_inference.infer_node_outputs(
            node.signature.schema, proto, types, constants, opset_imports=[onnx.helper.make_opsetid("", opset)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
