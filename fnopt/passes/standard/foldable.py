"""Which nodes have a result that the specification fixes and that runtimes agree on. Only those are folded."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import static
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import COMPARISONS, VIEWS
from fnopt.model.weights import LARGE, Array
from fnopt.rewrite.building import MOVABLE_TYPES

_LAYOUT = {*VIEWS, "Transpose", "Concat", "Split", "Slice", "Expand", "Tile", "ConstantOfShape", "Where"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sqrt", "Reciprocal", "Cast"}
_EXACT = {
    *COMPARISONS,
    *("And", "Or", "Xor", "Not", "IsNaN", "IsInf", "Floor", "Ceil", "Round", "Trilu", "Pad", "Range", "NonZero"),
    *("Gather", "GatherElements", "GatherND", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "EyeLike"),
}
_ORDINARY = {
    *("Max", "Min", "Sum", "Mod", "Pow", "Sign", "Relu", "Clip", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf", "Sigmoid"),
    *("Softplus", "MatMul", "Gemm", "Einsum", "CumSum", "ScatterND", "ScatterElements", "ArgMax", "ArgMin", "Softmax"),
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare"),
    *("DepthToSpace", "SpaceToDepth", "Conv", "Resize", "LayerNormalization", "OneHot"),
}
"""Agreed on for ordinary numbers, but not where NaN, infinities or empty tensors come in."""

FOLDABLE = _LAYOUT | _ARITHMETIC | _EXACT | _ORDINARY
"""Operators that quantize or draw random numbers are not among them."""

_MOST_FOR_SLOW_KERNELS = 1 << 16


def is_foldable(node: Node, source: Value) -> bool:
    """Tell whether the node's types and attributes allow folding. `source` is the constant for its first input."""
    result = node.output
    types = {value.dtype for value in (*node.inputs, result) if value is not ABSENT}
    if node.signature is None or source.dtype is None or result.dtype is None or ir.DataType.STRING in types:
        return False
    if not (types <= MOVABLE_TYPES or node.op in _LAYOUT):
        return False
    match node.op:
        case "Cast":  # a weight that is stored narrow stays narrow
            return source.nbytes < LARGE or result.dtype.bitwidth <= source.dtype.bitwidth
        case "Resize":
            return node.signature.since >= 11 and _is_plain_resize(node)
        case "Conv":
            return node.attrs["auto_pad"] == "NOTSET" and source.nbytes < _MOST_FOR_SLOW_KERNELS
        case "Pad":
            return node.attrs["mode"] in ("constant", "edge") or min(node.ints("pads") or [0]) >= 0
        case "NonZero":
            return bool(source.rank)
    return True


def is_defined_on_any_data(node: Node) -> bool:
    is_float = node.output.dtype is not None and node.output.dtype.is_floating_point()
    return node.op in _LAYOUT or (node.op in _ARITHMETIC and is_float)


def is_defined_on(node: Node, arrays: list[Array]) -> bool:
    first, result = arrays[0], node.output.dtype
    assert result is not None
    if node.op in _ORDINARY and not (first.size and all(np.isfinite(array).all() for array in arrays)):
        return False
    if node.op in ("ScatterND", "ScatterElements"):  # with an index given twice, either update may win
        return _has_unique_targets(node, arrays[1])
    if first.dtype.kind in "iub":
        return _is_defined_on_integers(node.op, arrays, result)
    if node.op == "Cast" and result.is_integer():
        wide = first.astype(np.float64)
        return bool(((wide > result.min - 1) & (wide < result.max + 1)).all())
    if node.op in ("Max", "Min", "ReduceMax", "ReduceMin", "Relu", "Sign"):  # either of two zeros may win
        return not any(np.signbit(array[array == 0]).any() for array in arrays)
    return node.op != "OneHot" and (node.op != "Mod" or bool(node.attrs["fmod"]))


def _is_defined_on_integers(op: str, arrays: list[Array], result: ir.DataType) -> bool:
    """Tell whether runtimes agree on these integers. Some compute in floating point, and so round differently."""
    first = arrays[0]
    match op:
        case "Div" | "Mod":
            is_exact = op == "Div" or all((np.abs(array.astype(np.float64)) < 2**53).all() for array in arrays)
            return is_exact and bool(arrays[1].all()) and not (result.is_signed() and (first == result.min).any())
        case "Pow":
            return bool((arrays[1] >= 0).all() and (np.abs(first.astype(np.float64)) ** arrays[1] < 2**24).all())
        case "ReduceSum":
            return bool(np.abs(first.astype(np.float64)).sum() < 2**31)
        case "ReduceProd":
            return bool(np.log2(np.maximum(np.abs(first.astype(np.float64)), 1)).sum() < 31)
        case "OneHot":
            return bool((first >= 0).all())
    return op not in ("ReduceMean", "ReduceL2", "ReduceSumSquare", "Gemm", "Erf")


def _is_plain_resize(node: Node) -> bool:
    """Tell whether a Resize interpolates to a given size or repeats by a power of two. Runtimes agree only on those."""
    before, after = static(node.inputs[0].shape), static(node.output.shape)
    if not before or not after or 0 in (*before, *after) or math.prod(after) > _MOST_FOR_SLOW_KERNELS:
        return False
    is_centred = node.attrs["coordinate_transformation_mode"] in ("half_pixel", "pytorch_half_pixel", "asymmetric")
    if not is_centred or node.attrs.get("antialias") or node.inputs[0].dtype != ir.DataType.FLOAT:
        return False
    pairs = list(zip(before, after, strict=True))
    if node.attrs["mode"] == "nearest":
        return bool(node.dims("sizes")) and all(new in (old, 2 * old, 4 * old) for old, new in pairs)
    return bool(node.dims("sizes")) and all(new > 1 or old == 1 for old, new in pairs)


def _has_unique_targets(node: Node, indices: Array) -> bool:
    if (indices < 0).any() or not indices.size:
        return False
    if node.op == "ScatterND":
        targets = indices.reshape(-1, indices.shape[-1])
        return len(np.unique(targets, axis=0)) == len(targets)
    return bool(np.diff(np.sort(indices, node.attrs["axis"]), axis=node.attrs["axis"]).all())
