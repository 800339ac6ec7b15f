"""Kernels that compute element by element."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.kernels.reference import reference_kernel
from fnopt.kernels.table import KERNELS, kernel
from fnopt.kernels.text import from_text, to_text
from fnopt.model.weights import Array

_NEWEST_CAST = 28

KERNELS.update(
    Abs=np.abs,
    Add=np.add,
    And=np.logical_and,
    Ceil=np.ceil,
    Cos=np.cos,
    Equal=np.equal,
    Exp=np.exp,
    Floor=np.floor,
    Greater=np.greater,
    GreaterOrEqual=np.greater_equal,
    IsNaN=np.isnan,
    Less=np.less,
    LessOrEqual=np.less_equal,
    Log=np.log,
    Max=lambda *inputs: functools.reduce(np.maximum, inputs),
    Min=lambda *inputs: functools.reduce(np.minimum, inputs),
    Mul=np.multiply,
    Neg=np.negative,
    Not=np.logical_not,
    Or=np.logical_or,
    Reciprocal=np.reciprocal,
    Round=np.rint,
    Sign=np.sign,
    Sin=np.sin,
    Sqrt=np.sqrt,
    Sub=np.subtract,
    Sum=lambda *inputs: functools.reduce(np.add, inputs),
    Tanh=np.tanh,
    Xor=np.logical_xor,
)


@kernel("Div")
def divide(dividend: Array, divisor: Array) -> Any:
    if dividend.dtype.kind in "iu":  # rounds toward zero
        return (dividend - np.fmod(dividend, divisor)) // divisor
    return dividend / divisor


@kernel("Mod")
def modulo(dividend: Array, divisor: Array, fmod: int) -> Any:
    return np.fmod(dividend, divisor) if fmod else np.mod(dividend, divisor)


@kernel("Pow")
def power(base: Array, exponent: Array) -> Any:
    if exponent.size == 1 and exponent.ndim <= base.ndim and (times := exponent.item()) in (2, 3):
        return base * base if times == 2 else base * base * base  # many times faster than the general function
    return np.power(base, exponent).astype(base.dtype, copy=False)


@kernel("Relu")
def relu(data: Array) -> Array:
    zero = np.zeros((), data.dtype)
    return np.asarray(np.maximum(zero, data))


@kernel("Clip")
def clip(data: Array, min: Any = None, max: Any = None) -> Array:
    lowest, highest = finite_range(data.dtype)
    low, high = (
        np.asarray(lowest if min is None else min, data.dtype),
        np.asarray(highest if max is None else max, data.dtype),
    )
    raised = np.where(data < low, low, data)
    return np.where(raised > high, high, raised).reshape(data.shape)


@kernel("Cast")
def cast(data: Array, to: int | str, **rounding: Any) -> Array:
    to = ir.DataType[to] if isinstance(to, str) else ir.DataType(to)  # the first opset has the type's name
    target = to.numpy()
    if to == ir.DataType.STRING:
        return data if data.dtype == object else to_text(data)
    if data.dtype == object:
        data = from_text(data, target)
    if is_native(data.dtype) and is_native(target):
        return data.astype(target, copy=False)
    return np.asarray(reference_kernel("Cast", _NEWEST_CAST, {"to": int(to), **rounding}, 1)(data)[0])


@kernel("CastLike")
def cast_like(data: Array, like: Array, **rounding: Any) -> Array:
    return cast(data, ir.DataType.from_numpy(like.dtype), **rounding)


@kernel("Range")
def range_(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    count = len(range(first, last, step)) if isinstance(first, int) else max(math.ceil((last - first) / step), 0)
    return np.asarray(first + step * np.arange(count), start.dtype)


@kernel("DynamicQuantizeLinear")
def quantize_dynamically(x: Array) -> tuple[Array, ...]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255 if high > low else np.float32(1)
    zero = np.rint(-low / scale).clip(0, 255)
    steps = (np.rint(x / scale) + zero).clip(0, 255)
    return np.asarray(steps, np.uint8), np.asarray(scale), np.asarray(zero, np.uint8)


def broadcast_by_axis(function: Any, a: Array, b: Array, broadcast: int = 0, axis: int | None = None) -> Any:
    """Line the second operand up with the given axis of the first, as the opsets before 7 allow."""
    return function(a, b if axis is None else b.reshape(b.shape + (1,) * (a.ndim - b.ndim - axis % a.ndim)))


def is_native(dtype: np.dtype[Any]) -> bool:
    """Whether NumPy itself has this numeric type, rather than ml_dtypes."""
    return dtype.isbuiltin == 1 and dtype.kind in "biuf"


def finite_range(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """Return a type's lowest and highest finite value, which stand in for the bounds that a Clip leaves out."""
    kind = ir.DataType.from_numpy(dtype)
    return kind.min, kind.max
