"""Activation functions that `onnx.reference` computes slowly, or by the wrong opset's definition."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from fnopt.kernels.table import kernel, widened
from fnopt.model.weights import Array

_BLOCK = 1 << 15
"""So many elements and their temporaries stay in the cache."""

# erf(x) = x * p(x * x) / q(x * x) to float32's precision on [-4, 4]. The coefficients are those that Eigen uses.
_ERF_P = (
    -2.72614225801306e-10,
    2.77068142495902e-08,
    -2.10102402082508e-06,
    -5.69250639462346e-05,
    -7.34990630326855e-04,
    -2.95459980854025e-03,
    -1.60960333262415e-02,
)
_ERF_Q = (
    -1.45660718464996e-05,
    -2.13374055278905e-04,
    -1.68282697438203e-03,
    -7.37332916720468e-03,
    -1.42647390514189e-02,
)


def _in_blocks(function: Callable[[Array], Array], data: Array) -> Array:
    flat = widened(data).reshape(-1)
    result = np.empty(flat.shape, data.dtype)
    for start in range(0, flat.size, _BLOCK):
        result[start : start + _BLOCK] = function(flat[start : start + _BLOCK])
    return result.reshape(data.shape)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def _erf(x: Array) -> Array:
    if x.dtype != np.float32:
        return np.fromiter(map(math.erf, x.tolist()), np.float64, x.size)
    x = x.clip(-4, 4)
    square = x * x
    result = _polynomial(_ERF_P, square)
    result /= _polynomial(_ERF_Q, square)
    result *= x
    if (far := np.flatnonzero(square > 4)).size:  # where 1 - erf matters, and the last bits are all that it has
        result[far] = np.copysign(1 - _tail(np.abs(x[far])), x[far])
    return np.asarray(result)


def _tail(x: Array) -> Array:
    """Compute 1 - erf(x) by Laplace's continued fraction."""
    denominator = x
    for step in range(12, 0, -1):
        denominator = x + step / 2 / denominator
    return np.asarray(np.exp(-x * x) / (math.sqrt(math.pi) * denominator))


@kernel("Erf")
def erf(data: Array) -> Array:
    return _in_blocks(_erf, data)


@kernel("Gelu")
def gelu(data: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return _in_blocks(lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))), data)
    return _in_blocks(lambda x: x * 0.5 * (1 + _erf(x * math.sqrt(0.5))), data)


@kernel("Sigmoid")
def sigmoid(data: Array) -> Array:
    return _in_blocks(lambda x: 1 / (1 + np.exp(-x)), data)


@kernel("Softsign")
def softsign(data: Array) -> Array:
    return _in_blocks(lambda x: x / (1 + np.abs(x)), data)


@kernel("LeakyRelu")
def leaky_relu(data: Array, alpha: float) -> Array:
    if 0 < alpha <= 1:  # no branch on the sign, which a processor cannot predict
        return _in_blocks(lambda x: np.maximum(x, x * alpha), data)
    return _in_blocks(lambda x: np.where(x < 0, x * alpha, x), data)


def _along_axis(function: Callable[[Array, int], Array], data: Array, axis: int, since: int) -> Array:
    """Apply a function along `axis`. Before opset 13, all the axes from `axis` on count as one."""
    if not data.size:
        return data
    rows, axis = (data, axis) if since >= 13 else (data.reshape(math.prod(data.shape[:axis]), -1), 1)
    return function(rows, axis).astype(data.dtype, copy=False).reshape(data.shape)


def softmax(data: Array, axis: int) -> Array:
    data = widened(data)
    result = data - data.max(axis, keepdims=True)
    np.exp(result, out=result)
    result /= result.sum(axis, keepdims=True)
    return np.asarray(result)


def log_softmax(data: Array, axis: int) -> Array:
    shifted = widened(data) - data.max(axis, keepdims=True)
    # The largest term is 1, next to which the others would be rounded away.
    others, largest = np.exp(shifted), shifted.argmax(axis, keepdims=True)
    np.put_along_axis(others, largest, np.take_along_axis(others, largest, axis) - 1, axis)  # a NaN stays one
    shifted -= np.log1p(others.sum(axis, keepdims=True))
    return np.asarray(shifted)


def _hardmax(data: Array, axis: int) -> Array:
    result = np.zeros_like(data)
    np.put_along_axis(result, data.argmax(axis, keepdims=True), 1, axis)
    return result


for _op, _function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}.items():
    kernel(_op, "since")(functools.partial(_along_axis, _function))
