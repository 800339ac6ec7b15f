"""The table of shape rules, and what the rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import onnx_ir as ir

from fnopt.graph.dims import Dim, Shape
from fnopt.graph.nodes import Node
from fnopt.graph.operators import COMPARISONS
from fnopt.graph.sizes import ShapeError, Sizes

Fact: TypeAlias = tuple[ir.DataType | None, Shape | None]
ShapeRule: TypeAlias = Callable[[Node, Sizes], Shape | list[Shape | None] | None]
"""Gives the first output's shape, or a list of all outputs' shapes. Raises ShapeError if the node cannot run."""

_Rule = TypeVar("_Rule", bound=ShapeRule)

SHAPE_RULES: dict[str, ShapeRule] = {}

_RESULT_TYPES = {
    **dict.fromkeys((*COMPARISONS, "IsInf", "IsNaN"), ir.DataType.BOOL),
    **dict.fromkeys(("Shape", "Size", "NonZero"), ir.DataType.INT64),
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), ir.DataType.INT32),
}


def shape_of(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        SHAPE_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def result_type(node: Node) -> ir.DataType | None:
    match node.op:
        case "Cast":
            return ir.DataType(node.attrs["to"])
        case "CastLike" | "Where" | "RMSNormalization":
            return node.inputs[1].dtype
        case "ConstantOfShape":
            return ir.DataType(node.attrs["value"].dtype) if "value" in node.attrs else ir.DataType.FLOAT
    return _RESULT_TYPES.get(node.op) or node.inputs[0].dtype


def unknown_shape(node: Node, sizes: Sizes, rank: int | None) -> Shape | None:
    return None if rank is None else tuple(sizes.unknown(node.output, axis) for axis in range(rank))


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"rank {rank} has no axis {axis}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> list[int]:
    normal = [normal_axis(axis, rank) for axis in axes]
    if len(set(normal)) < len(normal):
        raise ShapeError("an axis is given twice")
    return normal


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """Return `shape` with `dims` in the place of `axis`."""
    axis = normal_axis(axis, len(shape))
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def broadcast(sizes: Sizes, a: Shape, b: Shape) -> Shape:
    if len(a) < len(b):
        a, b = b, a
    if a == b or not b:
        return a
    extra = len(a) - len(b)
    return a[:extra] + tuple(map(sizes.broadcast, a[extra:], b))
