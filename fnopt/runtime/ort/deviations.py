"""Nodes that ONNX Runtime accepts, but then fails on, or gets wrong by more than rounding.

Nothing else belongs here: each entry takes a node from every device, and splits a session.
"""

from __future__ import annotations

import math
import re

import onnx_ir as ir

from fnopt.graph.dims import Dim, Shape, at_least, static
from fnopt.graph.inference.layout import pad_amounts
from fnopt.graph.nodes import ABSENT, Node
from fnopt.graph.operators import FLOATS
from fnopt.kernels import ml
from fnopt.kernels.recurrent import ACTIVATIONS
from fnopt.runtime.ort.empty_operands import FAIL_ON_EMPTY
from fnopt.runtime.ort.resize_limits import resize_failure, skips_an_axis

_Type = ir.DataType
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
_LONGEST_ACCURATE_DFT = 4096
"""Unless the length is a power of two, ONNX Runtime's error in float32 grows with it, here to 0.1% of the peak."""


def deviation(node: Node) -> str | None:
    """Return what ONNX Runtime would do wrong, as far as the node's attributes, types and known sizes tell."""
    if node.domain != ml.DOMAIN and not node.is_standard:
        return None
    if node.op_type in FAIL_ON_EMPTY and any(0 in (value.shape or ()) for value in node.inputs[:3]):
        return "ONNX Runtime fails on an empty tensor"
    return _wrong_ml_result(node) if node.domain else _failure(node) or _wrong_result(node)


def _failure(node: Node) -> str | None:
    """Return why the node would fail on its first run, although its session opens."""
    attrs, first = node.attrs, node.input(0)
    match node.op_type:
        case op if op in (*_POOLS, *_GLOBAL_POOLS) and 0 in (first.shape or ())[1:]:
            return "ONNX Runtime refuses to pool an empty image"
        case "LayerNormalization" | "RMSNormalization" if 0 in (first.shape or ())[attrs["axis"] :]:
            return "ONNX Runtime refuses to normalize empty rows"
        case "ReduceMax" | "ReduceMin" if first.dtype == _Type.BOOL and 0 in (first.shape or ()):
            return "ONNX Runtime refuses an empty tensor of booleans"
        case "GRU" | "LSTM" if first.dtype == _Type.DOUBLE:
            return "ONNX Runtime refuses a recurrent layer in float64"
        case "Conv" | "ConvInteger" | "QLinearConv" if _pads_itself(node) and _is_dilated(node):
            return "ONNX Runtime refuses dilations with automatic padding"
        case "ConvInteger" if not _may_be_scalar(node.input(3).shape):
            return "ONNX Runtime refuses a zero point for each channel"
        case "MatMulInteger" if not _may_be_scalar(node.input(2).shape):
            return "ONNX Runtime refuses a zero point for each row"
        case "QLinearMatMul" if not all(_may_be_scalar(node.inputs[place].shape) for place in (1, 2, 6, 7)):
            return "ONNX Runtime refuses a scale for each row"
        case op if op in (*_POOLS, "MaxUnpool") and len(attrs["kernel_shape"]) > 3:
            return "ONNX Runtime refuses more than three spatial axes"
        case op if op in _GLOBAL_POOLS and (first.rank or 0) > 5:
            return "ONNX Runtime refuses more than three spatial axes"
        case "LRN" if first.rank not in (None, 4):
            return "ONNX Runtime refuses anything but two spatial axes"
        case "GridSample" if attrs["mode"] == "cubic" and first.rank not in (None, 4):
            return "ONNX Runtime refuses cubic sampling in anything but two spatial axes"
        case "Pad" if attrs["mode"] == "reflect" and _reflects_twice(node):
            return "ONNX Runtime refuses to reflect more elements than an axis has"
        case "Mod" if not attrs["fmod"] and _version(node) < 28 and first.dtype in FLOATS:
            return "ONNX Runtime refuses floats without fmod"
        case "Einsum" if "->" not in attrs["equation"] and re.search("[A-Z]", attrs["equation"]):
            return "ONNX Runtime refuses capital letters in an equation that does not name its result"
        case "ScatterElements" | "ScatterND" if _lacks_reduction(first.dtype, attrs.get("reduction", "none")):
            return "ONNX Runtime refuses this reduction for this type"
        case "Resize" | "Upsample" if node.op:
            return resize_failure(node)
        case "Attention" if _version(node) < 25 and _has_small_mask(node):
            return "ONNX Runtime refuses a mask without a row for each query and a column for each key"
    return None


def _wrong_result(node: Node) -> str | None:
    """Return how the node would run without failing, but give a result that goes against the specification."""
    attrs, first = node.attrs, node.input(0)
    match node.op_type:
        case op if op in _POOLS and _pads_itself(node) and _is_dilated(node):
            return "ONNX Runtime ignores the dilations when it pads"
        case "ConvTranspose" if _pads_itself(node) and _leaves_gaps(node):
            return "ONNX Runtime makes the result too short where the stride is wider than the kernel"
        case "Expand" if 0 in (node.output.shape or ()):
            return "ONNX Runtime's optimizer drops an Expand that empties a tensor"
        case "Gather" if first.dtype == _Type.STRING and _takes_rows(node):
            return "ONNX Runtime copies only the first string of each row"
        case "Resize" if node.op and skips_an_axis(node):
            return "ONNX Runtime does not resample an axis that keeps its length"
        case "SplitToSequence" if not attrs["keepdims"] and node.input(1) is not ABSENT and node.inputs[1].rank != 1:
            return "ONNX Runtime heeds keepdims, which does not count where the split is given"
        case "Attention" if _version(node) < 25 and _shows_causal_scores(node):
            return "ONNX Runtime gives finite scores where the causal mask makes them infinite"
        case "DFT" if first.dtype == _Type.FLOAT and _is_long_and_uneven(_signal_length(node)):
            return "ONNX Runtime keeps three digits at most of a long signal whose length is no power of two"
        case "Bernoulli":
            return "ONNX Runtime draws a one with the probability of a zero"
        case "Dropout" if "seed" in attrs and node.input(2) is not ABSENT and node.inputs[2].scalar() is not False:
            return "ONNX Runtime draws other masks from a seed than ONNX's reference does"
        case "Dropout" if _version(node) < 12 and len(node.outputs) > 1 and node.outputs[1].uses:
            return "ONNX Runtime's mask says that all is dropped, where nothing is"
        case "ReduceLogSumExp" if _version(node) >= 28 or first.dtype == _Type.FLOAT16:
            return "ONNX Runtime has no kernel for it, and the formula that it falls back on overflows"
        case "GRU" | "LSTM" | "RNN" if _needs_unknown_default(node):
            return "ONNX Runtime takes zero for a parameter of an activation that is left out"
    return None


