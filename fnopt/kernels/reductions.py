"""Kernels that reduce along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fnopt.kernels.arithmetic import finite_range
from fnopt.kernels.table import KERNELS, ints, widened
from fnopt.model.weights import Array


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Array]:
    def run(data: Array, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Array:
        chosen = ints(axes) or (() if noop_with_empty_axes else None)
        return np.asarray(reduce(data, axis=chosen, keepdims=bool(keepdims))).astype(data.dtype, copy=False)

    return run


def _extremes(data: Array) -> tuple[Any, Any]:
    if data.dtype.kind == "b":
        return False, True
    return finite_range(data.dtype) if data.dtype.kind in "iu" else (-np.inf, np.inf)


def _log_sum_exp(data: Array, axis: Any, keepdims: bool) -> Any:
    wide = data.astype(float) if data.dtype.kind in "iu" else widened(data)
    largest = wide.max(axis, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(largest), largest, 0)
    result = np.log(np.exp(wide - shift).sum(axis, keepdims=True)) + shift
    return result if keepdims else result.squeeze(axis)


def _globally(reduce: Callable[..., Any]) -> Callable[..., Array]:
    return lambda x, **p: np.asarray(reduce(widened(x), tuple(range(2, x.ndim)), keepdims=True, **p), x.dtype)


KERNELS.update(
    GlobalAveragePool=_globally(np.mean),
    GlobalMaxPool=_globally(np.max),
    GlobalLpPool=_globally(lambda x, axes, keepdims, p: (np.abs(x) ** p).sum(axes, keepdims=keepdims) ** (1 / p)),
    ReduceL1=_reduction(lambda data, **axes: np.abs(widened(data)).sum(**axes)),
    ReduceL2=_reduction(lambda data, **axes: np.sqrt(np.square(widened(data)).sum(**axes))),
    ReduceLogSum=_reduction(lambda data, **axes: np.log(widened(data).sum(**axes))),
    ReduceLogSumExp=_reduction(_log_sum_exp),
    ReduceSumSquare=_reduction(lambda data, **axes: np.square(widened(data)).sum(**axes)),
    ReduceSum=_reduction(lambda data, **axes: widened(data).sum(**axes)),
    ReduceMean=_reduction(lambda data, **axes: widened(data).mean(**axes)),
    ReduceProd=_reduction(lambda data, **axes: widened(data).prod(**axes)),
    ReduceMax=_reduction(lambda data, **axes: data.max(initial=_extremes(data)[0], **axes)),
    ReduceMin=_reduction(lambda data, **axes: data.min(initial=_extremes(data)[1], **axes)),
)
