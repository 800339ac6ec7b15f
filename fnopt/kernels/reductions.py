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


KERNELS.update(
    ReduceSum=_reduction(lambda data, **axes: widened(data).sum(**axes)),
    ReduceMean=_reduction(lambda data, **axes: widened(data).mean(**axes)),
    ReduceProd=_reduction(lambda data, **axes: widened(data).prod(**axes)),
    ReduceMax=_reduction(lambda data, **axes: data.max(initial=_extremes(data)[0], **axes)),
    ReduceMin=_reduction(lambda data, **axes: data.min(initial=_extremes(data)[1], **axes)),
)
