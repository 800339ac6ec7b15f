"""The constants that a model measures its inputs and their sizes against. Its behaviour may change at each of them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import Expr, Shape, static
from fnopt.graph.inference.layout import TO_THE_END, slice_ranges
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.operators import COMPARISONS, VIEWS
from fnopt.graph.sizes import is_size
from fnopt.verify.inputs.analysis import Analysis

Source = Expr | str
"""A dynamic size, or the name of an input."""

ANY_SIZE = ""
"""The source of a value that follows a size, where shapes do not tell which."""

_MOVERS = (*VIEWS, "Identity", "Cast", "CastLike", "Transpose", "Slice", "Expand", "Tile", "Split", "Gather", "Trilu")
"""Operators whose results consist of elements of their first input."""
_SUMMARIES = ("Abs", "Concat", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2")
_LIMITERS = (*COMPARISONS, "Min", "Max", "Clip", "Mod")
_SHIFTERS = ("Add", "Sub", "Div")
"""A sliding window is written as `position - 4096`, and a block as `position / 64`."""
_LEAST_SHIFT = 16
_WRAPS_AT = {
    ir.DataType.INT8: 1 << 7,
    ir.DataType.UINT8: 1 << 8,
    ir.DataType.BFLOAT16: 1 << 8,
    ir.DataType.FLOAT16: 1 << 11,
    ir.DataType.INT16: 1 << 15,
    ir.DataType.UINT16: 1 << 16,
}
"""The first whole number that a type cannot count past."""
_MOST_SOURCES = 6
_MOST_CONSTANTS_IN_A_TENSOR = 8


@dataclass(frozen=True)
class Threshold:
    """A constant that a node relates to an input or to a dynamic size."""

    source: Source
    constant: float
    op: str
    """The operator that relates the two."""
    table: Value | None = None
    """The constant that is cut or indexed, if the threshold is its length."""

    @property
    def is_comparison(self) -> bool:
        return self.op in COMPARISONS

    @property
    def key(self) -> Hashable:
        """Thresholds of two models count as the same if their keys are equal."""
        return self.op, self.constant


def thresholds_of(analysis: Analysis) -> list[Threshold]:
    sources: dict[Value, frozenset[Source]] = {value: frozenset([value.name or ""]) for value in analysis.inputs}
    return list(dict.fromkeys(_search(analysis.working.graph, sources)))


def needed_nodes(graph: Graph) -> list[Node]:
    """Return the nodes that the graph's outputs depend on, in order."""
    needed, found = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
            found.append(node)
    return found[::-1]


def _search(graph: Graph, sources: dict[Value, frozenset[Source]]) -> Iterator[Threshold]:
    """Walk the graph, and note in `sources` which inputs and sizes each value follows."""
    for node in needed_nodes(graph):
        if node.op == "Slice":
            yield from _cuts(node, sources)
        elif node.op == "Trilu":
            yield from _against(node, _dynamic((node.inputs[0].shape or ())[-2:]), node.input(1))
        elif node.op == "Loop":
            yield from _against(node, frozenset([ANY_SIZE]), node.input(0))
        followed = frozenset[Source]().union(*[sources[value] for value in node.inputs if value in sources])
        if followed:
            yield from _limits(node, followed, sources)
        for body in node.subgraphs():
            sources |= {value: followed for value in body.inputs if followed and _is_discrete(value)}
            yield from _search(body, sources)
        if followed or node.op in ("Shape", "Size", "CumSum"):
            for value in node.outputs:
                if inherited := _inherited(node, value, followed, sources):
                    sources[value] = inherited


