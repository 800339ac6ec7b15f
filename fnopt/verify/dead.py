"""Finding the bodies of If and Loop nodes that no input can reach."""

from __future__ import annotations

from collections.abc import Collection

from fnopt.graph.copying import fresh_copy
from fnopt.graph.dims import Expr, static
from fnopt.graph.from_ir import Promises, WorkingGraph
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import Graph, Node, Value
from fnopt.graph.operators import RANDOM
from fnopt.verify.runs import PlannedModel

Axis = tuple[str, int]
"""An input's name, and one of its axes."""

_MOST_ROUNDS = 6


def dead_bodies(
    planned: PlannedModel, reached: Collection[Graph], nonempty: Collection[Axis], one_size_per_name: bool
) -> set[Graph]:
    """Return the unreached bodies whose node has run, and has a condition that is the same on every input.

    The axes in `nonempty` are taken never to have the size 0.
    """
    working = fresh_copy(planned.working, Promises(one_size_per_name=one_size_per_name))
    _derive_shapes(working, nonempty)
    varying = set[Value]((*working.graph.inputs, *working.graph.defaults))
    _find_varying(working.graph, varying)
    # A node and its copy have the same position.
    decided = {node.position for node in working.graph.walk() if node.bodies and _is_decided(node, varying)}
    return {
        body
        for node in planned.graph.walk()
        if node.position in decided and (node.graph.parent is None or node.graph in reached)
        for body in node.subgraphs()
        if body not in reached
    }


def _derive_shapes(working: WorkingGraph, nonempty: Collection[Axis]) -> None:
    inference = Inference(working)
    inference.bind_inputs()
    for value in working.graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            if (value.name, axis) in nonempty and isinstance(dim, Expr) and dim.atom:
                dim.atom.low = 1
    inference.derive(_MOST_ROUNDS)


def _find_varying(graph: Graph, varying: set[Value]) -> None:
    """Add the values that may differ from one input to another."""
    for node in graph.nodes:
        for body in node.subgraphs():
            varying.update(body.inputs)
            _find_varying(body, varying)
        if not node.op or node.op in RANDOM or not varying.isdisjoint(node.reads()):
            varying.update(value for value in node.outputs if static(value.items) is None)


def _is_decided(node: Node, varying: set[Value]) -> bool:
    deciding = {"If": node.inputs[:1], "Loop": node.inputs[:2]}.get(node.op_type)
    return deciding is not None and varying.isdisjoint(deciding)
