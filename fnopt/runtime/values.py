"""Run-time values: arrays, lists for sequences, dicts for maps, and None for an empty optional."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fnopt.errors import UsageError
from fnopt.model.weights import Array, byte_size


def read_only(value: Any) -> Any:
    """Return a read-only view of an array, or of each array in a list."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return [read_only(item) for item in value] if isinstance(value, list) else value


def owned(value: Any) -> Any:
    """Return a result that the caller may change. A read-only or strided array, such as a weight, is copied."""
    if isinstance(value, np.ndarray):
        return np.require(value, requirements=["C", "W"])
    return [owned(item) for item in value] if isinstance(value, list) else value


def constant_array(tensor: ir.TensorProtocol) -> Array:
    """Return a tensor's data as a read-only array, with strings decoded from bytes."""
    array = tensor.numpy()
    if tensor.dtype == ir.DataType.STRING:
        array = np.array([item.decode() for item in array.flat], object).reshape(array.shape)
    return np.asarray(read_only(array))


def shape_size_bytes(dtype: Any, shape: Iterable[int] | None = None) -> int:
    """Return the bytes that a tensor takes in ONNX's layout, where types of under eight bits are packed.

    Give an ONNX or NumPy type and a shape, or one TypeProto, ValueInfoProto, `onnx_ir.Value` or TensorSpec.
    """
    if shape is None:
        typed = ir.from_proto(dtype) if isinstance(dtype, onnx.TypeProto | onnx.ValueInfoProto) else dtype
        dtype, shape = getattr(getattr(typed, "type", typed), "dtype", None), getattr(typed, "shape", None)
    dims = None if shape is None else list(shape)
    if dims is None or not all(isinstance(dim, int | np.integer) and dim >= 0 for dim in dims):
        raise UsageError(f"the shape {dims} has no fixed size")
    try:
        return byte_size(
            ir.DataType(dtype) if isinstance(dtype, int) else ir.DataType.from_numpy(np.dtype(dtype)),
            list(map(int, dims)),
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"the type {dtype!r} has no fixed size") from error
