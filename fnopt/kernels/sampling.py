"""Kernels that read an image at positions which are given as data."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from fnopt.kernels.reference import reference_kernel
from fnopt.kernels.resize import cubic_weights
from fnopt.kernels.table import ints, kernel, widened
from fnopt.model.weights import Array


@kernel("AffineGrid")
def affine_grid(theta: Array, size: Array, align_corners: int) -> Array:
    # An axis of one aligned element is both corners at once. ONNX Runtime takes the far one.
    ticks = [np.linspace(1, -1, n)[::-1] * (1 if align_corners else (n - 1) / max(n, 1)) for n in ints(size)[2:]]
    points = np.stack([*np.meshgrid(*ticks, indexing="ij")[::-1], np.ones(ints(size)[2:])], -1)
    return np.asarray(np.einsum("nij,...j->n...i", theta.astype(float), points), theta.dtype)


@kernel("GridSample")
def grid_sample(x: Array, grid: Array, mode: str, padding_mode: str, align_corners: int) -> Array:
    data = (
        x.astype(np.float32) if x.dtype.kind in "iub" and mode != "nearest" else widened(x) if x.dtype != object else x
    )
    coordinates = np.moveaxis(widened(grid), -1, 0)[::-1]
    taps = [
        _taps(coordinate, length, mode.removeprefix("bi"), padding_mode, align_corners)
        for coordinate, length in zip(coordinates, x.shape[2:], strict=True)
    ]
    channels_last, images = np.moveaxis(data, 1, -1), np.arange(len(x)).reshape(-1, *(1,) * len(taps))
    result = np.zeros((*grid.shape[:-1], x.shape[1]), data.dtype)
    for corner in itertools.product(*taps):
        indices, weights, are_inside = zip(*corner, strict=True)
        values = channels_last[images, *indices]
        values[~functools.reduce(np.logical_and, are_inside)] = "" if x.dtype == object else 0
        result = values if mode == "nearest" else result + values * np.expand_dims(math.prod(weights), -1)
    return np.moveaxis(result, -1, 1).astype(x.dtype)


def _taps(coordinate: Array, length: int, mode: str, padding: str, align_corners: int) -> list[tuple[Any, ...]]:
    """For each source element that contributes along one axis, give its index, weight and whether it is inside."""
    position = (coordinate + 1) / 2 * (length - 1) if align_corners else ((coordinate + 1) * length - 1) / 2
    return _pixel_taps(position, length, mode, padding, align_corners)


def _pixel_taps(position: Array, length: int, mode: str, padding: str, align_corners: int) -> list[tuple[Any, ...]]:
    """Do as `_taps` does, for positions that are counted in elements."""
    first = np.rint(position) if mode == "nearest" else np.floor(position)
    taps = []
    for offset in {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[mode]:
        index = first + offset
        distance = np.abs(position - index)
        if padding == "reflection":
            period = max(2 * (length - 1), 1) if align_corners else 2 * length
            index = np.minimum(index % period, period - index % period - (not align_corners))
        is_inside = (index >= 0) & (index < length) | (padding != "zeros")
        weight = cubic_weights(distance, -0.75) if mode == "cubic" else 1 - distance
        taps.append((np.nan_to_num(index).clip(0, length - 1).astype(np.intp), weight, is_inside))
    return taps


@kernel("DeformConv")
def deform_conv(
    x: Array, w: Array, offset: Array, bias: Array | None = None, mask: Array | None = None, **attributes: Any
) -> Array:
    rank, groups, offset_groups = x.ndim - 2, attributes["group"], attributes["offset_group"]
    (count, channels), window, places = x.shape[:2], w.shape[2:], offset.shape[2:]
    taps_per_window, place_count = math.prod(window), math.prod(places)
    strides, dilations = (ints(attributes.get(name)) or (1,) * rank for name in ("strides", "dilations"))
    pads = ints(attributes.get("pads")) or (0,) * 2 * rank
    shifts = widened(offset).reshape(count, offset_groups, taps_per_window, rank, place_count)
    in_window, in_output = np.indices(window).reshape(rank, -1, 1), np.indices(places).reshape(rank, 1, place_count)
    taps = []
    for axis, length in enumerate(x.shape[2:]):
        room = length + pads[axis] + pads[rank + axis] - dilations[axis] * (window[axis] - 1) - 1
        if places[axis] != room // strides[axis] + 1:
            raise ValueError(f"offsets of the shape {list(offset.shape)} do not fit the windows")
        regular = in_window[axis] * dilations[axis] + in_output[axis] * strides[axis] - pads[axis]
        taps.append(_pixel_taps(shifts[:, :, :, axis] + regular.astype(shifts.dtype), length, "linear", "zeros", 0))
    data = np.moveaxis(widened(x).reshape(count, offset_groups, channels // offset_groups, *x.shape[2:]), 2, -1)
    images, bands = np.arange(count).reshape(-1, 1, 1, 1), np.arange(offset_groups).reshape(-1, 1, 1)
    columns = np.zeros((count, offset_groups, taps_per_window, place_count, data.shape[-1]), data.dtype)
    for corner in itertools.product(*taps):
        indices, weights, are_inside = zip(*corner, strict=True)
        values = data[images, bands, *indices] * np.expand_dims(math.prod(weights), -1)
        columns += np.where(functools.reduce(np.logical_and, are_inside)[..., None], values, 0)
    if mask is not None:
        columns *= mask.reshape(*columns.shape[:-1], 1)
    depth = channels // groups * taps_per_window
    columns = np.moveaxis(columns, -1, 2).reshape(count, groups, depth, place_count)
    result = (widened(w).reshape(groups, len(w) // groups, depth) @ columns).reshape(count, len(w), *places)
    return np.asarray(result if bias is None else result + bias.reshape(-1, *(1,) * rank), x.dtype)


@kernel("RoiAlign")
def roi_align(*inputs: Array, coordinate_transformation_mode: str = "output_half_pixel", **attributes: Any) -> Any:
    """Compute RoiAlign. Opset 10 always uses `output_half_pixel`, which is not the default of later opsets."""
    attributes["coordinate_transformation_mode"] = coordinate_transformation_mode
    return reference_kernel("RoiAlign", 16, attributes, 1)(*inputs)[0]


@kernel("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, pooled_shape: tuple[int, int], spatial_scale: float) -> Array:
    result = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    corners = np.trunc(rois[:, 1:] * spatial_scale + np.copysign(0.5, rois[:, 1:])).astype(int)
    for pooled, image, (left, top, right, bottom) in zip(result, rois[:, 0].astype(int), corners, strict=True):
        rows, columns = _bins(top, bottom, pooled_shape[0]), _bins(left, right, pooled_shape[1])
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            if (window := x[image, :, row, column]).size:
                pooled[:, i, j] = window.max((1, 2))
    return result


def _bins(first: int, last: int, count: int) -> list[slice]:
    length = max(last - first + 1, 1)
    spans = ((first + i * length // count, first - -(i + 1) * length // count) for i in range(count))
    return [slice(max(start, 0), max(end, 0)) for start, end in spans]
