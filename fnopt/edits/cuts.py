"""Cutting a model down to the part that computes the chosen outputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence

import onnx_ir as ir

from fnopt.errors import UsageError, listing
from fnopt.graph.from_ir import SUBGRAPH, graphs_in
from fnopt.model.extra_fields import names_used_in_training


def choose_outputs(model: ir.Model, names: Sequence[str], control_rets: Collection[str]) -> None:
    """Make these tensors the outputs, and remove the nodes that they do not need, which might not even run."""
    graph = model.graph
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
    graph.outputs[:] = [by_name[name] for name in dict.fromkeys(names)]
    trained = [by_name[name] for name in names_used_in_training(model) if name in by_name]
    roots = [value.producer() for value in (*graph.outputs, *trained)]
    needed = _with_ancestors(roots + [node for node in graph if node.name in control_rets])
    unneeded = [node for node in graph if node not in needed]
    for node in unneeded:
        for inner in (node, *(each for body in _bodies(node) for each in body.all_nodes())):
            inner.resize_inputs(0)
    graph.remove(unneeded)


def _with_ancestors(pending: list[ir.Node | None]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += (value.producer() for value in node.inputs if value is not None)
            for body in _bodies(node):
                pending += (*body, *(value.producer() for value in body.outputs))
    return found


def _bodies(node: ir.Node) -> list[ir.Graph]:
    attributes = (each for each in node.attributes.values() if each.type in SUBGRAPH)
    return [body for attribute in attributes for body in graphs_in(attribute)]
