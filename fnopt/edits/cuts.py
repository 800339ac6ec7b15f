"""Cutting a model down to the part between the chosen inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from fnopt.edits.analysis import Analysis, analyze
from fnopt.edits.lookup import find_tensor, tensors_by_name
from fnopt.errors import UsageError, listing
from fnopt.graph.from_ir import SUBGRAPH, graphs_in
from fnopt.graph.names import Names
from fnopt.graph.spelling import UNKNOWN, Speller
from fnopt.model.extra_fields import names_used_in_training

_TYPES = {dtype.name.lower(): dtype for dtype in ir.DataType if dtype}
_TYPES |= {"float32": ir.DataType.FLOAT, "float64": ir.DataType.DOUBLE}


def choose_outputs(model: ir.Model, names: Sequence[str], control_rets: Collection[str]) -> None:
    """Make these tensors the outputs, and remove the nodes that they do not need, which might not even run."""
    if not names:
        raise UsageError("the list of outputs is empty")
    model.graph.outputs[:] = _typed_tensors(model, names)[0]
    remove_unneeded(model, control_rets)


def start_at(model: ir.Model, names: Sequence[str], control_rets: Collection[str], notes: list[str]) -> None:
    """Make these tensors inputs, and remove the nodes and the inputs that only they needed."""
    graph, (chosen, analysis) = model.graph, _typed_tensors(model, names, needs_analysis=True)
    assert analysis is not None
    speller, taken = Speller(analysis.working.graph.inputs), Names(tensors_by_name(graph))
    were_read, starts = [value for value in graph.inputs if value.uses()], []
    for old in chosen:
        new = old if old.producer() is None else ir.Value(name=old.name, type=old.type, doc_string=old.doc_string)
        if not old.is_graph_input():
            derived = speller.shape(analysis.working.values[old])
            new.shape = old.shape if derived is None else ir.Shape([None if d == UNKNOWN else d for d in derived])
            graph.initializers.pop(new.name or "", None)
            new.const_value = None
            graph.inputs.append(new)
        if new is not old:
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            old.name = taken.claim(old.name or "")  # Its node may stay for another output.
        starts.append(new)
    remove_unneeded(model, control_rets)
    if unread := [value.name for value in starts if not (value.uses() or value.is_graph_output())]:
        raise UsageError(f"once the model starts at {listing(names)}, no output depends on {listing(unread)}")
    for value in were_read:
        if not (value.uses() or value.is_graph_output()):
            graph.inputs.remove(value)
            graph.initializers.pop(value.name or "", None)
    if kept := [
        value.name for value in were_read if value.uses() and value not in starts and not value.is_initializer()
    ]:
        notes.append(f"The outputs also depend on the inputs {listing(kept)}, which therefore stay.")


def without_type(name: str, graph: ir.Graph) -> tuple[str, ir.DataType | None]:
    """Split `NAME:TYPE`, unless a tensor has that very name."""
    stem, _, suffix = name.rpartition(":")
    return (stem, _TYPES[suffix]) if suffix in _TYPES and name not in tensors_by_name(graph) else (name, None)


def remove_unneeded(model: ir.Model, control_rets: Collection[str]) -> None:
    """Remove the nodes and the constants that no output, control node or training step needs."""
    graph, by_name = model.graph, tensors_by_name(model.graph)
    trained = [by_name[name] for name in names_used_in_training(model) if name in by_name]
    roots = [value.producer() for value in (*graph.outputs, *trained)]
    needed = _with_ancestors(roots + [node for node in graph if node.name in control_rets])
    unneeded, constants = (
        [node for node in graph if node not in needed],
        [v for v in graph.initializers.values() if v.uses()],
    )
    for node in unneeded:
        for inner in (node, *(each for body in _bodies(node) for each in body.all_nodes())):
            inner.resize_inputs(0)
    graph.remove(unneeded)
    for value in constants:
        if not (value.uses() or value.is_graph_input() or value.is_graph_output() or value in trained):
            del graph.initializers[value.name or ""]


def _typed_tensors(
    model: ir.Model, names: Sequence[str], *, needs_analysis: bool = False
) -> tuple[list[ir.Value], Analysis | None]:
    """Find the tensors, and give each a type: the derived one, or else the one that the user has put after its name."""
    by_name = tensors_by_name(model.graph)
    given = {
        find_tensor(model.graph, stem, by_name): dtype for stem, dtype in (without_type(n, model.graph) for n in names)
    }
    if not needs_analysis and all(value.type and dtype is None for value, dtype in given.items()):
        return list(given), None
    analysis = analyze(model, learns=False)
    analysis.spread_types()
    for value, dtype in given.items():
        derived = analysis.working.values[value]
        if dtype and derived.dtype and derived.dtype != dtype:
            raise UsageError(
                f"the tensor {value.name!r} is of the type {derived.dtype.name.lower()}, which a cut keeps"
            )
        if found := derived.dtype or dtype:
            value.type = value.type or ir.TensorType(found)
        elif derived.type is not None:
            value.type = ir.serde.deserialize_type_proto_for_type(derived.type)
        if value.type is None:
            raise UsageError(
                f"the type of {value.name!r} cannot be derived, as an unknown operator comes before it; "
                f"give it after the name, as in {value.name}:float32"
            )
    return list(given), analysis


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
