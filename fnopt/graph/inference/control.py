"""Shape inference through If, Loop and Scan. A body's declared shapes are ignored, as runtimes do not check them."""

from __future__ import annotations

from typing import Protocol

import onnx_ir as ir

from fnopt.graph.dims import Shape
from fnopt.graph.from_ir import WorkingGraph
from fnopt.graph.inference.table import Fact, normal_axis, replaced
from fnopt.graph.nodes import Graph, Node, Value
from fnopt.graph.sizes import ShapeError, Sizes

_DEEPEST_GUESS = 3
"""Finding what a loop keeps takes several passes over its body, which multiply as loops nest."""


class Inference(Protocol):
    """The part of `fnopt.graph.inference.Inference` that subgraphs need. That class calls this module."""

    working: WorkingGraph
    sizes: Sizes
    depth: int

    def infer_graph(self, graph: Graph) -> None: ...

    def record(self, value: Value, dtype: ir.DataType | None, shape: Shape | None) -> None: ...


def infer_control_flow(node: Node, inference: Inference) -> list[Fact]:
    inference.depth += 1
    try:
        if node.op == "If":
            return _branches(node, inference)
        if node.op == "Loop":
            return _loop(node, inference)
        if node.op == "Scan" and inference.working.opset >= 9:  # the first Scan has a batch axis
            return _scan(node, inference)
        for body in node.subgraphs():
            _infer_body(body, [(None, None)] * len(body.inputs), inference)
        return []
    finally:
        inference.depth -= 1


def _branches(node: Node, inference: Inference) -> list[Fact]:
    first, second = (_infer_body(body, [], inference) for body in node.subgraphs())
    return [_either(output, a, b, inference) for output, a, b in zip(node.outputs, first, second, strict=True)]


def _loop(node: Node, inference: Inference) -> list[Fact]:
    (body,) = node.subgraphs()
    # Exporters give the counter and the condition rank 0 or rank 1.
    fixed: list[Fact] = [(ir.DataType.INT64, None), (ir.DataType.BOOL, None)]
    if body.inputs and body.inputs[0].origin and body.inputs[0].origin.shape == []:
        fixed[0] = ir.DataType.INT64, ()
    carried, results = _iterate(body, fixed, node.inputs[2:], [], 1, inference)
    # With no iteration there is no row to take a shape from.
    return carried + [(dtype, None) for dtype, _ in results]


def _scan(node: Node, inference: Inference) -> list[Fact]:
    (body,) = node.subgraphs()
    state_count = len(node.inputs) - node.attrs["num_scan_inputs"]
    scanned = node.inputs[state_count:]
    axes = node.attrs.get("scan_input_axes") or (0,) * len(scanned)
    rows = [(v.dtype, v.shape and replaced(v.shape, axis)) for v, axis in zip(scanned, axes, strict=True)]
    facts, results = _iterate(body, [], node.inputs[:state_count], rows, 0, inference)
    length = scanned[0].shape[axes[0]] if scanned[0].shape else None
    output_axes = node.attrs.get("scan_output_axes") or (0,) * len(results)
    for output, (dtype, row), axis in zip(node.outputs[state_count:], results, output_axes, strict=True):
        shape: Shape | None = None
        if row is not None and length is not None:
            axis = normal_axis(axis, len(row) + 1)
            dims = [d if isinstance(d, int) else inference.sizes.unknown(output, place) for place, d in enumerate(row)]
            shape = (*dims[:axis], length, *dims[axis:])
        facts.append((dtype, shape))
    return facts


def _iterate(
    body: Graph, before: list[Fact], initial: list[Value], after: list[Fact], skipped: int, inference: Inference
) -> tuple[list[Fact], list[Fact]]:
    """Guess that the carried values keep their shapes, and give up what the body disproves until the guess holds.

    Returns what holds for them after the last iteration, and the facts on the body's remaining outputs.
    """
    may_guess = inference.depth <= _DEEPEST_GUESS
    start: list[Fact] = [(value.dtype, value.shape if may_guess else None) for value in initial]
    carried, formals = start, body.inputs[len(before) : len(before) + len(start)]
    while True:
        results = _infer_body(body, before + carried + after, inference)[skipped:]
        widened = [_either(*each, inference) for each in zip(formals, carried, results[: len(start)], strict=True)]
        if widened == carried:
            break
        carried = widened
    # A size that changes with each iteration is another unknown once the loop has ended.
    final = [_either((formal, "last"), a, b, inference) for formal, a, b in zip(formals, start, carried, strict=True)]
    return final, results[len(start) :]


def _infer_body(body: Graph, arguments: list[Fact], inference: Inference) -> list[Fact]:
    if len(arguments) != len(body.inputs):
        raise ShapeError("the subgraph has the wrong number of inputs")
    for value, (dtype, shape) in zip(body.inputs, arguments, strict=True):
        inference.record(value, dtype, shape)
    inference.infer_graph(body)
    return [(value.dtype, value.shape) for value in body.outputs]


def _either(owner: object, first: Fact, second: Fact, inference: Inference) -> Fact:
    """Return the type and shape that hold for a value which may be either of two others."""
    (dtype, a), (other_dtype, b) = first, second
    if a is None or b is None or len(a) != len(b):
        return dtype or other_dtype, None
    pairs = enumerate(zip(a, b, strict=True))
    return dtype or other_dtype, tuple(x if x == y else inference.sizes.unknown(owner, axis) for axis, (x, y) in pairs)
