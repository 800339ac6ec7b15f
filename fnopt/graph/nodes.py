"""Values, nodes and graphs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, final

import onnx
import onnx_ir as ir

from fnopt.graph.dims import Shape, static
from fnopt.kernels.signature import Signature
from fnopt.model.weights import LARGE, Array

CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")


@final
class Value:
    """A tensor or other value, with its type and shape as far as they hold for every valid input of the model."""

    __slots__ = (
        "_array",
        "dtype",
        "graph",
        "items",
        "name",
        "nbytes",
        "origin",
        "producer",
        "shape",
        "tensor",
        "type",
        "uses",
    )

    def __init__(self, producer: Node | None = None, origin: ir.Value | None = None) -> None:
        self.producer = producer
        self.origin = origin
        """The value of the source model that this one stands for."""
        self.name = origin.name if origin else None
        self.graph: Graph | None = None
        """The graph that this is an input or a fixed initializer of. Constants belong to none."""
        self.uses: dict[tuple[Node, int], None] = {}
        self.dtype: ir.DataType | None = None
        """None if it is unknown, or if this is no tensor."""
        self.type: onnx.TypeProto | None = None
        """The type, without shapes, of a sequence or other value that is no tensor."""
        self.shape: Shape | None = None
        self.items: Shape | None = None
        """The elements of a small tensor of integers or booleans, flattened."""
        self.tensor: ir.TensorProtocol | None = None
        """The data of a constant."""
        self.nbytes = 0
        """The size of that data."""
        self._array: Array | None = None

    def __repr__(self) -> str:
        return f"Value({self.name!r}, {self.dtype}, {self.shape})"

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def array(self) -> Array:
        """Return the data of a constant. A large one is read or computed anew on each call."""
        if self._array is not None:
            return self._array
        assert self.tensor is not None
        array = self.tensor.numpy()
        if array.nbytes < LARGE:
            self._array = array
        return array

    def scalar(self) -> Any:
        """Return the element of a one-element constant of any rank, or else None."""
        if self.tensor is None or self.shape is None or any(dim != 1 for dim in self.shape):
            return None
        return self.array().item()

    def reader(self) -> Node | None:
        """Return the only node that reads this value, if it is in the same graph as the producer, or else None."""
        if len(self.uses) != 1 or self.producer is None:
            return None
        ((node, _),) = self.uses
        return node if node.graph is self.producer.graph else None

    def made_by(self, *ops: str) -> Node | None:
        """Return the producer if its operator is one of `ops`, or else None."""
        producer = self.producer
        return producer if producer is not None and producer.op in ops else None

    def only_from(self, *ops: str) -> Node | None:
        """Return the producer if its operator is one of `ops` and this value has only one reader, or else None."""
        producer = self.producer
        return producer if producer is not None and producer.op in ops and self.reader() else None


ABSENT = Value()
"""Stands for an optional input that is left out."""

UNLISTED = -1
"""Marks a node that is new to its graph, so that a sweep in progress would not come by."""


@final
class Node:
    """An operation. Only its inputs ever change: a rule builds new nodes rather than editing one."""

    __slots__ = (
        "alive",
        "attributes",
        "attrs",
        "bodies",
        "graph",
        "inferred",
        "inputs",
        "name",
        "op",
        "origin",
        "outputs",
        "position",
        "revision",
        "signature",
        "swept",
    )

    def __init__(
        self, graph: Graph, signature: Signature | None, inputs: Sequence[Value], attrs: dict[str, Any], position: int
    ) -> None:
        self.graph = graph
        self.signature = signature
        self.op = signature.name if signature else ""
        """The operator, such as "Relu" or "com.microsoft.Gelu". It is "" for a node that rules must leave alone."""
        self.inputs = list(inputs)
        self.outputs: list[Value] = []
        self.attrs = attrs
        """The attributes' values, defaults included."""
        self.attributes: Sequence[ir.Attr] = ()
        """The attributes as they are to be written."""
        self.bodies: dict[str, list[Graph]] = {}
        self.position = position
        """Never less than that of a node that this one depends on."""
        self.name: str | None = None
        self.origin: ir.Node | None = None
        """The node of the source model that this one is, or replaces."""
        self.alive = True
        self.inferred = -1
        """The version of the knowledge about sizes that the outputs' shapes rest on; -1 once an input has changed."""
        self.revision = 0
        """Rises whenever an input is replaced, or its type or shape changes."""
        self.swept = UNLISTED
        """The last sweep of the driver that came by."""
        for index, value in enumerate(self.inputs):
            if value is not ABSENT:
                value.uses[self, index] = None

    def __repr__(self) -> str:
        return f"Node({self.op or 'opaque'}, {self.name!r})"

    @property
    def op_type(self) -> str:
        """The operator's name, also where the node is opaque."""
        return self.signature.op if self.signature else self.origin.op_type if self.origin else ""

    @property
    def domain(self) -> str:
        return self.signature.domain if self.signature else self.origin.domain if self.origin else ""

    @property
    def full_op_type(self) -> str:
        """The operator's name with its domain before it, unless that is the default one."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def is_standard(self) -> bool:
        """Whether the node is a well-formed use of an operator that ONNX specifies in the default domain."""
        return self.signature is not None and self.signature.is_standard

    @property
    def label(self) -> str:
        """The name by which messages refer to the node."""
        return self.name or next((value.name for value in self.outputs if value.name), self.op_type)

    def describe(self) -> str:
        return f"the {self.full_op_type} node {self.label!r}"

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def named_outputs(self) -> list[Value]:
        """The outputs, without the optional ones that are left out."""
        return [value for value in self.outputs if value.name != ""]

    def input(self, index: int) -> Value:
        return self.inputs[index] if index < len(self.inputs) else ABSENT

    def operand(self, name: str) -> Value:
        """Return the input that the specification calls `name`, or ABSENT."""
        assert self.signature is not None
        return self.input(self.signature.inputs.get(name, len(self.inputs)))

    def dims(self, name: str) -> Shape | None:
        """Return a list of sizes that is an attribute or an input, by opset. It is () if absent, None if unknown."""
        if name in self.attrs:
            return tuple(self.attrs[name])
        value = self.operand(name)
        if value.items is None and value.tensor is not None:
            return tuple(value.array().ravel().tolist())
        return () if value is ABSENT else value.items

    def ints(self, name: str) -> tuple[int, ...] | None:
        """Like `dims`, but return None unless the sizes are all numbers."""
        return static(self.dims(name))

    def input_changed(self) -> None:
        """Mark all that was derived from the node's inputs as out of date."""
        self.inferred = -1
        self.revision += 1

    def adopt(self, bodies: dict[str, list[Graph]]) -> None:
        self.bodies = bodies
        for body in self.subgraphs():
            body.owner = self

    def subgraphs(self) -> Iterator[Graph]:
        for graphs in self.bodies.values():
            yield from graphs

    def reads(self) -> Iterator[Value]:
        """Iterate over the node's inputs, and over all the values that its subgraphs read."""
        if not self.bodies:
            return iter(self.inputs)
        return itertools.chain(self.inputs, *(body.reads() for body in self.subgraphs()))


