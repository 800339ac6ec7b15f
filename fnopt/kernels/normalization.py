"""Normalizations that `onnx.reference` computes slowly, or wrongly at some opsets."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.kernels.reference import reference_kernel
from fnopt.kernels.table import kernel, widened
from fnopt.model.weights import Array

_FIRST_WITH_TRAINING_MODE = 15


@kernel("BatchNormalization", "output_count")
def batch_normalization(
    x: Array, *parameters: Array, epsilon: float, momentum: float, output_count: int, **mode: Any
) -> Any:
    """Before opset 14, it is the number of outputs that says whether it is training."""
    if mode.get("training_mode") or output_count > 1:
        attributes = {"epsilon": epsilon, "momentum": momentum, "training_mode": 1}
        axes = (0, *range(2, x.ndim))
        results = reference_kernel("BatchNormalization", _FIRST_WITH_TRAINING_MODE, attributes, 3)(x, *parameters)
        return (*results, x.mean(axes), x.var(axes))[:output_count]
    gain, offset, mean, variance = (widened(p).reshape(p.shape + (1,) * (x.ndim - 1 - p.ndim)) for p in parameters)
    result = widened(x) - mean
    result *= gain / np.sqrt(variance + epsilon)
    result += offset
    return result.astype(x.dtype, copy=False)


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
