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
    layout,
    losses,
    missing_operators,
    ml,
    normalization,
    products,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    text,
    windows,
)
from fnopt.kernels.reference import reference_kernel
from fnopt.kernels.refusals import is_hint, refusal
from fnopt.kernels.signature import signature
from fnopt.kernels.table import EXTRAS, KERNELS, Kernel


def find_kernel(op: str, opset: int, attributes: Mapping[str, Any], output_count: int = 1, domain: str = "") -> Kernel:
    """Return a function from a standard operator's inputs, with None for an absent one, to its outputs.

    Infinities and NaN are results like any other, so callers should turn NumPy's warnings about them off.
    If the attributes are not implemented, the function raises NotImplementedError when it is called.
    """
    known = signature(op, opset, domain)
    if known is None:
        raise NotImplementedError(f"opset {opset} has no operator {op!r}")
    if reason := refusal(known, attributes):
        return functools.partial(_refuse, reason)
    attributes = {name: value for name, value in attributes.items() if not is_hint(name)}
    if op not in KERNELS:
        return reference_kernel(op, opset, attributes, output_count, domain)
    function, keywords = KERNELS[op], {**known.defaults, **attributes}
    if "broadcast" in known.attributes and op != "Gemm":
        function = functools.partial(arithmetic.broadcast_by_axis, function)
    facts = {"since": known.since, "output_count": output_count, "state": {}}
    keywords |= {name: facts[name] for name in EXTRAS.get(op, ())}

    def run(*inputs: Any) -> Sequence[Any]:
        result = function(*inputs, **keywords)
        return result if type(result) is tuple else (np.asarray(result),)

    return run


def _refuse(reason: str, *inputs: Any) -> Sequence[Any]:
    raise NotImplementedError(reason)
