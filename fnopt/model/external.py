"""Which tensors may be kept outside a model's proto, as external data."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from fnopt.model.weights import LARGE, byte_size


def belongs_outside(dtype: ir.DataType, dims: Sequence[int]) -> bool:
    """Whether a tensor should be external data. Shape inference reads lists of sizes, and fails on external ones."""
    is_list_of_sizes = dtype == ir.DataType.INT64 and len(dims) == 1
    return byte_size(dtype, dims) >= (64 * LARGE if is_list_of_sizes else LARGE)
