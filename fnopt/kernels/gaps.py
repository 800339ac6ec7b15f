"""Operators that `onnx.reference` lacks, altogether or at their first opsets."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.kernels.reference import reference_kernel
from fnopt.kernels.signature import signature
from fnopt.kernels.table import Kernel, kernel
from fnopt.model.weights import Array

_STAND_INS = {
    "DequantizeLinear": ("DequantizeLinear", 19),
    "Gemm": ("Gemm", 7),
    "QuantizeLinear": ("QuantizeLinear", 19),
    "RNN": ("RNN", 7),
    "Scatter": ("ScatterElements", 11),
}
"""A later version that means the same."""


@functools.lru_cache(maxsize=256)
def _later(op: str, opset: int, attributes: tuple[tuple[str, Any], ...], output_count: int = 1) -> Kernel:
    known = signature(op, opset)
    assert known is not None
    return reference_kernel(op, opset, {k: v for k, v in attributes if k in known.attributes}, output_count)


def _stand_in(op: str, first: int, *inputs: Any, since: int, output_count: int, **attributes: Any) -> tuple[Any, ...]:
    return tuple(_later(op, max(since, first), tuple(attributes.items()), output_count)(*inputs))


for _op, _successor in _STAND_INS.items():
    kernel(_op, "since", "output_count")(functools.partial(_stand_in, *_successor))


@kernel("Upsample")
def upsample(x: Array, scales: Any = None, *, mode: str, height_scale: float = 1, width_scale: float = 1) -> Any:
    """It rounds down where it enlarges, and up where it shrinks."""
    factors = np.asarray((1, 1, height_scale, width_scale) if scales is None else scales, np.float32)
    for rounding, part in (("floor", np.maximum(factors, 1)), ("ceil", np.minimum(factors, 1))):
        if (part != 1).any():
            settings = ("mode", mode.removeprefix("bi")), ("coordinate_transformation_mode", "asymmetric")
            (x,) = _later("Resize", 13, (*settings, ("nearest_mode", rounding)))(x, None, part)
    return x


@kernel("Resize", "since")
def resize(*inputs: Any, since: int, **attributes: Any) -> Any:
    if since == 10:
        return upsample(*inputs, **attributes)
    given = (None if place and value is not None and not value.size else value for place, value in enumerate(inputs))
    return tuple(_later("Resize", since, tuple(attributes.items()))(*given))


@kernel("Dropout", "since", "state")
def dropout(
    x: Array, ratio: Any = None, training_mode: Any = None, *, since: int, state: dict[str, Any], **attributes: Any
) -> tuple[Array, Array]:
    """The first run draws what `onnx.reference` draws at every run. Later ones go on from there."""
    if not training_mode:
        return x, np.broadcast_to(np.ones((), bool if since >= 10 else x.dtype), x.shape)
    seed, share = attributes.get("seed"), 0.5 if ratio is None else ratio.item()
    if "generator" not in state:
        state["generator"] = np.random.RandomState(None if seed is None else seed % 2**32)
    kept = np.asarray(state["generator"].uniform(size=x.shape) >= share)
    return np.asarray(x * kept / (1 - share), x.dtype), kept


@kernel("Multinomial")
def multinomial(x: Array, dtype: int, sample_size: int, seed: float | None = None) -> Array:
    """The largest of the log-probabilities plus Gumbel noise is a draw from them."""
    rng = np.random.default_rng(None if seed is None else np.float32(seed).view(np.uint32))
    noise = rng.gumbel(size=(len(x), sample_size, x.shape[1]))
    return np.asarray((x[:, None] + noise).argmax(-1), ir.DataType(dtype).numpy())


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
