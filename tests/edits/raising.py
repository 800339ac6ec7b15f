"""Raising a model's opset and nothing else, and judging the result."""

import onnx

from fnopt.edits.opset import convert_opset
from fnopt.model.load import load
from fnopt.model.packing import pack, to_proto


def raised(model, opset, control_rets=(), exact=False):
    return to_proto(pack(convert_opset(load(model).to_model(), opset, control_rets, [], exact=exact)))


def check_against_the_schemas(model):
    """Each standard node has the attributes, operands and types that the model's opset allows."""
    checked = onnx.shape_inference.infer_shapes(model, check_type=True)
    for output in checked.graph.output:  # the checker demands a shape of each, which says nothing here
        if output.type.WhichOneof("value") in (None, "tensor_type"):
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(output.type.tensor_type.elem_type or 1, []))
    onnx.checker.check_model(checked)
