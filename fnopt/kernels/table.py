"""The table of fnopt's own kernels, by operator.

A kernel names its parameters as the specification does, so that it serves both the opsets in which one of them is an
attribute and those in which it is an input. It returns an array, or a tuple of outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fnopt.model.weights import Array

Kernel: TypeAlias = Callable[..., Sequence[Any]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}
EXTRAS: dict[str, tuple[str, ...]] = {}


def kernel(op: str, *extras: str) -> Callable[[_Function], _Function]:
    """Register a kernel. `extras` may ask for "since" (the operator's version), "output_count" and "state"."""

    def register(function: _Function) -> _Function:
        KERNELS[op], EXTRAS[op] = function, extras
        return function

    return register


def ints(operand: Any) -> tuple[int, ...]:
    """Return axes or sizes as Python integers, whether they came as an attribute, as an input or not at all."""
    return () if operand is None else tuple(np.ravel(operand).tolist())


def widened(data: Array) -> Array:
    """Convert 16-bit floats to float32, as their sums lose most digits and NumPy is slow at them."""
    return data.astype(np.float32) if data.dtype.itemsize < 4 and data.dtype.kind not in "iub" else data
