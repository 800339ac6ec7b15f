"""Tracking the elements of small integer tensors through an exporter's shape arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import LARGEST_SIZE, Dim, Shape, at_least, positive, product, static, terms_of
from fnopt.graph.inference.compute import reduced_axes
from fnopt.graph.inference.table import result_type
from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.graph.operators import VIEWS
from fnopt.graph.sizes import Sizes, is_size
from fnopt.kernels import find_kernel

_Rule: TypeAlias = Callable[[Node, Sizes], Shape | None]
_Function: TypeAlias = Callable[..., Dim | None]

ITEM_RULES: dict[str, _Rule] = {}

_LARGEST = 2**31 - 1
"""Arithmetic on larger numbers may wrap around, and is left to the kernels."""


def _items_of(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        ITEM_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@_items_of("Shape")
def shape(node: Node, sizes: Sizes) -> Shape | None:
    dims = node.inputs[0].shape
    return None if dims is None else dims[node.attrs.get("start") : node.attrs.get("end")]


@_items_of("Size")
def size(node: Node, sizes: Sizes) -> Shape | None:
    dims = node.inputs[0].shape
    count = None if dims is None else product(dims)
    return None if count is None or (isinstance(count, int) and count > LARGEST_SIZE) else (count,)


@_items_of("Identity", *VIEWS)
def view(node: Node, sizes: Sizes) -> Shape | None:
    return node.inputs[0].items


@_items_of("Cast", "CastLike")
def cast(node: Node, sizes: Sizes) -> Shape | None:
    source, target = node.inputs[0], result_type(node)
    if source.items is None or target in (source.dtype, ir.DataType.INT64):
        return source.items
    if target == ir.DataType.BOOL:
        return _each(node, sizes, [source], lambda dim: _negate(_equal(dim, 0)))
    return _each(node, sizes, [source], lambda dim: dim if _is_tame(dim) else None)


@_items_of("Gather", "Slice", "Transpose", "Expand", "Tile")
def selection(node: Node, sizes: Sizes) -> Shape | None:
    """Find which elements the node selects, by running its kernel on their indices."""
    data, *operands = node.inputs
    if data.items is None or any(value is not ABSENT and static(value.items) is None for value in operands):
        return None
    if node.op == "Gather" and data.rank == 1:
        return tuple(data.items[index] for index in static(operands[0].items) or ())
    assert node.signature is not None
    arrays = [
        None if value is ABSENT else np.reshape(static(value.items) or (), _dims(value)).astype(np.int64)
        for value in operands
    ]
    (places,) = find_kernel(node.op, node.signature.since, node.attrs)(_places(data), *arrays)
    return tuple(data.items[place] for place in places.flat)


@_items_of("Concat")
def concat(node: Node, sizes: Sizes) -> Shape | None:
    if any(value.items is None for value in node.inputs):
        return None
    items = tuple(item for value in node.inputs for item in value.items or ())
    if node.attrs["axis"] == 0 or node.inputs[0].rank == 1:
        return items
    starts = np.cumsum([0, *(len(value.items or ()) for value in node.inputs)])
    places = [_places(value) + start for value, start in zip(node.inputs, starts, strict=False)]
    return tuple(items[place] for place in np.concatenate(places, node.attrs["axis"]).flat)


@_items_of("ConstantOfShape")
def constant_of_shape(node: Node, sizes: Sizes) -> Shape | None:
    count = product(node.inputs[0].items or ())
    return (int(node.attrs["value"].numpy().item()),) * count if isinstance(count, int) else None


@_items_of("ReduceProd", "ReduceMin")
def reduction(node: Node, sizes: Sizes) -> Shape | None:
    data = node.inputs[0]
    if data.items is None or data.rank != 1 or reduced_axes(node) != [0] or not all(map(_is_tame, data.items)):
        return None
    if node.op == "ReduceMin":
        return (functools.reduce(sizes.minimum, data.items),) if data.items else None
    return (total,) if _is_tame(total := product(data.items)) else None


@_items_of("Where")
def where(node: Node, sizes: Sizes) -> Shape | None:
    return _each(node, sizes, node.inputs, lambda test, a, b: a if test == 1 or a == b else b if test == 0 else None)


def _arithmetic(node: Node, sizes: Sizes) -> Shape | None:
    function = functools.partial(_ARITHMETIC[node.op], sizes)

    def tame(*operands: Dim) -> Dim | None:
        result = function(*operands) if all(map(_is_tame, operands)) else None
        return result if result is not None and _is_tame(result) else None

    return _each(node, sizes, node.inputs, tame)


def _divide(sizes: Sizes, a: Dim, b: Dim) -> Dim | None:
    if isinstance(b, int) and b > 0 and at_least(a, 0):  # where rounding toward zero is rounding down
        return sizes.floor_divide(a, b)
    return sizes.exact_quotient(a, b)


def _modulo(sizes: Sizes, a: Dim, b: Dim) -> Dim | None:
    quotient = _divide(sizes, a, b)
    if quotient is None:
        return None
    rest = a - quotient * b
    return rest if isinstance(rest, int) or not isinstance(b, int) else sizes.atom("mod", (a, b), 0, b - 1)


def _equal(a: Dim, b: Dim) -> int | None:
    return 1 if a == b else 0 if _less(a, b) == 1 or _less(b, a) == 1 else None


def _less(a: Dim, b: Dim) -> int | None:
    return 1 if positive(b - a) else 0 if at_least(a, b) else None


def _negate(truth: Dim | None) -> int | None:
    return 1 - truth if isinstance(truth, int) else None


_ARITHMETIC: dict[str, _Function] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Abs": lambda _, a: a if at_least(a, 0) else -a if at_least(0, a) else None,
    "Div": _divide,
    "Mod": _modulo,
    "Min": lambda sizes, *dims: functools.reduce(sizes.minimum, dims),
    "Max": lambda sizes, *dims: functools.reduce(sizes.maximum, dims),
    "Equal": lambda _, a, b: _equal(a, b),
    "Less": lambda _, a, b: _less(a, b),
    "Greater": lambda _, a, b: _less(b, a),
    "LessOrEqual": lambda _, a, b: _negate(_less(b, a)),
    "GreaterOrEqual": lambda _, a, b: _negate(_less(a, b)),
    "Not": lambda _, a: _negate(a),
    "And": lambda _, a, b: a & b,
    "Or": lambda _, a, b: a | b,
}
ITEM_RULES.update(dict.fromkeys(_ARITHMETIC, _arithmetic))


def _each(node: Node, sizes: Sizes, operands: list[Value], function: _Function) -> Shape | None:
    """Apply `function` with broadcasting. Where it gives None, the element is a new unknown."""
    columns = [value.items for value in operands if value.items is not None]
    if len(columns) < len(operands):
        return None
    shapes = {value.shape for value, column in zip(operands, columns, strict=True) if len(column) != 1}
    if len(shapes) <= 1:  # Only single elements are broadcast, which is the usual case and needs no NumPy.
        count = next((len(column) for column in columns if len(column) != 1), 1)
        columns = [column * count if len(column) == 1 else column for column in columns]
    else:
        dims = np.broadcast_shapes(*map(_dims, operands))
        places = (np.broadcast_to(_places(value), dims).flat for value in operands)
        columns = [tuple(column[place] for place in chosen) for column, chosen in zip(columns, places, strict=True)]
    results = map(function, *columns)
    return tuple(sizes.element(node.output, i) if result is None else result for i, result in enumerate(results))


def _is_tame(dim: Dim) -> bool:
    if isinstance(dim, int):
        return abs(dim) <= _LARGEST
    return is_size(dim) and all(abs(factor) < 2**20 for factor in terms_of(dim).values())


def _dims(value: Value) -> tuple[int, ...]:
    return static(value.shape) or ()


def _places(value: Value) -> np.ndarray:
    return np.arange(len(value.items or ())).reshape(_dims(value))
