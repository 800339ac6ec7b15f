"""The Resize nodes that ONNX Runtime fails on or gets wrong."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.graph.nodes import Node
from fnopt.kernels.resize import scaled_length

_INTERPOLATED_AXES = {
    "linear": {2: [{0, 1}], 3: [{0, 1, 2}], 4: [{2, 3}, {1, 2}], 5: [{2, 3, 4}]},
    "cubic": {2: [{0, 1}], 4: [{2, 3}, {1, 2}]},
}
"""The sets of axes that ONNX Runtime can interpolate along, by mode and rank."""


def resize_failure(node: Node) -> str | None:
    data, mode = node.inputs[0], node.attrs["mode"]
    if _is_cropping(node) and node.operand("roi").dtype not in (None, ir.DataType.FLOAT):
        return "ONNX Runtime refuses a region that is not in float32"
    if mode == "cubic" and data.dtype is not None and data.dtype.is_integer() and not node.attrs.get("antialias"):
        return "ONNX Runtime refuses cubic interpolation of integers"
    if mode in _INTERPOLATED_AXES and data.rank:
        scaled = {axis for axis, scale in _scales(node).items() if scale != 1}
        if not any(scaled <= axes for axes in _INTERPOLATED_AXES[mode].get(data.rank, ())):
            return "ONNX Runtime refuses to interpolate along these axes"
    return None


def skips_an_axis(node: Node) -> bool:
    """Whether an axis keeps its length while its elements move, in one of the ways that ONNX Runtime overlooks."""
    dims, scales, region = node.inputs[0].shape or (), _scales(node), node.operand("roi")
    kept = {
        axis
        for axis, scale in scales.items()
        if scale == 1 or (isinstance(dim := dims[axis], int) and scaled_length(dim, scale) == dim)
    }
    is_same_shape = kept >= set(_named_axes(node))
    if _is_cropping(node) and region.tensor is not None:
        bounds, axes = region.array().ravel().tolist(), _named_axes(node)
        cropped = {axis for axis, *span in zip(axes, bounds, bounds[len(axes) :], strict=False) if span != [0, 1]}
        if any(axis in kept and (scales[axis] == 1 or is_same_shape) for axis in cropped):
            return True
    return any(scales[axis] != 1 for axis in kept) and (is_same_shape or bool(node.attrs.get("antialias")))


def _is_cropping(node: Node) -> bool:
    return node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"


def _named_axes(node: Node) -> list[int]:
    rank = node.inputs[0].rank
    return [axis % rank for axis in node.attrs.get("axes") or range(rank)] if rank else []


def _scales(node: Node) -> dict[int, float]:
    """Return the scales that are known, by axis."""
    given = node.operand("scales")
    if factors := node.attrs.get("scales") if given.tensor is None else given.array().ravel().tolist():
        return {axis: scale for axis, scale in zip(_named_axes(node), factors, strict=False) if 0 < scale < 2**31}
    lengths = enumerate(zip(node.inputs[0].shape or (), node.output.shape or (), strict=False))
    return {
        axis: new / old if old and isinstance(old, int) and isinstance(new, int) else 1
        for axis, (old, new) in lengths
        if old == new or (isinstance(old, int) and isinstance(new, int))
    }
