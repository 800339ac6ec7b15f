"""Nodes that ONNX Runtime accepts, but then refuses to run or computes against the specification."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.graph.dims import Dim
from fnopt.graph.nodes import ABSENT, Node


def deviation(node: Node) -> str | None:
    """What ONNX Runtime would do wrong."""
    attrs = node.attrs
    match node.op:
        case "AveragePool" | "LpPool" | "MaxPool" if _pads_itself(node) and max(attrs.get("dilations") or [1]) > 1:
            return "ONNX Runtime ignores the dilations when it pads"
        case "ConvTranspose" if _pads_itself(node) and _leaves_gaps(node):
            return "ONNX Runtime makes the result too short where the stride is wider than the kernel"
        case "ConvInteger" if node.input(3).shape not in (None, (), (1,)):
            return "ONNX Runtime refuses a zero point for each channel"
        case "Expand" if 0 in (node.output.shape or ()):
            return "ONNX Runtime's optimizer drops an Expand that empties a tensor"
        case "MaxUnpool" if len(attrs["kernel_shape"]) > 3:
            return "ONNX Runtime refuses more than three spatial axes"
        case "ReduceMax" | "ReduceMin" if node.output.dtype == ir.DataType.BOOL and 0 in (node.inputs[0].shape or ()):
            return "ONNX Runtime refuses an empty tensor of booleans"
        case "Resize" if _scales_in_place(node):
            return "ONNX Runtime ignores scales that are too near 1 to change the shape"
        case "SplitToSequence" if not attrs["keepdims"] and node.input(1) is not ABSENT:
            return "ONNX Runtime heeds keepdims, which does not count where the split is given"
        case "LogSoftmax" | "SoftmaxCrossEntropyLoss":
            return "ONNX Runtime rounds the logarithm of a probability near 1 to zero"
        case "DFT" if not _is_power_of_two(_signal_length(node)):
            return "ONNX Runtime loses digits unless the length is a power of two"
        case "Dropout" if "seed" in attrs and node.input(2) is not ABSENT and node.inputs[2].scalar() is not False:
            return "ONNX Runtime draws other masks from a seed than ONNX's reference does"
        case "Attention":
            return _attention_deviation(node)
    return None


def _pads_itself(node: Node) -> bool:
    return bool(node.attrs["auto_pad"].startswith("SAME"))


def _leaves_gaps(node: Node) -> bool:
    widths, ones = (node.inputs[1].shape or ())[2:], (1,) * (node.inputs[1].rank or 0)
    geometry = zip(widths, node.attrs.get("dilations") or ones, node.attrs.get("strides") or ones, strict=False)
    return any(isinstance(width, int) and (width - 1) * gap + 1 < stride for width, gap, stride in geometry)


def _scales_in_place(node: Node) -> bool:
    scales, dims = node.operand("scales"), node.output.shape
    return bool(dims and dims == node.inputs[0].shape and scales.tensor is not None and (scales.array() != 1).any())


def _signal_length(node: Node) -> Dim | None:
    if node.input(1) is not ABSENT:
        length: int | None = node.inputs[1].scalar()
        return length
    axis = node.attrs.get("axis", -2) if node.input(2) is ABSENT else node.inputs[2].scalar()
    return node.inputs[0].shape[axis] if node.inputs[0].shape and axis is not None else None


def _is_power_of_two(length: Dim | None) -> bool:
    return isinstance(length, int) and length.bit_count() == 1


def _attention_deviation(node: Node) -> str | None:
    mask, keys, past = node.input(3).shape, node.inputs[1].shape, node.input(4).shape
    if mask and keys and isinstance(spare := keys[-2] + (past[-2] if past else 0) - mask[-1], int) and spare > 0:
        return "ONNX Runtime refuses a mask that is shorter than the keys"
    if len(node.outputs) > 3 and node.attrs["is_causal"] and node.attrs["qk_matmul_output_mode"] in (1, 2):
        return "ONNX Runtime gives finite scores where the causal mask makes them infinite"
    return None
