"""Turning what a decomposed attention adds to its scores into a mask for the Attention operator."""

from __future__ import annotations

import functools

import numpy as np

from fnopt.graph.dims import Shape
from fnopt.graph.nodes import Value
from fnopt.passes.standard.finiteness import is_finite
from fnopt.rewrite.building import size_vector
from fnopt.rewrite.rewriter import Rewriter


def attention_mask(
    addends: list[Value], lengths: Shape, holders: list[Value], rewriter: Rewriter, *, keeps_nan: bool
) -> Value | None:
    """Build a mask with which the Attention operator gives the same result as adding `addends` to the scores."""
    mask = functools.reduce(lambda a, b: rewriter.add("Add", a, b), addends)
    if mask.shape is None or mask.dtype is None:
        return None
    if not _leaves_each_row_open(mask):
        # ONNX Runtime gives zeros for a row that has the lowest float throughout, where adding it gave the mean of V.
        # One step toward zero is as absorbing, and keeps different numbers different.
        almost_one = np.nextafter(np.array(1, mask.dtype.numpy()), np.array(0, mask.dtype.numpy()))
        may_be_infinite = not is_finite(mask, rewriter, may_overflow=False)
        mask = rewriter.add("Mul", mask, rewriter.constants.of_array(almost_one))
        if keeps_nan and may_be_infinite and mask.rank:
            # For a row of -inf it gives zeros too, where adding it gave NaN. Subtracting the row's maximum from itself
            # brings the NaN back.
            top = rewriter.add("ReduceMax", mask, axes=[-1])
            mask = rewriter.add("Add", mask, rewriter.add("Sub", top, top))
    if mask.rank in (2, 4) and (mask.shape or ())[-2:] == lengths:
        return mask
    target = size_vector(rewriter, (1, 1, *lengths), holders)
    return target and rewriter.add("Expand", mask, target)


def _leaves_each_row_open(mask: Value) -> bool:
    if mask.tensor is None or mask.dtype is None or not mask.tensor.size:
        return False
    return bool((np.atleast_1d(mask.array()).max(-1) > mask.dtype.min).all())
