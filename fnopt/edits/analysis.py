"""Deriving the types and shapes that follow from a model's input shapes."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from fnopt.graph.analysis import working_graph
from fnopt.graph.constants import MOST_ITEMS
from fnopt.graph.dims import Dim, static
from fnopt.graph.from_ir import Promises
from fnopt.graph.inference import Inference
from fnopt.graph.nodes import ABSENT, Graph, Node, Value
from fnopt.graph.operators import POOLS, VIEWS
from fnopt.kernels import find_kernel
from fnopt.model.weights import Array

_SIZE_ARITHMETIC = {*VIEWS, "Add", "Cast", "Ceil", "Concat", "Div", "Floor", "Gather", "Identity", "Max", "Min", "Mul"}
_SIZE_ARITHMETIC |= {"Round", "Slice", "Sqrt", "Sub"}
"""Exporters compute sizes in floats with these. Every runtime gives the same bits for them."""
_FLOATS = {ir.DataType.FLOAT, ir.DataType.DOUBLE}


def analyze(
    model: ir.Model, control_rets: Collection[str] = (), *, learns: bool = True, promises: Promises | None = None
) -> Analysis:
    """Derive the types and shapes in the part of the model that its outputs and control nodes need.

    Without `learns`, derive them in all of it, and conclude nothing from what a node demands, as it may be cut away.
    """
    working = working_graph(model, "inspect", promises=promises)
    if learns:  # What an unneeded node demands of sizes does not bind the model.
        kept = [value for node in model.graph if node.name in control_rets for value in node.outputs if value.name]
        _drop_unneeded_nodes(working.graph, [working.values[value] for value in kept])
    analysis = Analysis(working)
    analysis.learns = learns
    analysis.derive(most_rounds=2)
    return analysis


class Analysis(Inference):
    """Inference that also follows sizes through floats and through an If whose condition is known.

    It marks the floats that it computes as constants, and their nodes stay: call `forget` before packing.
    """

    learns = True

    def spread_types(self) -> None:
        """Fill in the element types that an unknown operator hides, from the nodes after it."""
        nodes = [node for node in self.working.graph.walk() if node.signature and not node.bodies]
        for node in (*reversed(nodes), *nodes):
            for values in node.signature.sharing_a_type(node.inputs, node.outputs) if node.signature else ():
                known = next((value.dtype for value in values if value.dtype), None)
                for value in values:
                    value.dtype = value.dtype or (None if value is ABSENT or value.type else known)

    def forget(self) -> None:
        """Drop the constants that were derived."""
        for node in self.working.graph.walk():
            for value in node.outputs:
                value.tensor = None

    def infer(self, node: Node, *, learn: bool = True) -> None:
        super().infer(node, learn=learn and self.learns)
        if node.op in _SIZE_ARITHMETIC:
            self._fold(node)
        elif (branch := taken_branch(node)) is not None:
            for output, result in zip(node.outputs, branch.outputs, strict=True):
                self.record(output, result.dtype, result.shape, result.items)
        elif node.is_standard and node.op_type in POOLS and not node.op:
            self._overhang(node)

    def _fold(self, node: Node) -> None:
        output, dims = node.output, static(node.output.shape)
        output.tensor = None  # an earlier guess about a loop's values may have been given up
        if dims is None or (output.dtype not in _FLOATS and node.inputs[0].dtype not in _FLOATS):
            return
        arrays = [_small_array(value) for value in node.inputs]
        if np.prod(dims, dtype=object) > MOST_ITEMS or any(array is None for array in arrays):
            return
        assert node.signature is not None
        try:
            with np.errstate(all="raise"):
                (result,) = find_kernel(node.op, node.signature.since, node.attrs)(*arrays)
        except (ValueError, IndexError, TypeError, FloatingPointError, NotImplementedError):
            return
        constant = self.working.constants.of_array(result)
        self.record(output, constant.dtype, constant.shape, constant.items)
        output.tensor, output.nbytes = constant.tensor, constant.nbytes
        for reader, _ in output.uses:
            reader.input_changed()

    def _overhang(self, node: Node) -> None:
        """Derive the shape of a pool whose window is larger than its input. ONNX Runtime gives one window or none."""
        source, lengths = node.inputs[0], static(window_counts(node))
        if source.shape and lengths and min(lengths) >= 0 and not node.attrs.get("ceil_mode"):
            self.record(node.output, source.dtype, (*source.shape[:2], *lengths))


def window_counts(node: Node) -> tuple[Dim, ...] | None:
    """Count the windows along each spatial axis, rounding toward zero as ONNX Runtime does for a pool."""
    axes = list(window_room(node))
    counts = tuple(1 + (room // step if room >= 0 else -(-room // step)) for _, room, step in axes)
    return counts if len(counts) + 2 == node.inputs[0].rank else None


def window_room(node: Node) -> Iterator[tuple[int, int, int]]:
    """For each spatial axis of known size, yield the axis, how far the window can slide along it, and the stride."""
    dims, attrs = node.inputs[0].shape or (), node.attrs
    weights = node.input(3 if node.op_type == "QLinearConv" else 1).shape or ()
    window, count = attrs.get("kernel_shape") or weights[2:], len(dims) - 2
    strides, dilations = attrs.get("strides") or (1,) * count, attrs.get("dilations") or (1,) * count
    pads = attrs.get("pads") or (0,) * 2 * count
    if attrs["auto_pad"].startswith("SAME") or (attrs["auto_pad"] == "VALID" and any(pads)):
        return
    geometry = zip(dims[2:], window, strides, dilations, pads, pads[count:], strict=False)
    for axis, (dim, width, stride, dilation, before, after) in enumerate(geometry, start=2):
        if isinstance(room := dim + before + after - (width - 1) * dilation - 1, int) and stride > 0:
            yield axis, room, stride


def taken_branch(node: Node) -> Graph | None:
    """Return the branch that an If always takes, or None if that depends on the inputs."""
    condition = static(node.inputs[0].items) if node.op == "If" else None
    return node.bodies["then_branch" if condition[0] else "else_branch"][0] if condition else None


def _small_array(value: Value) -> Array | None:
    dims, items = static(value.shape), static(value.items)
    if value.tensor is not None:
        return value.tensor.numpy() if value.tensor.size <= MOST_ITEMS else None
    if dims is None or items is None or value.dtype is None:
        return None
    return np.array(items, value.dtype.numpy()).reshape(dims)


def _drop_unneeded_nodes(graph: Graph, kept: list[Value]) -> None:
    needed, pending = set(), [graph.result, *(value.producer for value in kept if value.producer)]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += (value.producer for value in node.inputs if value.producer)
            pending += (body.result for body in node.subgraphs())
    for node in list(graph.walk()):
        node.alive = node in needed
