"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from fnopt.kernels.table import kernel, widened
from fnopt.model.weights import Array

_LONGEST_EXACT_SUM = 2**24 // 255**2
"""So many products of 8-bit differences add up exactly in float32."""


@kernel("MatMul")
def matmul(left: Array, right: Array) -> Array:
    a, b = widened(left), widened(right)
    if a.ndim > 2 and b.ndim == 2:  # one large product is faster than one for each batch
        result = (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    else:
        result = a @ b
    return np.asarray(result, left.dtype)


@kernel("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None) -> Array:
    """Multiply integers as float products that are short enough to be exact, since NumPy's integer product is slow."""
    left, right = a.astype(np.float32), b.astype(np.float32)
    if a_zero_point is not None:
        left -= a_zero_point.reshape(-1, 1) if a_zero_point.ndim == 1 < a.ndim else a_zero_point
    if b_zero_point is not None and b_zero_point.any():
        right -= b_zero_point
    total: Array = np.zeros((), np.int32)
    for start in range(0, max(a.shape[-1], 1), _LONGEST_EXACT_SUM):
        part = slice(start, start + _LONGEST_EXACT_SUM)
        total = total + matmul(left[..., part], right[..., part, :] if b.ndim > 1 else right[part]).astype(np.int32)
    return total
