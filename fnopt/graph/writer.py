"""The rules on names and scopes for writing a working graph out, whether to onnx_ir or to a proto."""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import onnx_ir as ir

from fnopt.graph.names import Names
from fnopt.graph.nodes import Graph, Node, Value

Written = TypeVar("Written")
"""What stands for a value in the output format."""


class GraphWriter(abc.ABC, Generic[Written]):
    """Gives each value a unique name, and says where Identity nodes are needed. A subclass builds the output.

    The subgraphs of an unknown operator are sealed: they keep their names, as the operator may look values up by name.
    """

    def __init__(self, nodes: Iterable[Node], reserved: Iterable[str | None]) -> None:
        """`nodes` are the outermost ones to be written. Only a declared value may get a `reserved` name."""
        self.bodies = list(_bodies_within(nodes))
        self.sealed_names = {body: _source_names(body) for body in self.bodies if body.sealed_scope()}
        """The names that each sealed graph has yet to give out again. No outer value gets them."""
        self.names = Names(itertools.chain(reserved, *self.sealed_names.values()))
        self.values: dict[Value, Written] = {}

    @abc.abstractmethod
    def new_value(self, name: str, value: Value, declared: ir.Value | None) -> Written:
        """Make what stands for `value` under `name`, described as `declared` is."""

    @abc.abstractmethod
    def name_of(self, written: Written) -> str | None: ...

    def may_take_name(self, value: Value, declared: ir.Value) -> bool:
        """Tell whether `value` may itself be the output `declared`, with no Identity node in between."""
        return True

    def claim(self, name: str, graph: Graph | None) -> str:
        """Return `name` if it is free or belongs to the sealed `graph`, or else a similar name that is free."""
        if graph is not None and name in self.sealed_names.get(graph, ()):
            self.sealed_names[graph].remove(name)
            return name
        return self.names.claim(name)

    def value(self, value: Value, graph: Graph | None) -> Written:
        """Return what stands for `value`. On the first call, it is named as a value of `graph`."""
        if value not in self.values:
            name, node = value.name, value.producer
            if name is None:
                name = f"{node.name or node.op_type}_output" if node else "constant"
            self.values[value] = self.new_value(name and self.claim(name, graph), value, value.origin)
        return self.values[value]

    def name_outputs(
        self,
        body: Graph | None,
        nodes: Sequence[Node],
        inputs: Iterable[Value],
        outputs: Iterable[tuple[Value, ir.Value | None]],
    ) -> tuple[list[Written], list[tuple[Value, Written]]]:
        """Name the outputs of `body`, or with None of the outermost graph. Each comes with its declaration, if any.

        Returns the outputs, and the Identity nodes to add at the end for values that have another name or scope.
        """
        named = {value.origin: self.values[value] for value in inputs}
        own, inner_names = set(nodes), self._sealed_names_within(nodes)
        results, copies = [], []
        for value, declared in outputs:
            if declared is None or declared not in named:
                name = (declared.name if declared else None if body else value.name) or "result"
                name = name if body is None and declared else self.claim(name, body)
                named[declared] = self.new_value(name, value, declared)
                is_own = value.producer in own or (body is None and declared and value.tensor is not None)
                if is_own and declared is not None:
                    # Under this name, the value might now come before a subgraph that defines the name too.
                    is_too_early = name in inner_names and value.origin is not declared
                    is_own = not is_too_early and self.may_take_name(value, declared)
                if is_own and value not in self.values:
                    self.values[value] = named[declared]
                else:
                    copies.append((value, named[declared]))
            results.append(named[declared])
        return results, copies

    @contextlib.contextmanager
    def entering(self, body: Graph) -> Iterator[list[tuple[Written, Written]]]:
        """While `body` is written, rename the outer values that its own names hide.

        Yields the source and the result of each Identity node that must come before the body's node.
        """
        outer, copies = {}, []
        if body in self.sealed_names:
            outer = {value: self.values[value] for value in body.reads() if value in self.values}
            hiding = self.sealed_names[body] | self._sealed_names_within(body.nodes)
            for value, written in outer.items():
                if (name := self.name_of(written)) and name in hiding:
                    self.values[value] = self.new_value(self.names.claim(name), Value(), None)
                    copies.append((written, self.values[value]))
        yield copies
        self.values.update(outer)

    def _sealed_names_within(self, nodes: Iterable[Node]) -> set[str]:
        bodies = _bodies_within(nodes) if self.sealed_names else ()
        return {name for body in bodies for name in self.sealed_names.get(body, ())}


def holds_list_of_graphs(node: Node, attribute: str) -> bool:
    return any(each.name == attribute and each.type == ir.AttributeType.GRAPHS for each in node.attributes)


def _bodies_within(nodes: Iterable[Node]) -> Iterator[Graph]:
    for body in (body for node in nodes if node.bodies and node.alive for body in node.subgraphs()):
        yield body
        yield from _bodies_within(body.nodes)


def _source_names(graph: Graph) -> set[str]:
    """Return the names that the source model gave to the graph's own values."""
    if graph.origin is None:
        return set()
    main = graph
    while main.parent is not None:
        main = main.parent
    computed = {value.name for node in graph.origin for value in node.outputs}
    # A graph that came out of a function may compute a name that the main graph has as an input, and must not.
    names = computed.difference(value.name for value in main.inputs)
    return {name for name in (*names, *graph.origin.initializers, *(v.name for v in graph.origin.inputs)) if name}
