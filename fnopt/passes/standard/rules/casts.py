"""Casts."""

from __future__ import annotations

import onnx_ir as ir

from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule

_Type = ir.DataType
_WIDER: dict[_Type | None, tuple[_Type, ...]] = {
    _Type.BOOL: (_Type.UINT8, _Type.INT8),
    _Type.UINT8: (_Type.UINT16, _Type.INT16, _Type.FLOAT16, _Type.BFLOAT16),
    _Type.INT8: (_Type.INT16, _Type.FLOAT16, _Type.BFLOAT16),
    _Type.UINT16: (_Type.UINT32, _Type.INT32, _Type.FLOAT),
    _Type.INT16: (_Type.INT32, _Type.FLOAT),
    _Type.UINT32: (_Type.UINT64, _Type.INT64, _Type.DOUBLE),
    _Type.INT32: (_Type.INT64, _Type.DOUBLE),
    _Type.FLOAT16: (_Type.FLOAT,),
    _Type.BFLOAT16: (_Type.FLOAT,),
    _Type.FLOAT: (_Type.DOUBLE,),
    _Type.UINT64: (),
    _Type.INT64: (),
    _Type.DOUBLE: (),
}
"""The next types that hold every value of a type."""


def holds(wide: _Type | None, narrow: _Type | None) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    return narrow is not None and (wide == narrow or any(holds(wide, wider) for wider in _WIDER.get(narrow, ())))


@rule("Cast", "CastLike")
def remove_cast(node: Node, rewriter: Rewriter) -> Value | None:
    """cast(x, type of x) = x"""
    source = node.inputs[0]
    # Casting an 8-bit float to its own type may still saturate it.
    is_plain = source.dtype in _WIDER or source.dtype == _Type.STRING
    return source if is_plain and source.dtype == node.output.dtype else None


@rule("CastLike")
def name_cast_type(node: Node, rewriter: Rewriter) -> Value | None:
    """cast_like(x, y) = cast(x, type of y)"""
    target = node.output.dtype
    return None if target is None else rewriter.add("Cast", node.inputs[0], to=int(target), **node.attrs)


@rule("Cast")
def merge_casts(node: Node, rewriter: Rewriter) -> Value | None:
    """cast(cast(x, a), b) = cast(x, b), where a holds every x"""
    inner = node.inputs[0].made_by("Cast")
    if inner is None:
        return None
    source, middle, target = inner.inputs[0].dtype, inner.output.dtype, node.output.dtype
    if source is None or middle is None or target is None or target not in _WIDER or not holds(middle, source):
        return None
    # Out of range, an integer wraps around and a float is undefined.
    if target.is_integer() and middle.is_floating_point() and not (source.is_floating_point() or holds(target, source)):
        return None
    return rewriter.add("Cast", inner.inputs[0], to=int(target))
