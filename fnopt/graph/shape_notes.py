"""Declaring the derived types and shapes in a written graph, in a way that does not mislead a runtime.

ONNX Runtime gives one tensor's memory to another whose shape has the same names, and fails if that one is larger. It
also passes the names on from node to node, unless a note says otherwise. A model may well use one name for two sizes,
and whether that fails depends on the order of its nodes, which rewriting changes. So in the notes each name stands for
one derived size. Inputs and outputs stay as declared, and where their names mislead, the values computed from them get
notes even if the user wants none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import onnx_ir as ir

from fnopt.graph.dims import Dim, Shape, static
from fnopt.graph.nodes import Graph, Node, Value
from fnopt.graph.spelling import UNKNOWN, Speller, dim_name

Notes: TypeAlias = Literal["all", "needed", "unchanged"]
"""Which inner tensors get a note: all that can, those that a runtime needs, or the same as in the source."""


class ShapeNotes:
    """Declares the shapes of a written graph. Call `see_inputs` for each graph, then `write` for each node in order."""

    def __init__(self, main: Graph, wanted: Notes) -> None:
        self._wanted, self._speller = wanted, Speller(main.inputs)
        self._sizes: dict[str, Dim] = {}
        """The one size that each name stands for."""
        self._names: dict[Dim, str] = {}
        self._suffixes: dict[str, int] = {}
        self._written: dict[tuple[Shape, bool], ir.Shape] = {}
        self._misleading: set[Value] = set()
        """The values whose dimensions a runtime may know by the names of other sizes."""

    def see_inputs(self, graph: Graph) -> None:
        inherits = graph.owner is not None and not self._misleading.isdisjoint(graph.owner.inputs)
        for value in graph.inputs:
            if not self._is_truthful(value.origin.shape if value.origin else None, value.shape) or inherits:
                self._misleading.add(value)

    def write(self, node: Node, outputs: Sequence[ir.Value], declared: set[ir.Value]) -> None:
        """Set the types and shapes of the written outputs of `node`. Those in `declared` stay as they are."""
        if self._wanted == "unchanged":
            return
        is_misled = self._wanted == "needed" and self._is_misled(node)
        for value, output in zip(node.outputs, outputs, strict=True):
            if output in declared or (value.shape is None and not node.is_standard):
                if not self._is_truthful(output.shape, value.shape) or is_misled:
                    self._misleading.add(value)
            elif value.dtype and output.name and (self._wanted == "all" or (is_misled and not static(value.shape))):
                output.type = ir.TensorType(value.dtype, denotation=output.type.denotation if output.type else None)
                output.shape = None if value.shape is None else self._note(value.shape, _is_a_residual(value))
                self._misleading.update([value] if value.shape is None and is_misled else ())
            else:
                output.type, output.shape = output.type if value.dtype is None else None, None

    def _is_misled(self, node: Node) -> bool:
        # onnx's inference for this version passes a dynamic size's name on, although the Slice has cut it.
        if node.op == "Slice" and node.signature is not None and node.signature.since == 10:
            return True
        return not self._misleading.isdisjoint(node.reads()) or not all(
            self._is_truthful(declared.shape, value.shape)
            for body in node.subgraphs()
            if body.origin is not None
            for declared, value in zip(body.origin.outputs, body.outputs, strict=True)
        )

    def _is_truthful(self, declared: ir.Shape | None, derived: Shape | None) -> bool:
        names = [dim_name(dim) for dim in declared or ()]
        if derived is None or len(derived) != len(names):
            return not any(names)
        return [name and self._name(size, name) for name, size in zip(names, derived, strict=True)] == names

    def _note(self, shape: Shape, is_set_apart: bool) -> ir.Shape:
        if (key := (shape, is_set_apart)) not in self._written:
            dims = [dim if isinstance(dim, int) else self._name(dim, None) for dim in shape]
            if is_set_apart and (axis := next((i for i, dim in enumerate(dims) if isinstance(dim, str)), -1)) >= 0:
                dims[axis] = self._new_name(str(dims[axis]), shape[axis])
            self._written[key] = ir.Shape(dims, frozen=True)
        return self._written[key]

    def _name(self, size: Dim, wanted: str | None) -> str:
        """Return a name for `size`: `wanted`, unless another size has that name."""
        if wanted and self._sizes.setdefault(wanted, size) == size:
            self._names.setdefault(size, wanted)
            return wanted
        if size not in self._names:
            self._names[size] = self._new_name(wanted or self._speller.size(size).replace(UNKNOWN, "size"), size)
        return self._names[size]

    def _new_name(self, stem: str, size: Dim) -> str:
        name = stem
        while name in self._sizes:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}" if stem.isidentifier() else f"({stem})_{self._suffixes[stem]}"
        self._sizes[name] = size
        return name


def _is_a_residual(value: Value) -> bool:
    """Tell whether the value is the branch of a residual sum that is normalized next.

    It gets a second name for one of its sizes. If the names in both operands agreed, ONNX Runtime would fuse the sum
    and the norm into an operator that takes five times as long on a CPU.
    """
    addition = value.reader() if value.rank == 3 else None
    if addition is None or addition.op != "Add" or any(each.shape != value.shape for each in addition.inputs):
        return False
    is_first = value is next((each for each in addition.inputs if each.reader()), None)
    return is_first and any(reader.op in ("LayerNormalization", "ReduceMean") for reader, _ in addition.output.uses)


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
