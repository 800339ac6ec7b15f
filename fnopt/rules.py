"""The API that the standard pass's rules are written in, for extensions and passes. docs/rules.md describes it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fnopt.graph.nodes import ABSENT, Node, Value
from fnopt.rewrite.analyses import analysis
from fnopt.rewrite.building import reshaped, transposed
from fnopt.rewrite.engine import RuleSet, apply_rules
from fnopt.rewrite.guards import guarded
from fnopt.rewrite.matching import both_orders, is_about, uniform, with_constant, with_scalar
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import Rule, Stage, rule

if TYPE_CHECKING:
    import onnx_ir as ir

    from fnopt.context import PassContext

__all__ = [
    "ABSENT",
    "Node",
    "Rewriter",
    "Rule",
    "RulePass",
    "Stage",
    "Value",
    "analysis",
    "both_orders",
    "is_about",
    "reshaped",
    "rule",
    "transposed",
    "uniform",
    "with_constant",
    "with_scalar",
]


class RulePass:
    """A pass that applies these rules and no others. It takes the options of the standard pass."""

    shares_working_graph = True

    def __init__(self, name: str, *rules: Rule) -> None:
        self.name, self._rules = name, guarded(rules)

    def rule_names(self) -> list[str]:
        return [rule.name for rule in self._rules]

    def run(self, model: ir.Model, context: PassContext) -> None:
        apply_rules(model, context, RuleSet(self._rules))
