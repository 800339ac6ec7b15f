"""Walking a graph to find where each tensor has the batch, with the means to mend the nodes on the way."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from fnopt.edits.analysis import Analysis
from fnopt.edits.lookup import tensors_by_name
from fnopt.graph.dims import Dim, Shape, static
from fnopt.graph.from_ir import FIRST_IR_WITH_DEFAULTS, SUBGRAPH, graphs_in
from fnopt.graph.names import Names
from fnopt.graph.nodes import Node, Value
from fnopt.graph.operators import BROADCASTING, UNARY


@dataclass(frozen=True)
class Batch:
    axes: dict[ir.Value, int]
    """The axis of each input that has the batch."""
    old: int
    new: int | str


@dataclass(frozen=True)
class Place:
    """Where a tensor has the batch. A Reshape may have merged it with other factors into one axis."""

    axis: int
    inner: Dim = 1
    """The factor of the axis that varies faster than the batch, such as the heads."""

    def at(self, axis: int) -> Place:
        return Place(axis, self.inner)


class ObstacleError(Exception):
    """A node prevents the change. A rule's message completes "the node ..."."""


Places: TypeAlias = Place | Sequence[Place | None] | None
"""Where a node's outputs have the batch. A single place holds for all of them."""
BatchRule: TypeAlias = Callable[["Follower", ir.Node, Node], Places]
"""Mends a node that has an operand with the batch. It gets the node to edit, and what was derived of it before."""
RULES: dict[str, BatchRule] = {}
MIXES_ROWS = "mixes the rows of the batch"


def follows(*ops: str) -> Callable[[BatchRule], BatchRule]:
    def register(rule: BatchRule) -> BatchRule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


