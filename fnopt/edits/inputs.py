"""Changing the declarations of a model's inputs: their shapes, and whether they have defaults."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection, Mapping

import onnx_ir as ir

from fnopt.edits.changes import InputShape
from fnopt.errors import UsageError, listing
from fnopt.graph.from_ir import FIRST_IR_WITH_DEFAULTS


def freeze_defaults(model: ir.Model) -> None:
    """Turn the inputs that have a default into constants."""
    inputs = model.graph.inputs
    if any(value.is_initializer() for value in inputs):
        inputs[:] = [value for value in inputs if not value.is_initializer()]
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_DEFAULTS)


def fix_shapes(graph: ir.Graph, sizes: Mapping[str, int], shapes: Mapping[str, InputShape]) -> dict[str, int]:
    """Set dimensions by name, and then whole shapes by input.

    Returns the names of dimensions that now have one size in all the inputs that carried them, with that size.
    """
    names = {value: dim_names(value.shape) for value in graph.inputs}
    _fix_dims(graph, sizes)
    for input_name, shape in shapes.items():
        _fix_shape(_input(graph, input_name), shape)
    became: dict[str, set[int | ir.SymbolicDim]] = defaultdict(set)
    for value, old_names in names.items():
        for name, dim in zip(old_names, value.shape or (), strict=False):
            if name:
                became[name].add(dim)
    return {name: size for name, dims in became.items() if len(dims) == 1 and isinstance(size := dims.pop(), int)}


def dim_names(shape: ir.Shape | None) -> list[str | None]:
    return [None if isinstance(dim, int) else dim.value for dim in shape or ()]


def _input(graph: ir.Graph, name: str) -> ir.Value:
    required = [value for value in graph.inputs if not value.is_initializer()]
    if not name and len(required) == 1:
        return required[0]
    found = next((value for value in graph.inputs if value.name == name), None)
    if found is None:
        problem = f"the model has no input {name!r}" if name else "say which input the shape is for"
        raise UsageError(f"{problem}; its inputs are {listing(value.name for value in required)}")
    return found


def _fix_dims(graph: ir.Graph, sizes: Mapping[str, int]) -> None:
    names = {value: dim_names(value.shape) for value in graph.inputs}
    known = dict.fromkeys(name for dims in names.values() for name in dims if name)
    for name, size in sizes.items():
        if name not in known:
            raise UsageError(f"no input has a dimension {name!r}; the named ones are {listing(known)}")
        if _size(size, name) is None:
            raise UsageError(f"the dimension {name!r} cannot have the size {size!r}")
    for value, dims in names.items():
        if any(name in sizes for name in dims):
            _fix_shape(value, [sizes.get(name or "") for name in dims])


def _fix_shape(value: ir.Value, wanted: InputShape) -> None:
    if not isinstance(value.type, ir.TensorType):
        raise UsageError(f"the input {value.name!r} is not a tensor")
    if isinstance(wanted, str) or not isinstance(wanted, Collection):
        raise UsageError(f"the shape of {value.name!r} must be a list of sizes, not {wanted!r}")
    shape = ir.Shape([None] * len(wanted)) if value.shape is None else value.shape.copy()
    misfit = UsageError(f"the input {value.name!r} has the shape {shape}, which {list(wanted)} does not fit")
    if len(shape) != len(wanted):
        raise misfit
    for axis, (declared, given) in enumerate(zip(shape, wanted, strict=True)):
        dim = given if isinstance(given, str) else _size(given, value.name)
        if dim is not None:
            if isinstance(declared, int) and 0 <= declared != dim:
                raise misfit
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
