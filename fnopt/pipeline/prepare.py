"""The changes that the caller asks for, which apply whichever pass follows."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from fnopt.errors import UsageError, listing
from fnopt.graph.functions import inlinable_functions
from fnopt.graph.inference import Inference
from fnopt.graph.pack import refreshed_shape
from fnopt.graph.unpack import Unit
from fnopt.pipeline.opset import raise_opset
from fnopt.pipeline.request import Changes, InputShape


def prepare(model: ir.Model, changes: Changes, control_rets: Collection[str], notes: list[str]) -> ir.Model:
    """Apply `changes` to a model that is ours to edit."""
    graph = model.graph
    if changes.freeze_defaults and any(value.is_initializer() for value in graph.inputs):
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
    _fix_dims(graph, changes.dims)
    for name, shape in changes.input_shapes.items():
        _fix_shape(_input(graph, name), shape)
    if changes.outputs is not None:
        _choose_outputs(graph, changes.outputs)
    if changes.input_shapes or changes.dims or changes.outputs is not None:
        describe_outputs(model, graph.outputs, notes)
    if changes.opset is None:
        return model
    return raise_opset(model, changes.opset, control_rets, notes, exact=changes.exact_opset)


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
    if not sizes:
        return
    names = {
        value: [None if isinstance(dim, int) else dim.value for dim in value.shape or ()] for value in graph.inputs
    }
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


def _choose_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
    by_name = {value.name: value for value in values if value.name}
    if not names:
        raise UsageError("the list of outputs is empty")
    for name in names:
        if name not in by_name:
            others = difflib.get_close_matches(name, by_name, n=5) or by_name
            raise UsageError(
                f"the model has no tensor {name!r}; its outputs are {listing(value.name for value in graph.outputs)}, "
                f"and its tensors include {listing(others)}"
            )
    exposed = [by_name[name] for name in dict.fromkeys(names)]
    graph.outputs[:] = exposed


def describe_outputs(model: ir.Model, outputs: Sequence[ir.Value], notes: list[str]) -> None:
    """Give these outputs the types and shapes that follow from the inputs."""
    unit = Unit(model.graph, inline=inlinable_functions(model), ir_version=model.ir_version)
    inference = Inference(unit)
    for _ in range(2):  # what the first pass learns about sizes can fix more of them
        inference.bind_inputs()
        inference.infer_graph(unit.graph)
    for output in outputs:
        derived = unit.values[output]
        if derived.dtype is not None and output.type is None:
            output.dtype = derived.dtype
        if derived.shape is not None and not output.is_graph_input():
            output.shape = refreshed_shape(derived, output.shape)
        if output.type is None:
            notes.append(f"The type of the output {output.name!r} cannot be derived, so the model does not declare it.")
    for node, reason in list(inference.conflicts.items())[:1]:
        notes.append(f"With these shapes the {node.op_type} node {node.name!r} cannot run: {reason}.")
