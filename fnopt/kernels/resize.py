"""Resize and Upsample. Lengths and positions are computed in float32, as ONNX Runtime and PyTorch compute them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fnopt.kernels.arithmetic import finite_range
from fnopt.kernels.table import ints, kernel, widened
from fnopt.model.weights import Array

_TIE = 1e-6
"""A position this near the middle between two elements counts as a tie."""


@dataclass
class _Axis:
    index: int
    old: int
    new: int
    scale: np.float32
    region: Array

    def positions(self, transformation: str) -> Any:
        """Return the coordinate in the source of each element of the result."""
        x, (start, end), last = np.arange(self.new, dtype=np.float32), self.region, self.old - 1
        match transformation:
            case "asymmetric":
                return x / self.scale
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / self.scale
            case "align_corners":
                return x * last / max(self.new - 1, 1)
            case "tf_crop_and_resize" if self.new == 1:
                return x + (start + end) * last / 2
            case "tf_crop_and_resize":
                return start * last + x * (end - start) * last / (self.new - 1)
            case "pytorch_half_pixel" if self.new == 1:
                return x
            case "half_pixel_symmetric":
                offset = self.old / 2 * (1 - self.new / (self.scale * self.old))
                return (offset + (x.astype(float) + 0.5) / self.scale - 0.5).astype(np.float32)
        return (x + 0.5) / self.scale - 0.5

    def along(self, vector: Array, rank: int) -> Array:
        return vector.reshape(-1, *(1,) * (rank - 1 - self.index))


def scaled_length(length: int, scale: float) -> int:
    """Return a scaled length. The product is rounded in float32, without which 10 * 0.7 would come to 6."""
    return int(np.float32(length) * np.float32(scale))


@kernel("Upsample")
def upsample(x: Array, scales: Any = None, *, mode: str, height_scale: float = 1, width_scale: float = 1) -> Array:
    factors = np.asarray((1, 1, height_scale, width_scale) if scales is None else scales, np.float32)
    return _resize(x, None, factors, mode=mode.removeprefix("bi"), coordinate_transformation_mode="asymmetric")


@kernel("Resize", "since")
def resize(*inputs: Any, since: int, **attributes: Any) -> Array:
    if since == 10:
        return upsample(*inputs, **attributes)
    x, *operands = inputs
    return _resize(x, *(value if value is not None and value.size else None for value in operands), **attributes)


def _resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str | None = None,
    extrapolation_value: float = 0,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    **filtering: Any,
) -> Array:
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    plan = _plan(x.shape, roi if is_cropped else None, scales, sizes, ints(axes), keep_aspect_ratio_policy)
    result = x if mode == "nearest" else x.astype(np.float32) if x.dtype.kind in "iu" else widened(x)
    outside: Any = np.False_
    for axis in sorted(plan, key=lambda axis: float(axis.scale)):  # shrinking first leaves less to do
        if axis.scale == 1 and axis.new == axis.old and axis.region.tolist() == [0, 1]:
            continue
        positions = axis.positions(coordinate_transformation_mode)
        if is_cropped:
            outside = outside | axis.along((positions < 0) | (positions > axis.old - 1), x.ndim)
        if mode == "nearest":
            result = result.take(_nearest(positions, nearest_mode, axis).astype(np.intp), axis.index, mode="clip")
        else:
            result = _interpolate(result, positions, axis, mode, **filtering)
    if outside.any():
        result = np.where(outside, np.asarray(extrapolation_value).astype(result.dtype), result)
    if x.dtype.kind in "iu" and mode != "nearest":
        result = (result.round() if filtering.get("antialias") else result).clip(*finite_range(x.dtype))
    return result.astype(x.dtype, copy=False)


def _plan(shape: Sequence[int], roi: Any, scales: Any, sizes: Any, axes: Sequence[int], policy: str) -> list[_Axis]:
    if (scales is None) == (sizes is None):
        raise ValueError("it needs either scales or sizes")
    indices = [range(len(shape))[axis] for axis in axes or range(len(shape))]
    old = [shape[index] for index in indices]
    if len(sizes if scales is None else scales) != len(old) or (scales is not None and not (scales > 0).all()):
        raise ValueError(f"it needs a size or a positive scale for each of {len(old)} axes")
    if sizes is None:
        new = list(map(scaled_length, old, scales))
    else:
        new = list(ints(sizes))
        scales = [
            np.float32(after) / before if before else np.float32(1) for before, after in zip(old, new, strict=True)
        ]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(old)
            new = [int(scales[0] * length + 0.5) for length in old]
    regions = np.asarray([0] * len(old) + [1] * len(old) if roi is None else roi, np.float32).reshape(2, len(old)).T
    return list(map(_Axis, indices, old, new, scales, regions))


def _nearest(positions: Array, rounding: str | None, axis: _Axis) -> Any:
    """Return the nearest indices. Before opset 11, they round down when enlarging and up when shrinking."""
    below = np.floor(positions)
    match rounding or ("ceil" if axis.scale < 1 else "floor"):
        case "floor":
            return below
        case "ceil":
            return np.ceil(positions)
    return below + (positions - below > 0.5 + (_TIE if rounding == "round_prefer_floor" else -_TIE))


def cubic_weights(distance: Array, a: float) -> Array:
    """Compute Keys' cubic convolution kernel."""
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _interpolate(
    data: Array,
    positions: Array,
    axis: _Axis,
    mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
) -> Array:
    if not axis.new:
        return data.take([], axis.index)
    squeeze = min(float(axis.scale), 1) if antialias else 1
    reach = math.ceil((2 if mode == "cubic" else 1) / squeeze)
    if mode == "linear" and not antialias:  # so that the edges are copied exactly
        positions = positions.clip(0, axis.old - 1)
    taps = np.floor(positions).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(taps - positions) * squeeze
    weights = cubic_weights(distances, cubic_coeff_a) if mode == "cubic" else np.maximum(1 - distances, 0)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < axis.old)
    weights = (weights / weights.sum(0)).astype(data.dtype)
    terms = (
        data.take(t, axis.index, mode="clip") * axis.along(w, data.ndim) for t, w in zip(taps, weights, strict=True)
    )
    return np.asarray(sum(terms, next(terms)))
