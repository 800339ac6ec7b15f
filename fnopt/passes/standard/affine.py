"""Helpers for folding a scale and a shift per channel into a layer's weights and bias."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import static, with_rank
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import FLOATS
from fnopt.model.weights import Array, borrow_array
from fnopt.rewrite.matching import with_constant
from fnopt.rewrite.rewriter import Rewriter

_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def per_channel(constant: Value, rank: int, axis: int, channels: int) -> Array | None:
    """Return a constant as a vector, if it varies only along `axis` when broadcast to `rank`, or else None."""
    dims = static(constant.shape)
    if constant.tensor is None or dims is None or len(dims) > rank:
        return None
    if any(dim != 1 and (place != axis or dim != channels) for place, dim in enumerate(with_rank(dims, rank))):
        return None
    return np.broadcast_to(constant.array().astype(np.float64).reshape(-1), channels)


def affine_input(node: Node) -> Value | None:
    """Return `x` if `node` computes `x * scale + shift` for some constants, or else None."""
    if node.output.dtype not in FLOATS:
        return None
    if node.op == "BatchNormalization":
        is_inference = len(node.outputs) == 1 and not node.attrs.get("training_mode") and node.attrs.get("spatial", 1)
        return node.inputs[0] if is_inference and all(v.tensor is not None for v in node.inputs[1:]) else None
    if node.op == "Sub" and node.inputs[0].tensor is not None:
        return node.inputs[1]
    pair = with_constant(node)
    return pair and pair[0]


def affine_terms(node: Node, source: Value, axis: int) -> tuple[Array, Array] | None:
    """Return the scale and the shift that `node` applies to `source`, if each is one number per channel."""
    if source.shape is None or not isinstance(channels := source.shape[axis], int) or not channels:
        return None
    with np.errstate(all="ignore"):
        if node.op == "BatchNormalization":
            if axis != 1 or any(value.shape != (channels,) for value in node.inputs[1:]):
                return None
            gain, offset, mean, variance = (value.array().astype(np.float64) for value in node.inputs[1:])
            scale = gain / np.sqrt(variance + node.attrs["epsilon"])
            terms = scale, offset - mean * scale
        else:
            is_first = node.inputs[0] is source
            vector = per_channel(node.inputs[int(is_first)], len(source.shape), axis, channels)
            if vector is None:
                return None
            ones, zeros = np.ones(channels), np.zeros(channels)
            difference = (ones, -vector) if is_first else (-ones, vector)
            by_op = {"Add": (ones, vector), "Sub": difference, "Mul": (vector, zeros), "Div": (1 / vector, zeros)}
            terms = by_op[node.op]
    return terms if np.isfinite(terms).all() else None


def finite_constant(rewriter: Rewriter, array: Array, dtype: ir.DataType | None) -> Value | None:
    assert dtype is not None
    with np.errstate(all="ignore"):
        narrowed = np.asarray(array).astype(dtype.numpy())
    return rewriter.constants.of_array(narrowed) if np.isfinite(narrowed).all() else None


def scaled_weights(rewriter: Rewriter, weights: Value, spread: Callable[[tuple[int, ...]], Array]) -> Value | None:
    """Multiply `weights` by the factors that `spread` gives for their shape. Return None if they would overflow."""
    dims, dtype = static(weights.shape), weights.dtype
    if weights.tensor is None or dims is None or dtype not in FLOATS or dtype is None or 0 in dims:
        return None
    factors = spread(dims)
    if (factors == 1).all():
        return weights
    working = np.float64 if dtype == ir.DataType.DOUBLE else np.float32
    magnitudes, limits = np.abs(factors[factors != 0]), np.finfo(working)
    if not ((limits.tiny <= magnitudes) & (magnitudes <= limits.max)).all():
        return None
    factors = factors.astype(working)

    def compute(array: Array) -> Array:
        return np.asarray(array.astype(working, copy=False) * factors)

    if dtype in _HALF_TYPES:
        if not _survives_rounding(compute(weights.array()), dtype):
            return None
    elif (most := float(np.abs(factors).max())) > 1:  # only then is there any need to read the weights now
        array = borrow_array(weights.tensor)
        if not max(float(array.max()), -float(array.min())) * most < dtype.max:
            return None
    return rewriter.constants.computed(compute, [weights], dtype, dims)


def _survives_rounding(exact: Array, dtype: ir.DataType) -> bool:
    """Tell whether the weights can be rounded to 16 bits without overflowing or losing their digits."""
    with np.errstate(all="ignore"):
        error = np.abs(exact.astype(dtype.numpy()).astype(np.float32) - exact)
    # For each channel. A matrix may have those on either axis.
    sums = [(0,), (1,)] if exact.ndim == 2 else [tuple(range(1, exact.ndim))]
    return all((error.sum(axes) <= np.abs(exact).sum(axes) * float(dtype.eps)).all() for axes in sums)


def bias_of(layer: Node) -> Array | None:
    """Return a layer's bias as an array, which is zero if it has none. Return None if the bias is not a constant."""
    bias = layer.input(2)
    if bias is ABSENT:
        return np.zeros(())
    return None if bias.tensor is None else bias.array().astype(np.float64) * layer.attrs.get("beta", 1)
