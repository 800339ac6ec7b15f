"""Numbers that are equal for two bodies, of one model or of two, only if they compute the same in the same way."""

from __future__ import annotations

from collections.abc import Collection, Hashable

import xxhash

from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.model.lists import attribute_key, value_key


class Fingerprints:
    def __init__(self, compared: Collection[Graph]) -> None:
        """A value that the main graph or a body in `compared` reads is checked there, and counts by its name alone."""
        self._compared = compared
        self._numbers: dict[Hashable, int] = {}
        self._of_values: dict[Value, int] = {ABSENT: -1}

    def of(self, body: Graph) -> int:
        pending = list(body.outputs)
        while pending:
            value = pending[-1]
            node = None if value in self._of_values or self._is_checked(value) else value.producer
            if node and (unknown := [operand for operand in node.inputs if operand not in self._of_values]):
                pending += unknown
            elif pending.pop() not in self._of_values:
                self._of_values[value] = self._of_result(node, value) if node else self._number(_leaf_key(value))
        return self._number((len(body.inputs), *map(self._of_values.__getitem__, body.outputs)))

    def _of_result(self, node: Node, value: Value) -> int:
        operands = tuple(map(self._of_values.__getitem__, node.inputs))
        if node.op == "Identity":
            return operands[0]
        settings = frozenset(attribute_key(each) for each in node.attributes if each.name not in node.bodies)
        bodies = frozenset((name, *map(self.of, graphs)) for name, graphs in node.bodies.items())
        version = node.signature and node.signature.since
        return self._number((node.domain, node.op_type, version, settings, bodies, operands, node.outputs.index(value)))

    def _is_checked(self, value: Value) -> bool:
        """Tell whether the value leads to an output through nodes that have run."""
        values, seen = [] if value.made_by("Identity") else [value], {value}
        while values:
            for node, _ in values.pop().uses:
                if node.graph.parent is None or node.graph in self._compared:
                    if node is node.graph.result:
                        return True
                    values += (fresh := [output for output in node.outputs if output not in seen])
                    seen.update(fresh)
        return False

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _leaf_key(value: Value) -> Hashable:
    if value.tensor is not None:
        key = value_key(value.tensor)
        return (*key[:2], xxhash.xxh3_128_digest(key[2])) if isinstance(key, tuple) else repr(value.array().tolist())
    graph, depth = value.graph, 0
    if graph is None or graph.parent is None or value not in graph.inputs:
        return "named", value.name
    place = graph.inputs.index(value)
    while graph := graph.parent:
        depth += 1
    return "argument", depth, place
