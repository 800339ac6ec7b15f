"""Rules that remove an expansion which broadcasting would do anyway."""

from __future__ import annotations

import numpy as np

from fnopt.graph.dims import with_rank
from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import BROADCASTING
from fnopt.passes.standard.exactness import has_one_right_result
from fnopt.rewrite.rewriter import Rewriter
from fnopt.rewrite.rule import rule

_MOST_OPERANDS = 8
"""Each try infers the shape from all of them."""


@rule(*BROADCASTING, "Expand")
def broadcast_instead(node: Node, rewriter: Rewriter) -> Value | None:
    """expand(x, s) + y = x + y, where y is wide enough to give the same shape"""
    if node.output.shape is None or len(node.inputs) > _MOST_OPERANDS:
        return None
    if rewriter.exact and not has_one_right_result(node):
        return None
    if node.op in ("Max", "Min", "Sum", "Mean") and rewriter.opset < 8:  # they did not broadcast yet
        return None
    for index, value in enumerate(node.inputs[:1] if node.op == "Expand" else node.inputs):
        source = value.producer
        if source is None or source.op not in ("Expand", "ConstantOfShape") or value.dtype is None:
            continue
        if source.op == "Expand":
            narrow = source.inputs[0]
        else:
            fill = source.attrs["value"].numpy() if "value" in source.attrs else 0
            narrow = rewriter.constants.of_array(np.reshape(fill, ()), value.dtype)
        result = rewriter.like(node, *node.inputs[:index], narrow, *node.inputs[index + 1 :])
        if result.shape == node.output.shape:
            return result
    return None


@rule("Expand")
def fix_expand_target(node: Node, rewriter: Rewriter) -> Value | None:
    """expand(x, [shape(x)[0], 4]) = expand(x, [1, 4])"""
    before, after = node.inputs[0].shape, node.output.shape
    if before is None or after is None or node.inputs[1].tensor is not None:
        return None
    pairs = zip(with_rank(before, len(after)), after, strict=True)
    target = [1 if new == old else new if old == 1 else None for old, new in pairs]
    return rewriter.add("Expand", node.inputs[0], shape=target) if all(isinstance(d, int) for d in target) else None