class Graph:
    """A main graph, a subgraph or a function's body."""

    def __init__(self, origin: ir.Graph | None, parent: Graph | None) -> None:
        self.origin = origin
        self.parent = parent
        self.owner: Node | None = None
        """The node that has it as a subgraph."""
        self.inputs: list[Value] = []
        self.defaults: list[Value] = []
        """Initializers that are not constants: a caller or a training step may replace them."""
        self.nodes: list[Node] = []
        """In no particular order, and with dead ones among them."""
        self.result = Node(self, None, (), {}, 0)
        """Reads the graph's outputs, and after them all else that must survive, so that rules need no case for them."""
        self.output_count = 0

    @property
    def outputs(self) -> list[Value]:
        return self.result.inputs[: self.output_count]

    def sealed_scope(self) -> Graph | None:
        """Return the innermost subgraph of an unknown operator that is or contains this graph, or None.

        Such an operator may find its subgraph's inputs and outputs by name, and may hide the outer graph from it.
        """
        graph: Graph | None = self
        while graph is not None and graph.owner is not None:
            if graph.owner.domain or graph.owner.op_type not in CONTROL_FLOW:
                return graph
            graph = graph.parent
        return None

    def encloses(self, other: Graph | None) -> bool:
        """Tell whether `other` is this graph or lies within it."""
        while other is not None and other is not self:
            other = other.parent
        return other is self

    def reads(self) -> Iterator[Value]:
        """Iterate over all the values that the graph's nodes and outputs read, in subgraphs too."""
        return (value for node in (*self.nodes, self.result) if node.alive for value in node.reads())

    def captures(self) -> list[Value]:
        """Return the values, other than constants, that the graph reads from the graphs around it."""
        homes = {value: value.producer.graph if value.producer else value.graph for value in self.reads()}
        return [value for value, home in homes.items() if home is not None and not self.encloses(home)]

    def sort(self) -> list[Node]:
        """Drop the dead nodes, put each of the others after those that it depends on, and return them."""
        ordered: list[Node] = []
        seen: set[Node] = set()
        for root in sorted((node for node in self.nodes if node.alive), key=lambda node: node.position):
            if root in seen:
                continue
            seen.add(root)
            stack = [(root, root.reads())]
            while stack:
                node, reads = stack[-1]
                for value in reads:
                    producer = value.producer
                    if producer is not None and producer not in seen and producer.graph is self:
                        seen.add(producer)
                        stack.append((producer, producer.reads()))
                        break
                else:
                    ordered.append(node)
                    stack.pop()
        self.nodes = ordered
        return list(ordered)

    def walk(self) -> Iterator[Node]:
        """Iterate over the live nodes, including those of subgraphs."""
        for node in self.nodes:
            if node.alive:
                yield node
                if node.bodies:
                    for body in node.subgraphs():
                        yield from body.walk()
