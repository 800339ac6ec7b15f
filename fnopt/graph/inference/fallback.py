"""onnx's own inference, one node at a time, for the operators that do no arithmetic on dynamic sizes."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from fnopt.graph.dims import Dim
from fnopt.graph.inference.table import Fact
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.sizes import Sizes
from fnopt.kernels.signature import node_proto
from fnopt.model.weights import LARGE

# onnx infers other sizes for these than runtimes give, for some of their attributes.
_RANK_ONLY = {"Col2Im", "DFT", "MaxRoiPool", "MaxUnpool", "STFT", "StringNormalizer", "TfIdfVectorizer"}


def infer_with_onnx(node: Node, sizes: Sizes, opset: int) -> list[Fact]:
    names = ["" if value is ABSENT else f"input{index}" for index, value in enumerate(node.inputs)]
    inputs = {name: value for name, value in zip(names, node.inputs, strict=True) if name}
    if node.signature is None or any(value.dtype is None for value in inputs.values()):
        return []
    symbols = {str(id(dim)): dim for value in inputs.values() for dim in value.shape or () if not isinstance(dim, int)}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            node.signature.schema,
            node_proto(node.signature, names, len(node.outputs), {a.name: a.value for a in node.attributes}),
            {name: _type_proto(value) for name, value in inputs.items()},
            {n: ir.serde.serialize_tensor(v.tensor) for n, v in inputs.items() if v.tensor and v.nbytes < LARGE},
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []

    def dim(value: Value, axis: int, proto: onnx.TensorShapeProto.Dimension) -> Dim:
        if node.op not in _RANK_ONLY:
            if proto.HasField("dim_value") and proto.dim_value >= 0:
                return int(proto.dim_value)
            if proto.dim_param in symbols:
                return symbols[proto.dim_param]
        return sizes.unknown(value, axis)

    facts: list[Fact] = []
    for index, value in enumerate(node.outputs):
        tensor = inferred.get(str(index), onnx.TypeProto()).tensor_type
        shape = tuple(dim(value, *pair) for pair in enumerate(tensor.shape.dim)) if tensor.HasField("shape") else None
        facts.append((ir.DataType(tensor.elem_type) or None, shape))
    return facts


def _type_proto(value: Value) -> onnx.TypeProto:
    assert value.dtype is not None
    dims = None if value.shape is None else [dim if isinstance(dim, int) else str(id(dim)) for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(value.dtype, dims)
