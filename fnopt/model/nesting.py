"""How deep a model's subgraphs and calls nest, and how many nodes the calls stand for."""

from __future__ import annotations

import graphlib
from collections import Counter
from dataclasses import dataclass
from typing import TypeAlias

import onnx

from fnopt.errors import ModelError
from fnopt.limits import MOST_CALLED_NODES, MOST_NESTED_CALLS, MOST_NESTED_GRAPHS
from fnopt.model.walk import Body, bodies_of

TOO_DEEP = f"it is nested too deep: the limit is {MOST_NESTED_GRAPHS} levels of subgraphs, and 100 of protobuf messages"

_Uses: TypeAlias = Counter[tuple[tuple[str, str, str], int]]
"""How often each operator or function stands in a body, at each depth of subgraphs."""


@dataclass
class _Extent:
    """The size and depth of a graph or function, with its calls inlined."""

    nodes: int = 0
    graph_depth: int = 0
    call_depth: int = 0


def check_nesting(proto: onnx.ModelProto) -> None:
    """Raise ModelError past a limit of nesting, so that later code can safely recurse and inline calls."""
    uses = {(f.domain, f.name, f.overload): _uses(f) for f in proto.functions}
    if len(uses) < len(proto.functions):
        raise ModelError("two of its functions have the same domain and name")
    callees = {caller: {callee for callee, _ in used if callee in uses} for caller, used in uses.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        chain = " -> ".join(repr(name) for _, name, _ in reversed(error.args[1]))
        raise ModelError(f"a function is recursive: {chain}") from None
    extents: dict[tuple[str, str, str], _Extent] = {}

    def extent_of(used: _Uses, own_nodes_count: bool) -> _Extent:
        total = _Extent()
        for (operator, depth), count in used.items():
            inner = extents.get(operator)
            total.nodes += count * (own_nodes_count + (inner.nodes if inner else 0))
            total.graph_depth = max(total.graph_depth, depth + (inner.graph_depth if inner else 0))
            total.call_depth = max(total.call_depth, inner.call_depth + 1 if inner else 0)
        if total.graph_depth > MOST_NESTED_GRAPHS:
            raise ModelError(TOO_DEEP)
        if total.call_depth > MOST_NESTED_CALLS:
            raise ModelError(f"its functions call one another deeper than the limit of {MOST_NESTED_CALLS}")
        if total.nodes > MOST_CALLED_NODES:
            raise ModelError(f"the calls of its functions expand to more than the limit of {MOST_CALLED_NODES:,} nodes")
        return total

    for function in order:
        extents[function] = extent_of(uses[function], own_nodes_count=True)
    extent_of(_uses(proto.graph), own_nodes_count=False)


def _uses(body: Body) -> _Uses:
    uses: _Uses = Counter()
    pending = [(body, 0)]
    for graph, depth in pending:  # grows as subgraphs turn up
        if depth > MOST_NESTED_GRAPHS:
            raise ModelError(TOO_DEEP)
        for node in graph.node:
            uses[(node.domain, node.op_type, node.overload), depth] += 1
            pending += ((inner, depth + 1) for inner in bodies_of(node))
    return uses
