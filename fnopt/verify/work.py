"""Counting the work of a run. Probes are chosen by this count and not by time, so every machine gets the same ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "MatMulNBits", "FusedMatMul", "QLinearMatMul", "DynamicQuantizeMatMul")
_CONVOLUTIONS = ("Conv", "ConvInteger", "ConvTranspose")

# These costs are in multiply-adds.
_COST_OF_A_CALL = 1e6
_COST_OF_AN_ELEMENT = 50


@dataclass
class Work:
    """The cost of a run, in multiply-adds."""

    overhead: float = 0
    """The part that does not grow with the inputs."""
    arithmetic: float = 0

    def count(self, op: str, arguments: Sequence[Any], result: Any, is_in_a_loop: bool) -> None:
        """Add one call of the operator `op`, whose first output is `result`."""
        self.overhead += _COST_OF_A_CALL * (not is_in_a_loop)
        self.arithmetic += _COST_OF_A_CALL * is_in_a_loop
        if type(result) is np.ndarray:
            products = 0
            if op in _PRODUCTS:
                products = math.prod(arguments[0].shape[-1:])
            elif op in _CONVOLUTIONS:
                products = math.prod(arguments[1].shape[1:])
            self.arithmetic += result.size * (_COST_OF_AN_ELEMENT + products)

    def shared_by(self, runs: int) -> Work:
        return Work(self.overhead / runs, self.arithmetic / runs)
