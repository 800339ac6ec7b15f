"""The kernels that fnopt has of its own, by operator.

A kernel names its parameters as the specification does, so that it serves both the opsets in which one of them is an
attribute and those in which it is an input.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fnopt.model.weights import Array

Kernel: TypeAlias = Callable[..., list[Array]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}


def kernel(op: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        KERNELS[op] = function
        return function

    return register


def ints(operand: Any) -> tuple[int, ...]:
    """A list of axes or sizes, whether it came as an attribute, as an input or not at all."""
    return () if operand is None else tuple(np.ravel(operand).tolist())
