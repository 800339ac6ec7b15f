"""Evaluating one node on NumPy. This is the project's only evaluator."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnopt.kernels import (  # noqa: F401 - each registers its kernels
    activations,
    arithmetic,
    containers,
    gaps,
    layout,
    normalization,
    products,
    reductions,
    windows,
)
from fnopt.kernels.reference import reference_kernel
from fnopt.kernels.signature import signature
from fnopt.kernels.table import EXTRAS, KERNELS, Kernel


def find_kernel(op: str, opset: int, attributes: Mapping[str, Any], output_count: int = 1) -> Kernel:
    """A function from the inputs of a standard operator, with None for an absent one, to its outputs.

    Infinities and NaN are results like any other, so callers should turn NumPy's warnings about them off.
    """
    known = signature(op, opset)
    if known is None:
        raise NotImplementedError(f"opset {opset} has no operator {op!r}")
    if op not in KERNELS:
        return reference_kernel(op, opset, attributes, output_count)
    function, keywords = KERNELS[op], {**known.defaults, **attributes}
    keywords.pop("consumed_inputs", None)  # a hint on memory, in the first opsets
    if "broadcast" in known.attributes and op != "Gemm":
        function = functools.partial(arithmetic.broadcast_by_axis, function)
    facts = {"since": known.since, "output_count": output_count, "state": {}}
    keywords |= {name: facts[name] for name in EXTRAS.get(op, ())}

    def run(*inputs: Any) -> Sequence[Any]:
        result = function(*inputs, **keywords)
        return result if type(result) is tuple else (np.asarray(result),)

    return run
