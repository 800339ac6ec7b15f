"""Helpers with which rules recognize patterns."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fnopt.graph.inference.layout import slice_position, slice_ranges
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import FLOATS
from fnopt.model.lists import value_key
from fnopt.rewrite.analyses import analysis
from fnopt.rewrite.rewriter import Rewriter

SWAP_HEADS = (0, 2, 1, 3)
"""Between [batch, sequence, heads, size] and [batch, heads, sequence, size]."""

_MOST_ELEMENTS_INSPECTED = 1 << 18
_PRECISION = {ir.DataType.FLOAT16: 1e-3, ir.DataType.BFLOAT16: 8e-3, ir.DataType.DOUBLE: 1e-14}


def both_orders(node: Node) -> Iterator[tuple[Value, Value]]:
    """Yield the two operands of a commutative node, in both orders."""
    first, second = node.inputs
    yield first, second
    yield second, first


def with_constant(node: Node | None) -> tuple[Value, Value] | None:
    """Return `(x, c)` if the node is `x op c` for a constant c, or is `c + x` or `c * x`. Otherwise return None."""
    if node is None or len(node.inputs) != 2:
        return None
    first, second = node.inputs
    if second.tensor is not None:
        return first, second
    return (second, first) if first.tensor is not None and node.op in ("Add", "Mul") else None


def with_scalar(node: Node | None) -> tuple[Value, Any] | None:
    """Like `with_constant`, but return the number in a one-element constant that does not change x's shape."""
    pair = with_constant(node)
    return None if pair is None or (scalar := scalar_beside(pair[1], pair[0])) is None else (pair[0], scalar)


def scalar_beside(constant: Value, other: Value) -> Any:
    """Return the element of a one-element constant if it adds no axes to `other` in a broadcast, or else None."""
    return constant.scalar() if (constant.rank or 0) <= (other.rank or 0) else None


def unscaled(value: Value) -> tuple[Value, float]:
    """Return `(x, c)` such that `value` is `x * c`, looking through multiplications and divisions by scalars."""
    factor = 1.0
    while value.dtype in FLOATS and (node := value.only_from("Mul", "Div")) and (pair := with_scalar(node)):
        if not pair[1] or not math.isfinite(pair[1]):
            break
        value, factor = pair[0], factor * pair[1] if node.op == "Mul" else factor / pair[1]
    return value, factor


def is_about(number: float, wanted: float, dtype: ir.DataType | None) -> bool:
    """Tell whether `number` equals `wanted` up to rounding to `dtype`."""
    return math.isclose(number, wanted, rel_tol=_PRECISION.get(dtype or ir.DataType.FLOAT, 4e-7))


def uniform(value: Value, rewriter: Rewriter) -> Any:
    """Return the element of a numeric constant whose elements all have the same bits, or else None."""
    if value.tensor is None or value.dtype == ir.DataType.STRING:
        return None
    return _only_element(rewriter, value)


@analysis
def _only_element(rewriter: Rewriter, constant: Value) -> Any:
    if constant.tensor is None or not 0 < constant.tensor.size <= _MOST_ELEMENTS_INSPECTED:
        return None
    flat = np.ascontiguousarray(constant.array()).reshape(-1)
    return flat[0].item() if flat[1:].tobytes() == flat[:-1].tobytes() else None


class Part(NamedTuple):
    whole: Value
    axis: int
    start: int
    end: int


def part_of(value: Value, rewriter: Rewriter) -> Part | None:
    """If `value` is a fixed, contiguous part of another value along one axis, return where it lies."""
    node = value.made_by("Slice", "Split")
    if node is None or (dims := node.inputs[0].shape) is None or value.shape is None:
        return None
    if node.op == "Split":
        axis = node.attrs["axis"] % len(dims)
        start = sum(part.shape[axis] for part in node.outputs[: node.outputs.index(value)] if part.shape)
    else:
        ranges = slice_ranges(node) or {}
        cut = [axis for axis, (_, _, step) in ranges.items() if step != 1 or value.shape[axis] != dims[axis]]
        if len(cut) != 1:
            return None
        (axis,) = cut
        first, _, step = ranges[axis]
        position = None if first is None or step != 1 else slice_position(rewriter.sizes, dims[axis], first)
        if position is None:
            return None
        start = position
    length = value.shape[axis]
    if not (isinstance(start, int) and isinstance(length, int)):
        return None
    return Part(node.inputs[0], axis, start, start + length)


def clip_bounds(node: Node | None) -> tuple[Any, Any] | None:
    """Return the bounds of a Clip or Relu. A bound that Clip leaves out is the type's extreme finite value."""
    if node is None or (dtype := node.inputs[0].dtype) is None:
        return None
    if node.op == "Relu":
        return (0, dtype.max) if dtype.is_integer() else (0.0, math.inf)
    low, high = (
        np.array(node.attrs.get(name, default), dtype.numpy()).item()
        if (given := node.operand(name)) is ABSENT
        else given.scalar()
        for name, default in (("min", dtype.min), ("max", dtype.max))
    )
    return (low, high) if low is not None and high is not None and low <= high else None


def operation_key(node: Node) -> Hashable:
    """Return a key that is equal for nodes of one operator with the same attributes and the same outputs in use."""
    outputs = tuple(value.name != "" for value in node.outputs)
    return outputs, frozenset((name, value_key(value)) for name, value in node.attrs.items())
