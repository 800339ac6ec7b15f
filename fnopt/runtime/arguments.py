"""Checking one argument of a run against its declared type."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from fnopt.errors import InputError
from fnopt.runtime.values import read_only


def checked_argument(name: str, value: Any, declared: bytes) -> Any:
    """Return a read-only `value`, or raise InputError if it does not fit `declared`, a serialized TypeProto."""
    if type(value) is np.ndarray and _takes_as_it_is(name, declared, value.dtype, value.shape):
        return read_only(value)
    return _checked(name, value, onnx.TypeProto.FromString(declared))


@functools.lru_cache(maxsize=4096)
def _takes_as_it_is(name: str, declared: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    sample = np.broadcast_to(np.zeros((), dtype), shape)
    return bool(_checked(name, sample, onnx.TypeProto.FromString(declared)).dtype == dtype)


def type_name(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({ir.DataType(proto.tensor_type.elem_type).name.lower()})"
        case "sequence_type":
            return f"seq({type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({ir.DataType(proto.map_type.key_type).name.lower()},{type_name(proto.map_type.value_type)})"
    return "unknown"


def _checked(name: str, value: Any, wanted: onnx.TypeProto, *, has_shape: bool = True) -> Any:
    match wanted.WhichOneof("value"):
        case "tensor_type":
            return _checked_tensor(name, value, wanted.tensor_type, has_shape)
        case "optional_type":
            return None if value is None else _checked(name, value, wanted.optional_type.elem_type)
        case "sequence_type" if isinstance(value, list | tuple):
            return [_checked(name, item, wanted.sequence_type.elem_type, has_shape=False) for item in value]
        case "map_type" if isinstance(value, Mapping):
            return value
        case "sequence_type" | "map_type":
            raise InputError(f"the input {name!r} must be a {type_name(wanted)}, not a {type(value).__name__}")
    return read_only(value)


def _checked_tensor(name: str, value: Any, wanted: onnx.TypeProto.Tensor, has_shape: bool) -> Any:
    dtype = ir.DataType(wanted.elem_type).numpy()
    try:
        # Python's own numbers and lists have no type to disagree with, as long as nothing is lost.
        array = np.asarray(value)
        if array.dtype == f"V{dtype.itemsize}":  # how an .npz file gives back the types that NumPy lacks
            array = array.view(dtype)
        elif not hasattr(value, "dtype") and (array.dtype.kind == "i" or not array.size):
            array = np.array(value, dtype)  # which refuses an integer that does not fit
        elif array.dtype.kind == "U" or not hasattr(value, "dtype"):
            array = array.astype(dtype, casting="same_kind")
    except (TypeError, ValueError, OverflowError):
        array = np.empty(0, "V1")
    if array.dtype != dtype:
        raise InputError(f"the input {name!r} must be {dtype}, not {getattr(value, 'dtype', type(value).__name__)}")
    if has_shape and wanted.HasField("shape"):
        dims = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
            for d in wanted.shape.dim
        ]
        if len(dims) != array.ndim or any(
            isinstance(d, int) and d != n for d, n in zip(dims, array.shape, strict=True)
        ):
            raise InputError(f"the input {name!r} must have the shape {dims}, not {list(array.shape)}")
    return read_only(array)
