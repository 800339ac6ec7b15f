"""Naming new nodes after those that they replace, so that a profile or a compiler's log leads back to the source."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence

from fnopt.graph.nodes import Node
from fnopt.graph.operators import BROADCASTING, VIEWS

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MINOR = {*BROADCASTING, *VIEWS, "Cast", "Concat", "Expand", "Gather", "Identity", "IsNaN", "Neg", "Shape", "Slice"}
_MINOR |= {"Split", "Sqrt", "Transpose"}


def hand_down_names(dead: Sequence[Node], added: Sequence[Node]) -> None:
    """Give each new node the name of a dead one of its operator, or if it is a fusion, that of its main node."""
    by_op: dict[str, deque[Node]] = defaultdict(deque)
    for node in sorted(dead, key=lambda node: node.position):
        if node.name:
            by_op[node.op].append(node)
    fused = []
    for node in added:
        if by_op[node.op]:
            node.name = by_op[node.op].popleft().name
        elif node.op not in _MINOR and not node.bodies:
            fused.append(node)
    major = [node for op, nodes in by_op.items() if op not in _MINOR for node in nodes]
    major.sort(key=lambda node: (node.op in _LAYERS, node.position))
    for node, main in zip(reversed(fused), reversed(major), strict=False):
        node.name = main.name
