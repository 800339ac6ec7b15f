"""The types and shapes of a model's inner tensors. A model need not declare them, but a rule is told them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

import fnopt
from fnopt.passes.tune.editor import is_constant, nodes_of
from fnopt.rules import Node, Rewriter, RulePass, rule


@dataclass(frozen=True)
class Facts:
    dtype: ir.DataType | None
    shape: Sequence[object] | None


def describe_values(model: ir.Model) -> dict[ir.Value, Facts]:
    """Return what can be derived of each value that a standard node reads or writes."""
    by_name: dict[str | None, dict[object, Facts]] = defaultdict(dict)

    @rule()
    def note_facts(node: Node, rewriter: Rewriter) -> None:
        for value in (*node.inputs, *node.outputs):
            by_name[value.name][value] = Facts(value.dtype, value.shape)

    RulePass("facts", note_facts).run(model.clone(), fnopt.PassContext())
    described = {}
    for value in (
        each for node in nodes_of(model.graph) for each in (*node.inputs, *node.outputs) if each and each.name
    ):
        if value.const_value is not None:
            described[value] = Facts(value.const_value.dtype, value.const_value.shape.numpy())
        elif len({facts.dtype for facts in by_name[value.name].values()}) == 1:  # Two branches may use one name.
            described[value] = next(iter(by_name[value.name].values()))
    return described


def has_named_weights(model: ir.Model) -> bool:
    """Tell whether a layer's weight must keep its name and data. Rules are not shown such a one as a constant."""
    weights, named = model.graph.initializers, list[str]()

    @rule("MatMul", "Gemm", "Conv", "Gather")
    def note_weights(node: Node, rewriter: Rewriter) -> None:
        variables = (value.name or "" for value in node.inputs if value.tensor is None and value.producer is None)
        named.extend(name for name in variables if is_constant(weights.get(name)))

    RulePass("weights", note_weights).run(model.clone(), fnopt.PassContext())
    return bool(named)
