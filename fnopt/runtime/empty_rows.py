"""The scan outputs of a Loop or a Scan whose body never runs, so that there is no row to take a shape from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from fnopt.graph.dims import Dim
from fnopt.graph.nodes import Graph, Value
from fnopt.graph.shape_notes import fixed_sizes
from fnopt.model.weights import Array


def declared_sizes(declared: ir.Value | None) -> list[int | None] | None:
    """Return the numbers in a tensor's declared shape, with None for each other dimension."""
    if declared is None or declared.shape is None or not isinstance(declared.type, ir.TensorType):
        return None
    return fixed_sizes(declared.shape)


def empty_loop_output(body: Graph, index: int) -> Array:
    """Return a Loop's empty scan output, shaped as in ONNX Runtime: as the body declares, with 0 where unknown."""
    row = body.outputs[index]
    vague = {value for value in body.inputs[2:] if declared_sizes(value.origin) != _numbers(value.shape)}
    if row.shape is None or _depends_on(row, {value for value in vague if declared_sizes(value.origin) is None}):
        return _no_rows(body, index, None)
    return _no_rows(body, index, [None] * len(row.shape) if _depends_on(row, vague) else _numbers(row.shape))


def empty_scan_output(body: Graph, index: int, input_shapes: Sequence[tuple[int, ...]]) -> Array:
    """Return a Scan's empty output. Its dynamic sizes come from `input_shapes`, those of the body's inputs."""
    sizes = {
        dim: size
        for value, shape in zip(body.inputs, input_shapes, strict=False)
        for dim, size in zip(value.shape or (), shape, strict=False)
    }
    return _no_rows(body, index, _numbers(body.outputs[index].shape, sizes))


def _no_rows(body: Graph, index: int, derived: list[int | None] | None) -> Array:
    declared = body.origin.outputs[index] if body.origin is not None else None
    sizes = declared_sizes(declared)
    if derived is not None and sizes is not None and len(derived) == len(sizes):
        sizes = [noted if known is None else known for known, noted in zip(derived, sizes, strict=True)]
    elif derived is not None:
        sizes = derived
    dtype = body.outputs[index].dtype or (declared.dtype if declared is not None else None)
    return np.empty((0, *(size or 0 for size in sizes or ())), dtype.numpy() if dtype else np.float32)


def _numbers(shape: Sequence[Dim] | None, sizes: Mapping[Dim, int] | None = None) -> list[int | None] | None:
    return None if shape is None else [dim if isinstance(dim, int) else (sizes or {}).get(dim) for dim in shape]


def _depends_on(value: Value, inputs: set[Value]) -> bool:
    """Tell whether `value` is computed from any of `inputs`, within the graph that they are inputs of."""
    graph = next(iter(inputs)).graph if inputs else None
    seen, pending = {value}, [value]
    while pending and graph is not None:
        producer = pending.pop().producer
        if producer is not None and graph.encloses(producer.graph):
            found = set(producer.reads()) - seen
            seen |= found
            pending += found
    return not seen.isdisjoint(inputs)
