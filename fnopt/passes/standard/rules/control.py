"""Rules for an If whose condition is known, or whose branches give the same value."""

from __future__ import annotations

from fnopt.graph.dims import static
from fnopt.graph.nodes import Node, Value
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule


@rule("If")
def inline_known_branch(node: Node, rewriter: Rewriter) -> list[Value] | None:
    """if(true, a, b) = a"""
    condition = static(node.inputs[0].items)
    if condition is None or len(condition) != 1:
        return None
    (branch,) = node.bodies["then_branch" if condition[0] else "else_branch"]
    return None if branch.defaults else rewriter.lift(branch)


@rule("If")
def hoist_common_result(node: Node, rewriter: Rewriter) -> dict[Value, Value]:
    """if(c, x, x) = x"""
    first, second = node.subgraphs()
    return {output: a for output, a, b in zip(node.outputs, first.outputs, second.outputs, strict=True) if a is b}