def _inherited(
    node: Node, value: Value, followed: frozenset[Source], sources: dict[Value, frozenset[Source]]
) -> frozenset[Source] | None:
    if value.items is not None and all(map(is_size, value.items)):
        return _dynamic(value.items)
    if node.op in ("Shape", "Size"):
        shape = node.inputs[0].shape
        return frozenset([ANY_SIZE]) if shape is None else _dynamic(shape)
    if node.op == "CumSum":  # This is how positions are counted from a mask.
        return _dynamic(node.inputs[0].shape or ())
    if node.op == "Slice" and node.inputs[0].tensor is not None and _is_discrete(value):  # a table of positions
        return followed
    if node.op in _MOVERS:
        return sources.get(node.inputs[0])
    if node.op in COMPARISONS or len(followed) > _MOST_SOURCES:
        return None
    if _is_discrete(value) or node.op in _SUMMARIES:
        return followed
    is_of_sizes_alone = all(each in sources or each.tensor is not None for each in node.inputs)
    return followed if is_of_sizes_alone and all(isinstance(each, Expr) for each in followed) else None


def _limits(node: Node, followed: frozenset[Source], sources: dict[Value, frozenset[Source]]) -> Iterator[Threshold]:
    if node.op in _LIMITERS or (node.op in _SHIFTERS and _is_discrete(node.output)):
        # Exporters compare sizes with -1, which always comes out the same. An input that a mode has fixed still counts.
        if static(node.output.items) is None or any(source and isinstance(source, str) for source in followed):
            for value in node.inputs:
                found = _against(node, followed, value)
                yield from (each for each in found if node.op in _LIMITERS or abs(each.constant) >= _LEAST_SHIFT)
    elif node.op == "Cast" and _is_discrete(node.inputs[0]) and node.output.dtype in _WRAPS_AT:
        yield from (Threshold(source, _WRAPS_AT[node.output.dtype], "Cast") for source in followed)
    elif node.op in ("Gather", "GatherElements") and (dims := node.inputs[0].shape) and node.inputs[0].items is None:
        yield from _table_end(node, dims[node.attrs["axis"]], sources.get(node.inputs[1], frozenset()))


def _cuts(node: Node, sources: dict[Value, frozenset[Source]]) -> Iterator[Threshold]:
    """Find a dynamic axis that is cut at a fixed place, and a table that is cut at a dynamic one."""
    dims = node.inputs[0].shape
    bounds = frozenset[Source]().union(*(sources.get(value, ()) for value in node.inputs[1:3]))
    ranges = slice_ranges(node) if dims else None
    if dims is None or ranges is None:
        places = (*(node.ints("starts") or ()), *(node.ints("ends") or ()))
        yield from (Threshold(ANY_SIZE, abs(place), "Slice") for place in places if abs(place) < TO_THE_END)
        return
    for axis, (start, end, _) in ranges.items():
        if isinstance(length := dims[axis], int):
            yield from _table_end(node, length, bounds) if node.inputs[0].items is None else ()
        else:
            cuts = (abs(place) for place in (start, end) if isinstance(place, int))
            yield from (Threshold(length, place, "Slice") for place in cuts if place < TO_THE_END)


def _table_end(node: Node, length: object, indices: frozenset[Source]) -> Iterator[Threshold]:
    table = node.inputs[0] if node.inputs[0].tensor is not None else None
    return (Threshold(source, length, "table", table) for source in indices if isinstance(length, int))


def _against(node: Node, followed: frozenset[Source], operand: Value) -> Iterator[Threshold]:
    if operand is ABSENT or operand.dtype in (ir.DataType.STRING, ir.DataType.BOOL):
        return
    if operand.items is not None:
        constants = list(static(operand.items) or ())
    elif operand.tensor is not None and operand.tensor.size <= _MOST_CONSTANTS_IN_A_TENSOR:
        constants = np.real(operand.array()).astype(float).ravel().tolist()
    else:
        return
    for constant in constants if len(set(constants)) <= _MOST_CONSTANTS_IN_A_TENSOR else ():
        yield from (Threshold(source, constant, node.op) for source in followed if abs(constant) < TO_THE_END)


def _dynamic(dims: Shape) -> frozenset[Source]:
    return frozenset(dim for dim in dims if isinstance(dim, Expr))


def _is_discrete(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()
