"""Renaming a model's inputs and outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from fnopt.errors import UsageError, listing
from fnopt.graph.names import Names
from fnopt.model.extra_fields import names_used_in_training


def rename(model: ir.Model, new_names: Mapping[str, str]) -> None:
    """Rename them all at once, so that two can swap. An inner tensor that has a new name already gets another."""
    graph, trained = model.graph, names_used_in_training(model)
    interface = {value.name or "": value for value in (*graph.inputs, *graph.outputs)}
    for old, new in new_names.items():
        if old not in interface:
            raise UsageError(f"the model has no input or output {old!r} to rename; it has {listing(interface)}")
        if not (new and isinstance(new, str)):
            raise UsageError(f"{new!r} is no name for {old!r}")
        if trained & {old, new}:
            raise UsageError(f"{old!r} cannot be renamed to {new!r}, as the model's training info uses that name")
    counts = Counter(new_names.get(name, name) for name in interface)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise UsageError(f"after renaming, two of the inputs and outputs would be called {listing(twice)}")
    bodies = (graph, *graph.subgraphs())
    values = {v: None for each in bodies for v in (*each.inputs, *each.initializers.values(), *each.outputs)}
    values |= {value: None for node in graph.all_nodes() for value in node.outputs}
    names = Names([*(value.name for value in values), *counts])
    changes = {interface[old]: new for old, new in new_names.items()}
    for value in values:
        if value.name and value.name in new_names.values() and interface.get(value.name) is not value:
            changes[value] = names.claim(value.name)
    ir.convenience.rename_values(list(changes), list(changes.values()))
