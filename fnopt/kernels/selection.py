"""Kernels that pick or mark elements by their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from fnopt.kernels.table import ints, kernel
from fnopt.model.weights import Array


@kernel("TopK")
def top_k(x: Array, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Compute TopK. The first of equal elements wins, and the result is always sorted, which `sorted=0` allows."""
    (count,), length = ints(k), x.shape[axis]
    if not 0 <= count <= length:
        raise ValueError(f"it cannot take {count} of {length} elements")
    if largest:
        order = length - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    indices = order.take(np.arange(count), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


@kernel("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, axis: int) -> Array:
    count, places = int(depth.item()), indices.astype(np.int64)
    is_hot = np.where(places < 0, places + count, places)[..., None] == np.arange(count)
    return np.asarray(values[np.moveaxis(is_hot, -1, axis).astype(np.uint8)])


@kernel("Unique")
def unique(x: Array, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    data = x.ravel() if axis is None else x
    comparable = data.astype(str) if x.dtype == object else data
    _, first, inverse, counts = np.unique(comparable, True, True, True, axis)
    order = np.arange(len(first)) if sorted else first.argsort()
    places = first[order], order.argsort()[inverse.ravel()], counts[order]
    return data.take(first[order], axis), *(each.astype(np.int64) for each in places)
