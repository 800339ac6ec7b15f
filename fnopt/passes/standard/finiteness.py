"""Proving that a value holds no NaN or infinity."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fnopt.graph.nodes import ABSENT, Value
from fnopt.graph.operators import FLOATS, VIEWS
from fnopt.rewrite.analyses import analysis
from fnopt.rewrite.matching import with_constant
from fnopt.rewrite.rewriter import Rewriter

_KEEP_ALL = (*VIEWS, "Transpose", "Expand")
_SELECT = (*_KEEP_ALL, "Slice", "Split", "Gather", "Trilu", "Tile")
_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Neg", "MatMul", "Gemm", "Cos", "Sin", "Cast", "Range"),
    *("LayerNormalization", "RMSNormalization", "RotaryEmbedding"),
)
_MOST_VALUES = 200


def is_finite(value: Value, rewriter: Rewriter, also: float | None = None, *, may_overflow: bool = True) -> bool:
    """Whether all elements of `value` are finite on every input, or else are `also`.

    With `may_overflow`, arithmetic on finite numbers counts as finite: fusions are excused where it is not.
    """
    return _are_finite([value], rewriter, also, _ARITHMETIC if may_overflow else ())


def is_poisoned_with(victim: Value, others: Sequence[Value], rewriter: Rewriter) -> bool:
    """Tell whether a NaN or infinity in `others` implies one in each column of `victim`, as all project one input."""
    while (node := victim.made_by(*_KEEP_ALL, "Add", "Split", "MatMul", "Gemm")) and node.op not in ("MatMul", "Gemm"):
        if node.op == "Add":
            pair = with_constant(node)
            if pair is None:
                return False
            victim = pair[0]
        elif node.op == "Split" and node.attrs["axis"] not in (-1, (victim.rank or 0) - 1):  # rows would be lost
            return False
        else:
            victim = node.inputs[0]
    if node is None or node.attrs.get("transA"):
        return False
    return _are_finite(others, rewriter, None, _ARITHMETIC, given=node.inputs[0])


def _are_finite(
    values: Sequence[Value],
    rewriter: Rewriter,
    also: float | None,
    arithmetic: Sequence[str],
    given: Value | None = None,
) -> bool:
    """Tell whether all elements of `values` are finite or equal `also`, assuming that `given` is finite."""
    pending, seen = [(value, also) for value in values], set()
    while pending:
        value, allowed = entry = pending.pop()
        if entry in seen or value is given or (value.dtype is not None and not value.dtype.is_floating_point()):
            continue
        seen.add(entry)
        node = value.producer
        if value.tensor is not None and value.dtype in FLOATS:
            if not _is_finite_constant(rewriter, value, allowed):
                return False
        elif node is None or len(seen) > _MOST_VALUES:
            return False
        elif node.op in _SELECT or node.op in ("Where", "Concat"):
            pending += ((source, allowed) for source in (node.inputs[:1] if node.op in _SELECT else node.inputs))
        elif node.op in arithmetic and node.attrs.get("epsilon", 1) > 0:
            pending += ((source, None) for source in node.inputs if source is not ABSENT)
        else:
            return False
    return True


@analysis
def _is_finite_constant(rewriter: Rewriter, value: Value, also: float | None) -> bool:
    array = value.array()
    return bool((np.isfinite(array) if also is None else np.isfinite(array) | (array == also)).all())
