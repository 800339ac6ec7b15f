"""Kernels that move or repeat elements without computing on them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.kernels.table import ints, kernel
from fnopt.model.weights import Array

_NO_END = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime slices to the end for these in either direction, and exporters rely on it."""


@kernel("Shape")
def shape(data: Array, start: int = 0, end: int | None = None) -> Array:
    return np.array(data.shape[start:end], np.int64)


@kernel("Size")
def size(data: Array) -> Array:
    return np.array(data.size, np.int64)


@kernel("Reshape")
def reshape(data: Array, shape: Any, allowzero: int = 0) -> Array:
    return data.reshape([size if size or allowzero else data.shape[axis] for axis, size in enumerate(ints(shape))])


@kernel("Flatten")
def flatten(data: Array, axis: int) -> Array:
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


@kernel("Squeeze")
def squeeze(data: Array, axes: Any = None) -> Array:
    return data.squeeze(None if axes is None else ints(axes))


@kernel("Unsqueeze")
def unsqueeze(data: Array, axes: Any) -> Array:
    return np.expand_dims(data, ints(axes))


@kernel("Transpose")
def transpose(data: Array, perm: tuple[int, ...] | None = None) -> Array:
    return data.transpose(perm or None)


@kernel("Concat")
def concat(*inputs: Array, axis: int = 1) -> Array:
    return np.concatenate(inputs, axis)


@kernel("Split", "output_count")
def split(
    data: Array, split: Any = None, *, output_count: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Array, ...]:
    if ints(split) and sum(ints(split)) != data.shape[axis]:
        raise ValueError(f"the parts {list(ints(split))} do not add up to {data.shape[axis]}")
    sizes = ints(split) or (-(-data.shape[axis] // output_count),) * output_count
    return tuple(np.split(data, list(itertools.accumulate(sizes[:-1])), axis))


@kernel("Slice")
def slice_(data: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    count = len(ints(starts))
    index = [slice(None)] * data.ndim
    for start, end, axis, step in zip(
        ints(starts), ints(ends), ints(axes) or range(count), ints(steps) or (1,) * count, strict=True
    ):
        # Going backwards from before the first element, ONNX starts at that element and Python takes nothing.
        index[axis] = slice(max(start, -data.shape[axis]), None if end in _NO_END else end, step)
    return data[tuple(index)]


@kernel("Gather")
def gather(data: Array, indices: Array, axis: int) -> Array:
    return np.asarray(data.take(indices, axis), data.dtype)


@kernel("GatherElements")
def gather_elements(data: Array, indices: Array, axis: int) -> Array:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return np.asarray(data[tuple(index)])


@kernel("Expand")
def expand(data: Array, shape: Array) -> Array:
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, ints(shape)))


@kernel("Tile")
def tile(data: Array, repeats: Array, axis: Array | None = None) -> Array:
    if axis is not None:  # the first opset repeats one axis
        return np.concatenate([data] * int(repeats.item()), int(axis.item()))
    return np.tile(data, ints(repeats))


@kernel("ConstantOfShape")
def constant_of_shape(shape: Array, value: ir.TensorProtocol | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.numpy().reshape(()), ints(shape))


@kernel("Where")
def where(condition: Array, chosen: Array, otherwise: Array) -> Array:
    return np.where(condition, chosen, otherwise)


@kernel("Pad")
def pad(
    data: Array,
    pads: Any = None,
    constant_value: Any = None,
    axes: Any = None,
    *,
    mode: Any,
    value: float = 0,
    paddings: Any = None,
) -> Array:
    amounts = ints(paddings or pads)
    crop, widths = [slice(None)] * data.ndim, [(0, 0)] * data.ndim
    half = len(amounts) // 2
    for axis, before, after in zip(ints(axes) or range(data.ndim), amounts[:half], amounts[half:], strict=True):
        crop[axis] = slice(max(-before, 0), min(after, 0) or None)
        # What is cut beyond the data is cut from the other side's padding.
        excess = max(-min(before, after) - data.shape[axis], 0)
        widths[axis] = max(before - excess, 0), max(after - excess, 0)
    if mode != "constant":
        return np.asarray(np.pad(data[tuple(crop)], widths, mode))
    return np.pad(data[tuple(crop)], widths, constant_values=value if constant_value is None else constant_value)
