"""Choosing the shapes to declare in a written graph, so that they do not mislead a runtime.

ONNX Runtime gives one tensor's memory to another whose shape has the same names, and fails if that one is larger. It
also passes the names on from node to node, unless a note says otherwise. A model may well use one name for two sizes,
and whether that fails depends on the order of its nodes, which rewriting changes. So in the notes each name stands for
one derived size. Inputs and outputs stay as declared, and where their names mislead, the values computed from them get
notes. No others do: with more names, ONNX Runtime makes fusions that are slower on a CPU.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from fnopt.graph.dims import Dim, Shape, static
from fnopt.graph.nodes import Graph, Node, Value


class ShapeNotes:
    """Declares the shapes of a written graph. Call `see_inputs` for each graph, then `write` for each node in order."""

    def __init__(self) -> None:
        self._sizes: dict[str, Dim] = {}
        """The one size that each name stands for."""
        self._names: dict[Dim, str] = {}
        self._suffixes: dict[str, int] = {}
        self._misleading: set[Value] = set()
        """The values whose dimensions a runtime may know by the names of other sizes."""

    def see_inputs(self, graph: Graph) -> None:
        inherits = graph.owner is not None and not self._misleading.isdisjoint(graph.owner.inputs)
        for value in graph.inputs:
            if not self._is_truthful(value.origin.shape if value.origin else None, value.shape) or inherits:
                self._misleading.add(value)

    def write(self, node: Node, outputs: Sequence[ir.Value], declared: set[ir.Value]) -> None:
        """Set the shapes of `outputs`, the written outputs of `node`. Those in `declared` stay as they are."""
        is_misled = not self._misleading.isdisjoint(node.reads()) or (bool(node.bodies) and self._results_mislead(node))
        # onnx's inference for this version passes a dynamic size's name on, although the Slice has cut it.
        is_misled |= node.op == "Slice" and node.signature is not None and node.signature.since == 10
        for value, output in zip(node.outputs, outputs, strict=True):
            if output in declared or value.shape is None or value.dtype is None:
                if not self._is_truthful(output.shape, value.shape) or is_misled:
                    self._misleading.add(value)
            elif output.name and is_misled and static(value.shape) is None:
                output.type = output.type or ir.TensorType(value.dtype)
                output.shape = self._renamed(refreshed_shape(value, output.shape), value.shape, name_all=True)
            elif output.shape is not None:
                output.shape = self._renamed(refreshed_shape(value, output.shape), value.shape, name_all=False)

    def _results_mislead(self, node: Node) -> bool:
        return not all(
            self._is_truthful(declared.shape, value.shape)
            for body in node.subgraphs()
            if body.origin is not None
            for declared, value in zip(body.origin.outputs, body.outputs, strict=True)
        )

    def _is_truthful(self, declared: ir.Shape | None, derived: Shape | None) -> bool:
        names = [_name_of(dim) for dim in declared or ()]
        if derived is None or len(derived) != len(names):
            return not any(names)
        return [name and self._name(size, name) for name, size in zip(names, derived, strict=True)] == names

    def _renamed(self, note: ir.Shape, derived: Shape, *, name_all: bool) -> ir.Shape:
        for axis, (noted, size) in enumerate(zip(note, derived, strict=True)):
            name = _name_of(noted)
            if not isinstance(size, int) and (name or name_all) and (own := self._name(size, name)) != name:
                note = note.copy()
                note[axis] = own
        return note

    def _name(self, size: Dim, wanted: str | None) -> str:
        """Return a name for `size`: `wanted`, unless another size has that name."""
        if wanted and self._sizes.setdefault(wanted, size) == size:
            self._names.setdefault(size, wanted)
            return wanted
        if size not in self._names:
            name = stem = wanted or "size"
            while name in self._sizes:
                self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
                name = f"{stem}_{self._suffixes[stem]}"
            self._sizes[name], self._names[size] = size, name
        return self._names[size]


def refreshed_shape(value: Value, note: ir.Shape | None) -> ir.Shape:
    """Return the derived shape, with the names that the declared shape `note` has for its dynamic dimensions."""
    assert value.shape is not None
    if note is None or len(note) != len(value.shape):
        note = ir.Shape([None] * len(value.shape))
    pairs = zip(value.shape, note, strict=True)
    dims = [dim if isinstance(dim, int) else None if isinstance(noted, int) else noted for dim, noted in pairs]
    return note if dims == list(note) else ir.Shape(dims, map(note.get_denotation, range(len(note))))


def fixed_sizes(declared: ir.Shape | None) -> list[int | None]:
    """Return the numbers in a declared shape, with None for each dynamic dimension. A negative number is dynamic."""
    return [dim if isinstance(dim, int) and dim >= 0 else None for dim in declared or ()]


def may_be_wrong(declared: ir.Shape | None, value: Value) -> bool:
    """Whether `declared` has a rank or a number that the derived shape does not confirm."""
    if declared is None:
        return False
    numbers = {axis: dim for axis, dim in enumerate(fixed_sizes(declared)) if dim is not None}
    if value.shape is None:
        return bool(numbers)
    return len(declared) != len(value.shape) or any(value.shape[axis] != dim for axis, dim in numbers.items())


def _name_of(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) else dim.value or None
