"""Noise of rounding's size. Carried through a run, it shows how far rounding alone can move a model's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fnopt.graph.operators import VIEWS
from fnopt.model.weights import Array
from fnopt.runtime.ort.optimizer import LOSE_SMALL_RESULTS, SIGMOID_OFFSET
from fnopt.verify.tolerance import is_inexact

EXACT_OPS = {
    *VIEWS,
    *("Identity", "Transpose", "Slice", "Split", "Concat", "Gather", "Expand", "Tile", "Pad", "Where"),
    *("Neg", "Abs", "Relu", "Max", "Min", "MaxPool", "ReduceMax", "ReduceMin", "ConstantOfShape", "Trilu"),
    *("GatherND", "GatherElements", "ScatterND", "DepthToSpace", "SpaceToDepth", "TopK"),
}
"""Operators that only move or choose elements, and so do not round."""
_SATURATING = ("Erf", "Tanh", "Sigmoid", "Softmax")
"""A result of exactly 1 from these has been rounded, unlike most whole numbers."""
_MAY_UNDERFLOW = ("Mul", "Pow", "Div", "ReduceSumSquare", "ReduceL2")
_POOL_SIZE = 1 << 16


class Noise:
    """Changes the last bits of floats, in the same way each time for one `draw`."""

    def __init__(self, draw: int = 0) -> None:
        """An odd draw negates the one before, so that one of the two takes a value across a nearby threshold."""
        self._rng = np.random.default_rng(draw // 2)
        # Drawing anew for each tensor would take most of a run's time.
        pool = self._rng.uniform(0.5, 1, _POOL_SIZE) * self._rng.choice([-1, 1], _POOL_SIZE)
        self._pool = (pool * (-1) ** draw).astype(np.float32)
        self._last_places = 4 << min(draw // 2, 2)

    def added(self, value: Any, op: str = "") -> Any:
        """Return `value`, a result of the operator `op`, with its last bits changed."""
        if not (isinstance(value, np.ndarray) and is_inexact(value.dtype) and value.dtype.itemsize > 1):
            return value
        if op in EXACT_OPS or value.dtype.kind == "c":
            return value
        pattern, flat = self._pool[self._rng.integers(_POOL_SIZE // 2) :], value.reshape(-1)
        result = np.empty_like(flat)
        for start in range(0, flat.size, pattern.size):  # Block by block, the temporaries stay in the CPU's cache.
            block = flat[start : start + pattern.size]
            result[start : start + block.size] = self._changed(block, pattern[: block.size], op)
        return result.reshape(value.shape)

    def _changed(self, block: Array, pattern: Array, op: str) -> Array:
        limits = ml_dtypes.finfo(block.dtype)  # type: ignore[no-untyped-call]
        if block.dtype.itemsize > 2:
            change = (
                pattern
                * (float(limits.eps) * self._last_places)
                * (block + SIGMOID_OFFSET if op in LOSE_SMALL_RESULTS else block)
            )
        else:
            steps = np.abs(block).astype(np.float32) * float(limits.eps)
            change = pattern * np.maximum(steps, float(limits.smallest_subnormal))
        changed: Array = (block + change).astype(block.dtype, copy=False)
        if op not in LOSE_SMALL_RESULTS:  # Whole numbers, masks and the like are exact however they are computed.
            np.copyto(changed, block, where=block == (0 if op in _SATURATING else np.rint(block)))
        return changed


def leaves_the_range(op: str, arguments: Sequence[Any], result: Any) -> bool:
    """Tell whether an operation has overflowed, or has lost a number that was not zero."""
    if not (isinstance(result, np.ndarray) and is_inexact(result.dtype)) or op in EXACT_OPS:
        return False
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray) and argument.dtype != object]
    if np.isinf(result).any():
        return all(np.isfinite(array).all() for array in arrays) and (op != "Div" or bool(arrays[1].all()))
    if op not in _MAY_UNDERFLOW or not (zeros := np.count_nonzero(result == 0)):
        return False
    zeros_given = sum(np.count_nonzero(array == 0) * result.size / max(array.size, 1) for array in arrays)
    return bool(zeros > zeros_given)
