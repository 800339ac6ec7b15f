"""Where NaN and infinities can come from. Overflow is left out of account, as fusions are excused for it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import FLOATS, VIEWS
from fnopt.standard.matching import with_constant
from fnopt.standard.rewriter import Rewriter

_KEEP_ALL = (*VIEWS, "Transpose", "Expand")
_SELECT = (*_KEEP_ALL, "Slice", "Split", "Gather", "Trilu", "Tile")
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")
_ARITHMETIC = (*_NORMALIZATIONS, "Add", "Sub", "Mul", "Neg", "MatMul", "Gemm", "Cos", "Sin", "RotaryEmbedding", "Range")
_MOST_VALUES = 200


def is_finite(value: Value, rewriter: Rewriter, also: float | None = None) -> bool:
    """Whether all elements of `value` are finite on every input, or else are `also`."""
    return _origins([value], rewriter, also) == set()


def is_poisoned_with(victim: Value, others: Sequence[Value], rewriter: Rewriter) -> bool:
    """Whether a NaN or infinity in `others` means one in each column of `victim`: all are projections of one input."""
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
    return _origins(others, rewriter, None, stop=node.inputs[0]) == set()


def _origins(values: Sequence[Value], rewriter: Rewriter, also: float | None, stop: Value | None = None) -> set[Value]:
    """The values, other than `stop`, from which something non-finite may reach `values`."""
    pending, seen, origins = [(value, also) for value in values], set(), set()
    while pending:
        value, allowed = entry = pending.pop()
        if entry in seen or value is stop or (value.dtype is not None and not value.dtype.is_floating_point()):
            continue
        seen.add(entry)
        if value.tensor is not None and value.dtype in FLOATS:
            if not _is_finite_constant(value, allowed, rewriter):
                origins.add(value)
        elif (node := value.producer) is None or len(seen) > _MOST_VALUES or (sources := _sources(node)) is None:
            origins.add(value)
        else:
            pending += ((source, None if node.op in _ARITHMETIC else allowed) for source in sources)
    return origins


def _sources(node: Node) -> Sequence[Value] | None:
    if node.op in _SELECT or node.op == "Cast":
        return node.inputs[:1]
    if node.op in _NORMALIZATIONS and not node.attrs["epsilon"] > 0:
        return None
    return node.inputs if node.op in (*_ARITHMETIC, "Where", "Concat") else None


def _is_finite_constant(value: Value, also: float | None, rewriter: Rewriter) -> bool:
    key = "is finite", value, also
    if key not in rewriter.memo:
        array = value.array()
        rewriter.memo[key] = bool((np.isfinite(array) if also is None else np.isfinite(array) | (array == also)).all())
    return bool(rewriter.memo[key])
