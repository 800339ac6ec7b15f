"""Setting the sizes of a model's inputs, and telling a change of the batch from other changes."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping

import onnx_ir as ir

from fnopt.edits.analysis import Analysis
from fnopt.edits.batch.follower import Batch
from fnopt.edits.changes import InputShape
from fnopt.edits.lookup import find_input
from fnopt.edits.outputs import dim_names, forget_shapes
from fnopt.errors import UsageError, listing
from fnopt.graph.analysis import working_graph
from fnopt.graph.dims import Expr
from fnopt.graph.shape_notes import fixed_sizes

_LENGTH_WORDS = ("seq", "len", "time", "step", "frame", "token")


class Resizing:
    """Edits the inputs' shapes. A fixed batch keeps its size for now, as the graph has to change with it."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._names = {value: dim_names(value.shape) for value in model.graph.inputs}
        self._output_batches = {value: fixed_sizes(value.shape)[:1] for value in model.graph.outputs}
        self._changed: list[tuple[ir.Value, int]] = []
        """Each input and axis whose fixed size has changed, apart from the batch."""
        self.batch: Batch | None = None

    @property
    def has_changed_a_size(self) -> bool:
        return bool(self._changed)

    def set_named(self, sizes: Mapping[str, int]) -> None:
        known = dict.fromkeys(name for dims in self._names.values() for name in dims if name)
        for name, size in sizes.items():
            if name not in known:
                raise UsageError(f"no input has a dimension {name!r}; the named ones are {listing(known)}")
            if _size(size, name) is None:
                raise UsageError(f"the dimension {name!r} cannot have the size {size!r}")
        for value, dims in self._names.items():
            if any(name in sizes for name in dims):
                _set_shape(value, _checked(value, [sizes.get(name or "") for name in dims]))

    def set_shapes(self, shapes: Mapping[str, InputShape]) -> None:
        values = {find_input(self._model.graph, name): shape for name, shape in shapes.items()}
        wanted = {value: _checked(value, shape) for value, shape in values.items()}
        changes = [
            (value, axis, old, new)
            for value, dims in wanted.items()
            for axis, (old, new) in enumerate(zip(fixed_sizes(value.shape), dims, strict=False))
            if old is not None and new not in (None, old)
        ]
        batch = next(((old, new) for value, axis, old, new in changes if _is_batch(value, axis, new)), None)
        for value, axis, old, new in changes:
            if value.is_initializer():
                raise UsageError(f"the input {value.name!r} has a default, whose shape cannot change")
            if (old, new) == batch and new is not None and not (self.batch and value in self.batch.axes):
                self.batch = self.batch or Batch({}, old, new)
                self.batch.axes[value], wanted[value][axis] = axis, None
            else:
                self._changed.append((value, axis))
        for value, dims in wanted.items():
            _set_shape(value, dims)
        if self._changed:
            forget_shapes(self._model)

    def named_sizes(self) -> dict[str, int]:
        """Return the names of dimensions that now have one size in all the inputs that carried them, with that size."""
        became: dict[str, set[int | ir.SymbolicDim]] = defaultdict(set)
        for value, old_names in self._names.items():
            for name, dim in zip(old_names, value.shape or (), strict=False):
                if name:
                    became[name].add(dim)
        return {name: size for name, dims in became.items() if len(dims) == 1 and isinstance(size := dims.pop(), int)}

    def require_no_obstacle(self, analysis: Analysis) -> None:
        """Raise UsageError if the graph has a changed size built into it in a way that does not make it fail."""
        values = analysis.working.values
        for value, axis in self._changed:
            assert value.shape is not None
            size = (values[value].shape or ())[axis] if value in values else None
            if isinstance(size, int) and not isinstance(value.shape[axis], int):
                cause = f"{self._pinning(value, axis)} needs the size {size}"
                raise UsageError(f"axis {axis} of {value.name!r} cannot be dynamic: {cause}")
        batches = {fixed_sizes(value.shape)[0] for value, axis in self._changed if axis and value.shape}
        for output in self._model.graph.outputs if batches and all(axis for _, axis in self._changed) else ():
            old, new = self._output_batches.get(output, []), (values[output].shape or ())[:1]
            if old and new and old[0] is not None and old[0] in batches and new[0] != old[0]:
                reshapes = (node for node in analysis.working.graph.walk() if node.op == "Reshape")
                if node := next((node for node in reshapes if (node.dims("shape") or ())[:1] == (-1,)), None):
                    raise UsageError(
                        f"the size cannot change: {node.describe()} would turn what it adds into more rows"
                    )

    def _pinning(self, value: ir.Value, axis: int) -> str:
        """Describe the first node whose operands fit only one size of this axis."""
        analysis = Analysis(working_graph(self._model, "inspect"))
        analysis.bind_inputs()
        size = (analysis.working.values[value].shape or ())[axis]
        for node in analysis.working.graph.sort():
            analysis.infer(node)
            if isinstance(size, Expr) and size.atom and not size.atom.is_free:
                return node.describe()
        return "the graph"


def _is_batch(value: ir.Value, axis: int, new: int | str | None) -> bool:
    name = new.lower() if isinstance(new, str) else ""
    is_first = axis == 0 and len(value.shape or ()) > 1
    return "batch" in name or (is_first and not any(word in name for word in _LENGTH_WORDS))


def _checked(value: ir.Value, wanted: InputShape) -> list[int | str | None]:
    if not isinstance(value.type, ir.TensorType):
        raise UsageError(f"the input {value.name!r} is not a tensor")
    if isinstance(wanted, str) or not isinstance(wanted, Collection):
        raise UsageError(f"the shape of {value.name!r} must be a list of sizes, not {wanted!r}")
    if value.shape is not None and len(value.shape) != len(wanted):
        raise UsageError(f"the input {value.name!r} has the shape {value.shape}, which {list(wanted)} does not fit")
    return [given if isinstance(given, str) else _size(given, value.name) for given in wanted]


def _set_shape(value: ir.Value, dims: list[int | str | None]) -> None:
    shape = ir.Shape([None] * len(dims)) if value.shape is None else value.shape.copy()
    for axis, dim in enumerate(dims):
        if dim is not None:
            shape[axis] = dim
    value.shape = shape


def _size(given: int | None, owner: str | None) -> int | None:
    try:
        size = -1 if given is None else operator.index(given)
    except TypeError:
        size = -2
    if not -1 <= size < 2**63:
        raise UsageError(f"{given!r} is no size for {owner!r}")
    return None if size == -1 else size
