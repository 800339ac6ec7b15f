"""Deriving each value's type, shape and, for small integer tensors, elements.

Only the main graph's inputs are taken as declared. Each of their dynamic dimensions is an unknown of its own, as
runtimes do not hold two dimensions of one name to one size.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

import onnx_ir as ir

from fnopt.graph.constants import MOST_ITEMS, TRACKED
from fnopt.graph.dims import LARGEST_SIZE, Dim, Shape, static
from fnopt.graph.from_ir import WorkingGraph
from fnopt.graph.inference import compute, control, layout, runtime_operators  # noqa: F401 (they fill the table)
from fnopt.graph.inference.fallback import infer_with_onnx, shapeless
from fnopt.graph.inference.items import ITEM_RULES
from fnopt.graph.inference.table import SHAPE_RULES, Fact, result_type
from fnopt.graph.nodes import Graph, Node, Value
from fnopt.graph.sizes import ShapeError
from fnopt.graph.spelling import dim_name
from fnopt.model.extra_fields import declared_type


class Inference:
    def __init__(self, working: WorkingGraph, *, declare: Callable[[Node], list[Fact]] | None = None) -> None:
        """`declare` gives the types and shapes of an opaque node's outputs."""
        self._declare = declare
        self.working, self.sizes = working, working.sizes
        self._typed_inputs = not working.is_function  # any call may pass anything
        self.conflicts: dict[Node, str] = {}
        """Nodes of the main graph that cannot run, and why."""
        self.input_with_size: dict[Dim, Value] = {}
        """For each size, the first input of the main graph that has it in its shape."""
        self.depth = 0
        """How many subgraphs deep the node is that is being inferred."""

    def derive(self, most_rounds: int = 1) -> None:
        """Derive the types and shapes of all values. A further round uses what the last has learned about sizes."""
        for _ in range(most_rounds):
            version = self.sizes.version
            self.bind_inputs()
            self.infer_graph(self.working.graph)
            if self.sizes.version == version:
                break

    def bind_inputs(self) -> None:
        """Give the main graph's inputs their declared shapes, simplified by what has been learned about sizes."""
        graph = self.working.graph
        for value in (*graph.inputs, *graph.defaults) if self._typed_inputs else ():
            assert value.origin is not None
            declared, shape = value.origin.shape, None
            if declared is not None and isinstance(value.origin.type, ir.TensorType):
                shape = tuple(self._input_dim(value, axis, dim) for axis, dim in enumerate(declared))
            self.record(value, None, shape)
        self.input_with_size = {dim: value for value in reversed(graph.inputs) for dim in value.shape or ()}

    def _input_dim(self, value: Value, axis: int, declared: int | ir.SymbolicDim) -> Dim:
        if isinstance(declared, int) and declared >= 0:
            return declared
        promises, name = self.working.promises, dim_name(declared)
        if promises.one_size_per_name and name:
            return self.sizes.unknown(name, 0, promises.nonempty)
        return self.sizes.unknown(value, axis, promises.nonempty)

    def infer_graph(self, graph: Graph) -> None:
        for node in graph.sort():
            self.infer(node)

    def infer(self, node: Node, *, learn: bool = True) -> None:
        """Update the types and shapes of the outputs of `node`. A node that cannot run becomes opaque.

        Nothing must be learned from a node that may yet be thrown away.
        """
        sizes = self.sizes
        if node.inferred == sizes.version and not node.bodies:
            return
        node.inferred = sizes.version
        facts: list[Fact] = []
        items = None
        try:
            if node.bodies:
                facts = control.infer_control_flow(node, self)
            elif node.op:
                sizes.learning = learn and node.graph.parent is None
                facts = self._facts(node)
                if facts and facts[0][0] in TRACKED and node.op in ITEM_RULES and _is_small(facts[0][1]):
                    items = ITEM_RULES[node.op](node, sizes)
        except (ValueError, IndexError, ZeroDivisionError, AttributeError) as error:  # the last: a float for a size
            if isinstance(error, ShapeError) and node.graph.parent is None:
                self.conflicts[node] = str(error)
            node.op, facts = "", []
        finally:
            sizes.learning = False
        if self._declare and not node.op and not facts:
            facts = self._declare(node)
        for index, value in enumerate(node.outputs):
            dtype, shape = facts[index] if index < len(facts) else (None, None)
            if shape is None and self.working.promises.has_right_notes and not node.is_standard:
                shape = self._noted_shape(value)
            self.record(value, dtype, shape, None if index else items)

    def _noted_shape(self, value: Value) -> Shape | None:
        """Read a value's declared shape. A name that the inputs give to just one size stands for that size."""
        if value.origin is None or value.origin.shape is None or not isinstance(value.origin.type, ir.TensorType):
            return None
        named: dict[str | None, set[Dim]] = defaultdict(set)
        for each in self.working.graph.inputs:
            for dim, declared in zip(each.shape or (), (each.origin and each.origin.shape) or (), strict=False):
                named[dim_name(declared)].add(dim)
        dims: list[Dim] = []
        for axis, declared in enumerate(value.origin.shape):
            if isinstance(declared, int) and declared >= 0:
                dims.append(declared)
            else:
                known = named[name] if (name := dim_name(declared)) else ()
                dims.append(next(iter(known)) if len(known) == 1 else self.sizes.unknown(value, axis))
        return tuple(dims)

    def record(self, value: Value, dtype: ir.DataType | None, shape: Shape | None, items: Shape | None = None) -> None:
        if dtype is None and value.origin and isinstance(value.origin.type, ir.TensorType) and self._typed_inputs:
            dtype = value.origin.dtype or None  # runtimes do hold a model to its declared element types
        if dtype is None and value.type is None and value.origin and value.origin.type and self._typed_inputs:
            value.type = shapeless(declared_type(value.origin))
        if items is None and dtype in TRACKED and _is_small(shape):
            items = tuple(self.sizes.element(value, index) for index in range(math.prod(static(shape) or ())))
        if (dtype, shape, items) != (value.dtype, value.shape, value.items):
            for dim in shape or ():
                if type(dim) is int and dim > LARGEST_SIZE:  # no run gets here, and its readers might square it
                    shape = None
            value.dtype, value.shape, value.items = dtype, shape, items
            for reader, _ in value.uses:
                reader.input_changed()

    def _facts(self, node: Node) -> list[Fact]:
        if not node.is_standard:
            return runtime_operators.facts(node, self.sizes)
        rule = SHAPE_RULES.get(node.op)
        if rule is None:
            return infer_with_onnx(node, self.sizes, self.working.opset)
        if node.op == "Identity":
            node.output.type = node.inputs[0].type
        shapes, dtype = rule(node, self.sizes), result_type(node)
        return [(dtype, shape) for shape in shapes] if isinstance(shapes, list) else [(dtype, shapes)]


def _is_small(shape: Shape | None) -> bool:
    dims = static(shape)
    return dims is not None and math.prod(dims) <= MOST_ITEMS
