"""Evaluating one node on NumPy. This is the project's only evaluator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnopt.kernels import arithmetic, layout, reductions  # noqa: F401 (they fill the table)
from fnopt.kernels.reference import reference_kernel
from fnopt.kernels.signature import signature
from fnopt.kernels.table import KERNELS, Kernel
from fnopt.model.weights import Array


def find_kernel(op: str, opset: int, attributes: Mapping[str, Any], output_count: int = 1) -> Kernel:
    """A function from the inputs of a standard operator, with None for an absent one, to its outputs."""
    known = signature(op, opset)
    if known is None:
        raise NotImplementedError(f"opset {opset} has no operator {op!r}")
    if op not in KERNELS:
        return reference_kernel(op, opset, attributes, output_count)
    function, keywords = KERNELS[op], {**known.defaults, **attributes}
    if op == "Split":
        keywords["num_outputs"] = output_count

    def run(*inputs: Array | None) -> list[Array]:
        with np.errstate(all="ignore"):  # infinities and NaN are results like any other
            result = function(*inputs, **keywords)
        return result if isinstance(result, list) else [np.asarray(result)]

    return run
