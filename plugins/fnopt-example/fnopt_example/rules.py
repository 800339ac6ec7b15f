import fnopt
from fnopt.rules import Node, Rewriter, Rule, Value, rule


@rule("Cos", "Cosh")
def drop_sign(node: Node, rewriter: Rewriter) -> Value | None:
    """cos(-x) = cos(x)"""
    inner = node.inputs[0].made_by("Neg", "Abs")
    return inner and rewriter.like(node, inner.inputs[0])


@fnopt.hookimpl
def fnopt_rules() -> list[Rule]:
    return [drop_sign]