def _wrong_ml_result(node: Node) -> str | None:
    attrs = {attribute.name: attribute.value for attribute in node.attributes}
    match node.op_type:
        case "TreeEnsemble" if attrs.get("post_transform") in (1, 2):
            return "ONNX Runtime mistakes the softmax and the logistic function for each other"
        case "TreeEnsembleClassifier" if set(attrs.get("class_ids", ())) == {0, 1} and _class_count(attrs) == 2:
            return "ONNX Runtime does not compare the scores where the trees vote for both of two classes"
        case "SVMRegressor" if attrs.get("post_transform") == "PROBIT":
            return "ONNX Runtime leaves out the transform"
        case "LabelEncoder" if any(map(math.isnan, attrs.get("keys_floats", ()))) and _ml_opset(node) < 4:
            return "ONNX Runtime does not find a NaN among the keys"
    return None


def _class_count(attrs: dict[str, tuple[object, ...]]) -> int:
    return len(attrs.get("classlabels_strings") or attrs.get("classlabels_int64s", ()))


def _ml_opset(node: Node) -> int:
    graph = node.graph
    while graph.parent is not None:
        graph = graph.parent
    return graph.origin.opset_imports.get(ml.DOMAIN, 1) if graph.origin else 1


def _version(node: Node) -> int:
    assert node.signature is not None
    return node.signature.since


def _may_be_scalar(shape: Shape | None) -> bool:
    return not any(isinstance(dim, int) and dim > 1 for dim in shape or ())


def _pads_itself(node: Node) -> bool:
    return bool(node.attrs["auto_pad"].startswith("SAME"))


def _is_dilated(node: Node) -> bool:
    return any(gap > 1 for gap in node.attrs.get("dilations", ()))


def _leaves_gaps(node: Node) -> bool:
    widths, ones = (node.inputs[1].shape or ())[2:], (1,) * (node.inputs[1].rank or 0)
    geometry = zip(widths, node.attrs.get("dilations") or ones, node.attrs.get("strides") or ones, strict=False)
    return any(isinstance(width, int) and (width - 1) * gap + 1 < stride for width, gap, stride in geometry)


def _takes_rows(gather: Node) -> bool:
    dims = gather.inputs[0].shape
    return dims is not None and any(dim != 1 for dim in dims[gather.attrs["axis"] :][1:])


def _lacks_reduction(dtype: ir.DataType | None, reduction: str) -> bool:
    if dtype in (_Type.FLOAT16, _Type.BFLOAT16):
        return reduction != "none"
    return (dtype, reduction) == (_Type.STRING, "mul") or (
        dtype in (_Type.BOOL, _Type.STRING) and reduction in ("max", "min")
    )


def _reflects_twice(pad: Node) -> bool:
    amounts = pad_amounts(pad) if pad.op else None
    for dim, ends in zip(pad.inputs[0].shape or (), amounts or (), strict=False):
        if (known := static(ends)) and max(known) > 0 and at_least(max(known), dim + min(*known, 0)):
            return True
    return False


def _signal_length(dft: Node) -> Dim | None:
    if dft.input(1) is not ABSENT:
        length: int | None = dft.inputs[1].scalar()
        return length
    dims = dft.inputs[0].shape or ()
    axis = dft.attrs.get("axis", -2) if dft.input(2) is ABSENT else dft.inputs[2].scalar()
    return dims[axis] if axis is not None and -len(dims) <= axis < len(dims) else None


def _is_long_and_uneven(length: Dim | None) -> bool:
    return isinstance(length, int) and length > _LONGEST_ACCURATE_DFT and length.bit_count() > 1


def _shows_causal_scores(attention: Node) -> bool:
    attrs = attention.attrs
    return len(attention.outputs) > 3 and bool(attrs["is_causal"]) and attrs["qk_matmul_output_mode"] == 2


def _has_small_mask(attention: Node) -> bool:
    queries, keys, mask, past = (attention.input(place).shape for place in (0, 1, 3, 4))
    if mask is None or not queries or not keys:
        return False
    if len(mask) < 2 or mask[-2] == 1 != queries[-2]:
        return True
    spare = keys[-2] + (past[-2] if past else 0) - mask[-1]
    return isinstance(spare, int) and spare > 0


def _needs_unknown_default(layer: Node) -> bool:
    names, given = (
        [name.lower() for name in layer.attrs.get("activations", ())],
        layer.attrs.get("activation_alpha", ()),
    )
    with_alpha = [name for name in names if name in ACTIVATIONS and "alpha" in ACTIVATIONS[name][1]]
    return not {"affine", "scaledtanh", "thresholdedrelu"}.isdisjoint(with_alpha[len(given) :])
