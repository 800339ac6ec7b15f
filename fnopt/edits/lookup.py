"""Finding the values that a user names. A wrong name gets the right ones."""

from __future__ import annotations

import difflib

import onnx_ir as ir

from fnopt.errors import UsageError, listing


def find_input(graph: ir.Graph, name: str) -> ir.Value:
    """The name "" stands for the only input."""
    required = [value for value in graph.inputs if not value.is_initializer()]
    if not name and len(required) == 1:
        return required[0]
    found = next((value for value in graph.inputs if value.name == name), None)
    if found is None:
        problem = f"the model has no input {name!r}" if name else "say which input the shape is for"
        raise UsageError(f"{problem}; its inputs are {listing(_nearest_first(name, required))}")
    return found


def tensors_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
    return {value.name: value for value in values if value.name}


def find_tensor(graph: ir.Graph, name: str, by_name: dict[str, ir.Value]) -> ir.Value:
    if name in by_name:
        return by_name[name]
    if node := next((node for node in graph if node.name == name), None):
        raise UsageError(f"{name!r} is a node, and not a tensor; it computes {listing(v.name for v in node.outputs)}")
    if any(value.name == name for node in graph.all_nodes() for value in node.outputs):
        raise UsageError(f"the tensor {name!r} is inside a branch or a loop, where a model cannot be cut")
    others = difflib.get_close_matches(name, by_name, n=5) or by_name
    raise UsageError(
        f"the model has no tensor {name!r}; its outputs are {listing(value.name for value in graph.outputs)}, "
        f"and its tensors include {listing(others)}"
    )


def _nearest_first(name: str, values: list[ir.Value]) -> list[str]:
    known = [value.name or "" for value in values]
    return list(dict.fromkeys([*difflib.get_close_matches(name, known, n=1), *known]))
