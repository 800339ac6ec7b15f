"""Normalizations that `onnx.reference` computes slowly, or wrongly at some opsets."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.kernels.table import kernel, widened
from fnopt.model.weights import Array


@kernel("BatchNormalization", "output_count")
def batch_normalization(
    x: Array, *parameters: Array, epsilon: float, momentum: float, output_count: int, **mode: Any
) -> Any:
    """Compute BatchNormalization. Before opset 14, the number of outputs says whether it is training."""
    gain, offset, mean, variance = (widened(p).reshape(p.shape + (1,) * (x.ndim - 1 - p.ndim)) for p in parameters)
    wide, statistics = widened(x), []
    if mode.get("training_mode") or output_count > 1:
        axes = (0, *range(1 + parameters[2].ndim, x.ndim))
        running, batch = (mean, variance), (wide.mean(axes, keepdims=True), wide.var(axes, keepdims=True))
        mean, variance = batch
        statistics = [old * momentum + new * (1 - momentum) for old, new in zip(running, batch, strict=True)]
        statistics += [mean, 1 / np.sqrt(variance + epsilon)]  # what runtimes save for the gradient
    result = wide - mean
    result *= gain / np.sqrt(variance + epsilon)
    result += offset
    like = parameters[2]
    return result.astype(x.dtype, copy=False), *(each.reshape(like.shape).astype(like.dtype) for each in statistics)


@kernel("RMSNormalization")
def rms_normalization(x: Array, gain: Array, *, axis: int, epsilon: float, stash_type: int) -> Array:
    wide = x.astype(float) if stash_type == ir.DataType.DOUBLE else widened(x)
    squares = np.square(wide).mean(tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    return np.asarray(wide / np.sqrt(squares + epsilon) * widened(gain), gain.dtype)


@kernel("LayerNormalization", "output_count")
def layer_normalization(
    x: Array, gain: Array, bias: Array | None = None, *, axis: int, epsilon: float, stash_type: int, output_count: int
) -> tuple[Array, ...]:
    axes = tuple(range(axis % x.ndim, x.ndim))
    wide = widened(x)
    mean = wide.mean(axes, keepdims=True)
    result = wide - mean
    inverse = 1 / np.sqrt(np.square(result).mean(axes, keepdims=True) + epsilon)
    result *= inverse
    result *= widened(gain)
    if bias is not None:
        result += widened(bias)
    statistics = (each.astype(ir.DataType(stash_type).numpy()) for each in (mean, inverse)[: output_count - 1])
    return result.astype(x.dtype, copy=False), *statistics
