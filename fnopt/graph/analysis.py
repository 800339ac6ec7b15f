"""The one way to get the working graph of a model, or of one of its functions."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from fnopt.graph.copying import fresh_copy
from fnopt.graph.from_ir import Promises, WorkingGraph
from fnopt.graph.functions import inlinable_functions
from fnopt.model.extra_fields import names_used_in_training

Operators: TypeAlias = Collection[tuple[str, str]]
"""Operators, each given by its domain and type."""

_QUANTIZATION_ANNOTATION = "quant_parameter_tensor_names"
_SPARE = "fnopt.spare_working_graph"


@dataclass
class _Spare:
    """An unused copy of a working graph, and the settings that it was built with."""

    settings: object = None
    graph: WorkingGraph | None = None


def working_graph(
    model: ir.Model,
    purpose: Literal["inspect", "rewrite", "run"],
    *,
    inline: bool = True,
    host_ops: Operators = (),
    control_nodes: Collection[str] = (),
    promises: Promises | None = None,
) -> WorkingGraph:
    """Build the working graph of `model`. Its values have no shapes until `Inference.derive` or the driver has run.

    A graph to "rewrite" keeps the values that training info or annotations name. Only a graph to "run" treats sparse
    tensors as constants, because reading one makes it dense. Nodes of `host_ops`, and the calls that are not inlined,
    are opaque: they need not mean what the specification says.
    """
    inlined = inlinable_functions(model, host_ops) if inline else {}
    called = {identifier[:2] for identifier in model.functions} - {identifier[:2] for identifier in inlined}
    opaque, kept_names = called.union(host_ops), _names_to_keep(model) if purpose == "rewrite" else set()
    settings, spare = (inlined, opaque, set(control_nodes), kept_names), model.graph.meta.get(_SPARE)
    assert spare is None or isinstance(spare, _Spare)
    if spare and spare.graph and spare.settings == settings:
        del model.graph.meta[_SPARE]
        spare.graph.promises = promises or Promises()
        return spare.graph
    working = WorkingGraph(
        model.graph,
        inline=inlined,
        opaque=opaque,
        control_nodes=control_nodes,
        kept_names=kept_names,
        ir_version=model.ir_version,
        sparse_is_constant=purpose == "run",
        promises=promises,
    )
    if spare and spare.settings is None and not working.has_sparse_tensors and not working.control_nodes:
        spare.settings, spare.graph = settings, fresh_copy(working, Promises())
    return working


def expect_two_analyses(model: ir.Model) -> None:
    """Have the next working graph of `model` copied for the one after it, which is quicker than building both.

    The graph and the functions that the model has now must not be edited in between.
    """
    model.graph.meta[_SPARE] = _Spare()


def function_graph(model: ir.Model, function: ir.Function, host_ops: Operators = ()) -> WorkingGraph:
    """Build the working graph of a function's body, with no assumption about what its callers pass."""
    opaque = {identifier[:2] for identifier in model.functions}.union(host_ops)
    return WorkingGraph(function.graph, opaque=opaque, is_function=True)


def call_graph(call: ir.Graph, function: ir.Function, host_ops: Operators) -> WorkingGraph:
    """Build a working graph to run from `call`, a graph whose only node calls `function`."""
    return WorkingGraph(call, inline={function.identifier(): function}, opaque=host_ops, sparse_is_constant=True)


def _names_to_keep(model: ir.Model) -> set[str]:
    """Return the names that training info or a quantization annotation mentions, although no node may read them."""
    graph = model.graph
    values = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
    annotated = ((value.name or "", value.meta.get(_QUANTIZATION_ANNOTATION)) for value in values)
    quantized = {name for own, parameters in annotated if parameters for name in (own, *parameters.values())}
    return names_used_in_training(model) | quantized
