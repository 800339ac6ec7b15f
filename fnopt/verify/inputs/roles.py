"""What a model uses each input for, which decides the values that make sense in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import VIEWS
from fnopt.verify.inputs.analysis import Analysis

_ELEMENT_PRESERVING = (
    *VIEWS,
    "Cast",
    "Identity",
    "Transpose",
    "Slice",
    "Expand",
    "Tile",
    "Concat",
    "Split",
    "Gather",
    "Where",
)
_INDEXED = ("Gather", "GatherElements", "ScatterElements")
_MOST_FOLLOWED = 100

_GROWING_OPERANDS = {
    **dict.fromkeys(("Expand", "Tile", "Pad", "OneHot", "AffineGrid", "CenterCropPad", "Col2Im", "DFT"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "Loop", "HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Upsample": (1,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
}
"""The operands whose values can make a result, or a run, as large as they like."""
_CUTTING_OPERANDS = {"Slice": (1, 2), **dict.fromkeys(("Reshape", "Split", "SplitToSequence", "TopK"), (1,))}


@dataclass
class Role:
    """What a model does with one input."""

    table_length: int | None = None
    """The length of the shortest axis that the input indexes."""
    grows_tensors: bool = False
    """Whether its values decide how large a tensor is, so that extreme ones could exhaust the memory."""
    sets_sizes: bool = False
    """Whether its values decide any size at all."""
    steers_a_branch: bool = False
    size_operand: tuple[Node, int] | None = None
    """The node that takes the input itself as a list of sizes, and the place where it does."""
    compared_with: list[float] = field(default_factory=list)
    """The constants that its values are measured against."""
    notable_rows: list[int] = field(default_factory=list)
    """Rows of the table that it indexes, in which the two models differ."""


def roles_of(analysis: Analysis) -> dict[str, Role]:
    nodes = list(analysis.working.graph.walk())
    growing, cutting = (_sources(_operands(nodes, table)) for table in (_GROWING_OPERANDS, _CUTTING_OPERANDS))
    steering = _sources(_operands(nodes, {"If": (0,)}))
    return {
        value.name or "": Role(
            table_length=_table_length(value),
            grows_tensors=value in growing,
            sets_sizes=value in growing or value in cutting,
            steers_a_branch=value in steering,
            size_operand=_size_operand(value),
        )
        for value in analysis.inputs
    }


def _operands(nodes: Iterable[Node], places: dict[str, tuple[int, ...]]) -> list[Value]:
    return [node.input(place) for node in nodes for place in places.get(node.op_type, ())]


def _sources(values: list[Value]) -> set[Value]:
    """Return all the values whose elements, and not merely whose shapes, lead to `values`."""
    found, visited = set(values), set[Node]()
    while values:
        value = values.pop()
        node = value.producer or (value.graph and value.graph.owner)
        if node and node not in visited and node.op_type not in ("Shape", "Size"):
            visited.add(node)
            values += (sources := set(node.reads()) - found)
            found |= sources
    return found


def _size_operand(value: Value) -> tuple[Node, int] | None:
    for node, place in _uses(value, ("Cast", "Identity")):
        if place in _GROWING_OPERANDS.get(node.op_type, ()) or place in _CUTTING_OPERANDS.get(node.op_type, ()):
            return node, place
    return None


def _table_length(value: Value) -> int | None:
    lengths = []
    for node, place in _uses(value, _ELEMENT_PRESERVING):
        if node.op in _INDEXED and place == 1:
            dims = node.inputs[0].shape
            length = dims[node.attrs["axis"]] if dims else None
            lengths.append(length if isinstance(length, int) else 1)
    return max(min(lengths), 1) if lengths else None


def _uses(value: Value, through: tuple[str, ...]) -> Iterator[tuple[Node, int]]:
    """Yield the readers of `value`, and of what the operators in `through` make of its elements."""
    values = [value]
    for each in values:
        for node, place in each.uses:
            yield node, place
            is_carried = place > 0 if node.op == "Where" else place == 0 or node.op == "Concat"
            if node.op in through and is_carried and len(values) < _MOST_FOLLOWED:
                values += node.outputs
