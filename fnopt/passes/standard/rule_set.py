"""What the standard pass gives the engine to do, and the advice that it adds afterwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from fnopt import plugins
from fnopt.errors import PluginError
from fnopt.kernels.signature import first_opset_with
from fnopt.passes.standard.duplicates import duplicate_weights
from fnopt.passes.standard.rules import RULES
from fnopt.rewrite.engine import RuleSet
from fnopt.rewrite.guards import rules_of

_WORTH_AN_OPSET = ("HardSwish", "RotaryEmbedding")
"""The fusions that tests/benchmarks/fusions.py finds faster in each form that needs a later opset."""


def standard_rules() -> RuleSet:
    """Return the built-in rules and steps, followed by the rules of the installed extensions."""
    rules = list(RULES)
    rule_set = RuleSet(rules, {"merge_duplicate_weights": duplicate_weights}, inlining="inline_functions")
    for extension in plugins.extensions():
        for rule in rules_of(extension):
            if rule.name in rule_set.names:
                raise plugins.broken(extension, PluginError(f"another rule is called {rule.name!r} too: rename it"))
            rules.append(rule)
    return rule_set


def advice(model: ir.Model, missing_operators: Counter[str]) -> Iterator[str]:
    """Yield notes on the flags with which `model` would be optimized further."""
    if wanted := {op: count for op, count in missing_operators.most_common() if op in _WORTH_AN_OPSET}:
        opset = max(first_opset_with(op) or 0 for op in wanted)
        found = ", ".join(f"{count} {op}" for op, count in wanted.items())
        yield f"With --opset {opset}, groups of nodes would become standard operators: {found}."
    if defaults := sum(value.is_initializer() for value in model.graph.inputs):
        yield (
            f"{defaults} of the inputs have defaults, which a caller may override. "
            "If none does, --freeze-defaults lets them be optimized as constants."
        )
