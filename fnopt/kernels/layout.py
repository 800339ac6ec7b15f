"""Kernels that move or repeat elements without computing on them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.kernels.table import ints, kernel
from fnopt.model.weights import Array


@kernel("Identity")
def identity(data: Array) -> Array:
    return data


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
def concat(*inputs: Array, axis: int) -> Array:
    return np.concatenate(inputs, axis)


@kernel("Split")
def split(data: Array, split: Any = None, *, axis: int, num_outputs: int) -> list[Array]:
    sizes = ints(split) or (-(-data.shape[axis] // num_outputs),) * num_outputs
    return np.split(data, np.cumsum(sizes[:-1], dtype=np.int64), axis)


@kernel("Slice")
def slice_(data: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    count = len(ints(starts))
    index = [slice(None)] * data.ndim
    for start, end, axis, step in zip(
        ints(starts), ints(ends), ints(axes) or range(count), ints(steps) or (1,) * count, strict=True
    ):
        # Going backwards from before the first element, ONNX starts at that element and Python takes nothing.
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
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
def tile(data: Array, repeats: Array) -> Array:
    return np.tile(data, ints(repeats))


@kernel("ConstantOfShape")
def constant_of_shape(shape: Array, value: ir.TensorProtocol | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.numpy().reshape(()), ints(shape))


@kernel("Where")
def where(condition: Array, chosen: Array, otherwise: Array) -> Array:
    return np.where(condition, chosen, otherwise)


@kernel("Pad")
def pad(data: Array, pads: Any, constant_value: Any = None, axes: Any = None, *, mode: Any, value: float = 0) -> Array:
    amounts = ints(pads)
    crop, widths = [slice(None)] * data.ndim, [(0, 0)] * data.ndim
    half = len(amounts) // 2
    for axis, before, after in zip(ints(axes) or range(data.ndim), amounts[:half], amounts[half:], strict=True):
        crop[axis] = slice(max(-before, 0), min(after, 0) or None)
        widths[axis] = max(before, 0), max(after, 0)
    if mode != "constant":
        return np.asarray(np.pad(data[tuple(crop)], widths, mode))
    return np.pad(data[tuple(crop)], widths, constant_values=value if constant_value is None else constant_value)
