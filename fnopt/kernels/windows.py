"""Convolutions and pools, which `onnx.reference` computes an element at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fnopt.kernels.arithmetic import finite_range
from fnopt.kernels.table import ints, kernel, widened
from fnopt.model.weights import Array

_MOST_PATCH_BYTES = 2 << 20
"""A convolution unfolds this much of its input at a time, so that the copy stays in the cache."""


@dataclass
class _Window:
    shape: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: list[tuple[int, int]]

    @classmethod
    def of(cls, shape: Sequence[int], attributes: dict[str, Any]) -> _Window:
        count = len(shape)
        pads = (attributes["auto_pad"] == "NOTSET" and attributes.get("pads")) or (0,) * 2 * count
        strides, dilations = (attributes.get(name) or (1,) * count for name in ("strides", "dilations"))
        return cls(shape, strides, dilations, list(zip(pads[:count], pads[count:], strict=True)))

    @property
    def reaches(self) -> list[int]:
        return [(width - 1) * dilation + 1 for width, dilation in zip(self.shape, self.dilations, strict=True)]

    def fit(self, lengths: Sequence[int], attributes: dict[str, Any], *, is_pool: bool = False) -> list[int]:
        """Settle automatic padding, and return the lengths of the result."""
        result = []
        for axis, (length, reach, stride) in enumerate(zip(lengths, self.reaches, self.strides, strict=True)):
            if attributes["auto_pad"].startswith("SAME"):
                self.pads[axis] = _halves(max((-(-length // stride) - 1) * stride + reach - length, 0), attributes)
            room = length + sum(self.pads[axis]) - reach
            # ONNX Runtime rounds toward zero, and so lets a pool's only window overhang by less than a stride.
            steps = -(-room // stride) if attributes.get("ceil_mode") or (is_pool and room < 0) else room // stride
            # A last window that would start in the padding does not count.
            result.append(steps + (not attributes.get("ceil_mode") or steps * stride < length + self.pads[axis][0]))
        if min(result) < 0:
            raise ValueError(f"a window of {self.reaches} does not fit into {list(lengths)}")
        return result

    def padded(self, data: Array, counts: Sequence[int], fill: Any) -> Array:
        """Pad the data, with extra padding at the end where the last window overhangs."""
        geometry = zip(data.shape[2:], self.pads, counts, self.strides, self.reaches, strict=True)
        widths = [
            (pad[0], max(pad[1], (n - 1) * stride + reach - length - pad[0]))
            for length, pad, n, stride, reach in geometry
        ]
        if not any(map(any, widths)):
            return data
        lengths = data.shape[2:]
        result = np.full(
            (*data.shape[:2], *(n + sum(w) for n, w in zip(lengths, widths, strict=True))), fill, data.dtype
        )
        _part(result, (slice(before, before + n) for n, (before, _) in zip(lengths, widths, strict=True)))[...] = data
        return result

    def taps(self, data: Array, counts: Sequence[int]) -> Iterator[Array]:
        """For each position in the window, yield the view of `data` that it slides over."""
        for place in itertools.product(*map(range, self.shape)):
            steps = zip(place, self.dilations, counts, self.strides, strict=True)
            yield _part(data, (slice(i * gap, i * gap + n * stride, stride) for i, gap, n, stride in steps))


def _part(data: Array, last_axes: Iterable[slice]) -> Array:
    spans = tuple(last_axes)
    return data[(slice(None),) * (data.ndim - len(spans)) + spans]


def _halves(total: int, attributes: dict[str, Any]) -> tuple[int, int]:
    smaller = total // 2
    return (smaller, total - smaller) if attributes["auto_pad"] == "SAME_UPPER" else (total - smaller, smaller)


def _with_bias(result: Array, bias: Array | None, dtype: np.dtype[Any]) -> Array:
    if bias is not None:
        result += widened(bias).reshape(-1, *(1,) * (result.ndim - 2))
    return result.astype(dtype, copy=False)


@kernel("Conv")
def conv(x: Array, weights: Array, bias: Array | None = None, *, group: int, **attributes: Any) -> Array:
    window = _Window.of(weights.shape[2:], attributes)
    counts, (batch, channels) = window.fit(x.shape[2:], attributes), x.shape[:2]
    if channels != weights.shape[1] * group:
        raise ValueError(f"the input has {channels} channels, and the weights are for {weights.shape[1] * group}")
    data = window.padded(widened(x), counts, 0)
    result = np.zeros((batch, len(weights), *counts), data.dtype)
    if not result.size or not weights.size:
        return _with_bias(result, bias, x.dtype)
    matrix = widened(weights).reshape(group, len(weights) // group, -1)
    if matrix.shape[1] == 1 == weights.shape[1]:  # each channel on its own, where a product would be all overhead
        for tap, factors in zip(window.taps(data, counts), matrix[:, 0].T, strict=True):
            result += tap * factors.reshape(-1, *(1,) * len(counts))
        return _with_bias(result, bias, x.dtype)
    spatial = data.strides[2:]
    steps = (*np.multiply(spatial, window.dilations), *np.multiply(spatial, window.strides))
    patches = np.lib.stride_tricks.as_strided(
        data, (batch, channels, *window.shape, *counts), (*data.strides[:2], *steps)
    )
    row, columns = math.prod(counts[1:]), result.reshape(batch, group, matrix.shape[1], -1)
    rows = max(_MOST_PATCH_BYTES // (group * matrix.shape[2] * data.itemsize), 512) // row + 1
    for image, top in itertools.product(range(batch), range(0, counts[0], rows)):
        band = _part(patches[image], (slice(top, top + rows), *(slice(None) for _ in counts[1:])))
        band = band.reshape(group, matrix.shape[2], -1)
        np.matmul(matrix, np.ascontiguousarray(band), out=columns[image, ..., top * row : (top + rows) * row])
    return _with_bias(result, bias, x.dtype)


@kernel("ConvTranspose")
def conv_transpose(x: Array, weights: Array, bias: Array | None = None, *, group: int, **attributes: Any) -> Array:
    window, lengths, channels = _Window.of(weights.shape[2:], attributes), x.shape[2:], weights.shape[1] * group
    extra = attributes.get("output_padding") or (0,) * len(lengths)
    full = [(n - 1) * s + r + e for n, s, r, e in zip(lengths, window.strides, window.reaches, extra, strict=True)]
    wanted = attributes.get("output_shape", ())[-len(lengths) :]
    if wanted or attributes["auto_pad"].startswith("SAME"):
        wanted = wanted or np.multiply(lengths, window.strides).tolist()
        window.pads = [_halves(n - w, attributes) if n > w else (0, n - w) for n, w in zip(full, wanted, strict=True)]
    matrix = widened(weights).reshape(group, len(weights) // group, math.prod(weights.shape[1:])).transpose(0, 2, 1)
    spread = matrix @ widened(x).reshape(len(x), group, matrix.shape[2], math.prod(lengths))
    spread = spread.reshape(len(x), channels, math.prod(window.shape), *lengths)
    result = np.zeros(
        (len(x), channels, *(n - min(after, 0) for n, (_, after) in zip(full, window.pads, strict=True))), spread.dtype
    )
    for index, tap in enumerate(window.taps(result, lengths)):
        tap += spread[:, :, index]
    kept = (slice(before, n - after) for n, (before, after) in zip(full, window.pads, strict=True))
    return _with_bias(_part(result, kept), bias, x.dtype)


@kernel("Col2Im")
def fold(columns: Array, image_shape: Array, block_shape: Array, **attributes: Any) -> Array:
    attributes["auto_pad"], lengths = "NOTSET", ints(image_shape)
    window = _Window.of(ints(block_shape), attributes)
    counts, size = window.fit(lengths, attributes), math.prod(window.shape)
    blocks = widened(columns).reshape(len(columns), columns.shape[1] // size, size, *counts)
    result = window.padded(np.zeros((*blocks.shape[:2], *lengths), blocks.dtype), counts, 0)
    for index, tap in enumerate(window.taps(result, counts)):
        tap += blocks[:, :, index]
    kept = (slice(before, before + n) for n, (before, _) in zip(lengths, window.pads, strict=True))
    return _part(result, kept).astype(columns.dtype, copy=False)


def _pool_window(x: Array, attributes: dict[str, Any]) -> tuple[_Window, list[int]]:
    window = _Window.of(attributes["kernel_shape"], attributes)
    return window, window.fit(x.shape[2:], attributes, is_pool=True)


@kernel("MaxPool", "output_count")
def max_pool(x: Array, output_count: int, storage_order: int = 0, **attributes: Any) -> Any:
    window, counts = _pool_window(x, attributes)
    data = window.padded(x, counts, finite_range(x.dtype)[0] if x.dtype.kind in "iu" else -np.inf)
    largest = functools.reduce(np.maximum, window.taps(data, counts))
    if output_count == 1:
        return largest
    places = np.arange(x.size, dtype=np.int64).reshape(x.shape)
    if storage_order:  # within each channel, the first axis counts fastest
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    indices, padded = np.full(largest.shape, -1, np.int64), window.padded(places, counts, -1)
    for tap, place in zip(window.taps(data, counts), window.taps(padded, counts), strict=True):
        np.copyto(indices, place, where=(indices < 0) & ((tap == largest) | (tap != tap)))
    return largest, indices


@kernel("LpPool")
def lp_pool(x: Array, p: float, **attributes: Any) -> Array:
    window, counts = _pool_window(x, attributes)
    powers = window.padded(np.abs(widened(x)) ** p, counts, 0)
    return np.asarray(functools.reduce(np.add, window.taps(powers, counts)) ** (1 / p), x.dtype)


@kernel("AveragePool", "since")
def average_pool(x: Array, since: int, count_include_pad: int = 0, **attributes: Any) -> Array:
    window, counts = _pool_window(x, attributes)
    data = window.padded(widened(x), counts, 0)
    counted = np.zeros(data.shape[2:], data.dtype)
    spans = zip(x.shape[2:], window.pads, strict=True)
    counted[*(slice(0, n + sum(pad)) if count_include_pad else slice(pad[0], pad[0] + n) for n, pad in spans)] = 1
    if count_include_pad and since < 19 and not attributes.get("ceil_mode"):
        counted[...] = 1  # in these versions ONNX Runtime also counts where a lone window overhangs the padding
    total, count = (functools.reduce(np.add, window.taps(each, counts)) for each in (data, counted))
    return np.asarray(total / count, x.dtype)