class Follower:
    def __init__(self, model: ir.Model, analysis: Analysis, batch: Batch) -> None:
        """`analysis` has the shapes with the old batch."""
        self._model, self.old, self.sizes, self.opset = model, batch.old, analysis.sizes, analysis.working.opset
        self._derived = analysis.working.values
        self._nodes = {node.origin: node for node in analysis.working.graph.walk()}
        self.places: dict[ir.Value | None, Place] = {value: Place(axis) for value, axis in batch.axes.items()}
        inner = (value.name for node in model.graph.all_nodes() for value in node.outputs)
        self._names = Names(itertools.chain(tensors_by_name(model.graph), inner))
        self._constants: dict[tuple[object, ...], ir.Value] = {}
        self._next = next(iter(model.graph), None)
        self._label = "batch"
        first, axis = next(iter(batch.axes.items()))
        self.batch = self.add("Gather", self.add("Shape", first), [axis]) if self._next else first
        """The new size of the batch, as a list of one number."""

    def run(self) -> list[Place | None]:
        graph = self._model.graph
        places = self.follow(graph, [node for node in graph if node in self._nodes])
        for value, place in zip(graph.outputs, places, strict=True):
            if place and self.shape(value)[place.axis] != place.inner * self.old:
                raise ObstacleError(f"the output {value.name!r} would have the rows of the batch interleaved")
        return places

    def follow(self, graph: ir.Graph, nodes: Sequence[ir.Node]) -> list[Place | None]:
        """Mend these nodes of a graph, and return where its outputs have the batch."""
        for node in nodes:
            if node not in self._nodes or not any(value in self.places for value in _reads(node)):
                continue
            derived = self._nodes[node]
            self._next, self._label, outputs = node, derived.label, list(node.outputs)
            try:
                if derived.op not in RULES:
                    raise ObstacleError("is of an operator that fnopt cannot follow a batch through")
                found = RULES[derived.op](self, node, derived)
            except ObstacleError as error:
                raise ObstacleError(
                    str(error) if str(error).startswith("the ") else f"{derived.describe()} {error}"
                ) from None
            places = found if isinstance(found, Sequence) else [found] * len(outputs)
            self.places.update((value, place) for value, place in zip(outputs, places, strict=False) if place)
        return [self.places.get(value) for value in graph.outputs]

    def shape(self, value: ir.Value | None) -> Shape:
        """Return the shape that a value of the source had."""
        assert value is not None
        if (shape := self._derived[value].shape) is None:
            raise ObstacleError(f"has the operand or result {value.name!r}, whose shape cannot be derived")
        return shape

    def add(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node before the present one. An input that is no value becomes a constant of integers."""
        operands = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        output = ir.Value(name=self._names.claim(f"{self._label}/{op}"))
        assert self._next is not None and self._next.graph is not None
        self._next.graph.insert_before(
            self._next, ir.node(op, operands, attributes, outputs=[output], name=output.name)
        )
        return output

    def constant(self, numbers: Any) -> ir.Value:
        array = np.asarray(numbers, np.int64)
        if (key := (array.shape, array.tobytes())) not in self._constants:
            value = self._constants[key] = ir.Value(name=self._names.claim("batch/sizes"), const_value=ir.Tensor(array))
            self._model.graph.register_initializer(value)
            if self._model.ir_version < FIRST_IR_WITH_DEFAULTS:  # There the initializers are listed as inputs too.
                self._model.graph.inputs[:] = [each for each in self._model.graph.inputs if not each.is_initializer()]
                self._model.ir_version = FIRST_IR_WITH_DEFAULTS
        return self._constants[key]

    def become(self, node: ir.Node, op: str, *inputs: ir.Value) -> None:
        """Turn the node into another operation with the same outputs."""
        node.op_type = op
        node.attributes.clear()
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)

    def vector(self, entries: Sequence[int | ir.Value]) -> ir.Value:
        """Join numbers and lists into one list of sizes."""
        runs = itertools.groupby(entries, lambda entry: isinstance(entry, int))
        parts = [part for is_fixed, run in runs for part in ([self.constant(list(run))] if is_fixed else run)]
        return self.add("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]  # type: ignore[return-value]

    def old_sizes(self, value: ir.Value | None) -> list[int | ir.Value]:
        """Return each size that a value had with the old batch: a number, or else a list of one that is computed."""
        dims, place, sizes = self.shape(value), self.places.get(value), list[int | ir.Value]()
        measured = None if static(dims) else self.add("Shape", value)
        for axis, dim in enumerate(dims):
            size = dim if isinstance(dim, int) else self.add("Gather", measured, [axis])
            if place and place.axis == axis and not isinstance(size, int):
                size = self.add("Div", self.add("Mul", size, [self.old]), self.batch)
            sizes.append(size)
        return sizes

    def new_size(self, old: int | ir.Value) -> ir.Value:
        """Return the size that an axis with the batch now has."""
        if isinstance(old, int):
            return self.batch if old == self.old else self.add("Mul", self.batch, [old // self.old])
        return self.add("Mul", self.batch, old if self.old == 1 else self.add("Div", old, [self.old]))

    def align(self, node: ir.Node, index: int, place: Place, size: Dim, *, may_broadcast: bool = False) -> None:
        """Give an operand the batch at `place`, in an axis that had this size. A negative axis counts from the end."""
        value = node.inputs[index] if index < len(node.inputs) else None
        if value is None or -place.axis > len(dims := self.shape(value)):
            return
        place, own = place.at(place.axis % len(dims)), self.places.get(value)
        if own == place and (dims[place.axis] == size or place.inner == 1 != dims[place.axis]):
            return
        if own is None and not (may_broadcast and dims[place.axis] == 1):
            node.replace_input_with(index, self._repeated(value, place, dims[place.axis]))
        elif own and dims[own.axis] == dims[place.axis] == size == 1:  # It had two axes of size 1 to choose from.
            order = list(range(len(dims)))
            order[own.axis], order[place.axis] = place.axis, own.axis
            node.replace_input_with(index, self.add("Transpose", value, perm=order))
        elif own:
            raise ObstacleError("has operands with the batch in different places")

    def _repeated(self, value: ir.Value, place: Place, size: Dim) -> ir.Value:
        """Give each row of the batch a copy of a tensor that does not depend on it."""
        if self.old > 1 and not _is_uniform(self._derived[value], place.axis):
            raise ObstacleError(f"reads {value.name!r}, which may have different values for the rows of the old batch")
        if size == self.old:
            first = value if size == 1 else self.add("Gather", value, [0], axis=place.axis)
            return self.add(
                "Expand", first, self.vector([self.batch, *[1] * (len(self.shape(value)) - place.axis - 1)])
            )
        if not isinstance(size, int) or not isinstance(place.inner, int):
            raise ObstacleError(f"reads {value.name!r}, which would have to be repeated along an axis of unknown size")
        indices = self.add(
            "Expand", np.arange(size).reshape(-1, self.old, place.inner)[:, :1], self.vector([self.batch, 1])
        )
        return self.add("Gather", value, self.add("Reshape", indices, [-1]), axis=place.axis)


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    return [body for each in node.attributes.values() if each.type in SUBGRAPH for body in graphs_in(each)]


def _reads(node: ir.Node) -> list[ir.Value | None]:
    inner = (value for body in bodies_of(node) for each in body.all_nodes() for value in each.inputs)
    return [*node.inputs, *inner]


def _is_uniform(value: Value, axis: int, depth: int = 12) -> bool:
    """Tell whether a tensor that does not depend on the batch provably has equal entries along an axis."""
    dims, node = value.shape or (), value.producer
    if axis < 0 or (value.shape is not None and dims[axis] == 1):
        return True
    if value.tensor is not None:
        return bool(((array := value.array()) == array.take([0], axis)).all())
    if node is None or value.shape is None or not depth:
        return False
    operands = node.inputs[:1] if node.op == "Expand" else node.inputs if node.op in (*UNARY, *BROADCASTING) else None
    if operands is None or any(each.rank is None for each in operands):
        return node.op == "ConstantOfShape"
    return all(_is_uniform(each, axis - len(dims) + (each.rank or 0), depth - 1) for each in operands)
