"""If, Loop, Scan and SequenceMap on the host. Their bodies are programs, which may hold sessions of their own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fnopt.graph.nodes import Graph, Node
from fnopt.kernels.table import Kernel
from fnopt.runtime.empty_rows import empty_loop_output, empty_scan_output

_Bodies = Mapping[str, Callable[..., list[Any]]]


def control_kernel(node: Node, bodies: _Bodies, opset: int) -> Kernel:
    """Return the node's kernel. The kernel and each body take their own inputs, then the outer values that are read."""
    count, attributes = len(node.inputs), {attribute.name: attribute.value for attribute in node.attributes}

    def run(*arguments: Any) -> Sequence[Any]:
        inputs, captures = arguments[:count], arguments[count:]
        if node.op_type == "If":
            return bodies["then_branch" if inputs[0].item() else "else_branch"](*captures)

        def body(*values: Any) -> list[Any]:
            return bodies["body"](*values, *captures)

        (graph,) = node.bodies["body"]
        if node.op_type == "Loop":
            return _loop(body, graph, *inputs)
        if node.op_type == "SequenceMap":
            return _sequence_map(body, graph.output_count, inputs)
        return (_scan if opset >= 9 else _batched_scan)(body, graph, attributes, inputs)

    return run


def _loop(body: Kernel, graph: Graph, limit: Any = None, condition: Any = None, *carried: Any) -> list[Any]:
    going = np.array(True) if condition is None else condition
    rows = []
    for iteration in itertools.count() if limit is None else range(limit.item()):
        # The specification ignores the body's condition where the node has none, but runtimes and exporters do not.
        if not going.item():
            break
        going, *outputs = body(np.array(iteration, np.int64), going, *carried)
        carried = tuple(outputs[: len(carried)])
        rows.append(outputs[len(carried) :])
    if not rows:
        return [*carried, *(empty_loop_output(graph, index) for index in range(1 + len(carried), graph.output_count))]
    return [*carried, *_stacked(rows)]


def _scan(body: Kernel, graph: Graph, attributes: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
    def per_operand(name: str) -> Any:
        return attributes.get(name) or itertools.repeat(0)

    count = len(inputs) - attributes["num_scan_inputs"]
    state, rows = inputs[:count], []
    ways = zip(inputs[count:], per_operand("scan_input_axes"), per_operand("scan_input_directions"), strict=False)
    scanned = [np.moveaxis(x, axis, 0)[:: -1 if backward else 1] for x, axis, backward in ways]
    for slices in zip(*scanned, strict=True):
        outputs = body(*state, *map(np.asarray, slices))
        state = outputs[:count]
        rows.append(outputs[count:])
    if rows:
        stacked = _stacked(rows)
    else:
        shapes = [*(x.shape for x in state), *(x.shape[1:] for x in scanned)]
        stacked = [empty_scan_output(graph, index, shapes) for index in range(count, graph.output_count)]
    ways = zip(stacked, per_operand("scan_output_axes"), per_operand("scan_output_directions"), strict=False)
    return [*state, *(np.moveaxis(y[:: -1 if backward else 1], 0, axis) for y, axis, backward in ways)]


def _batched_scan(body: Kernel, graph: Graph, attributes: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
    """Run the Scan of opset 8, which has a batch axis and a length for each entry of the batch."""
    lengths, *operands = inputs
    count, longest = len(operands) - attributes["num_scan_inputs"], operands[-1].shape[1]
    settings, batches = attributes | {"scan_input_directions": attributes.get("directions")}, []
    for index in range(len(operands[-1])):
        length = longest if lengths is None else lengths[index]
        own = [np.asarray(x[index]) for x in operands[:count]] + [x[index, :length] for x in operands[count:]]
        outputs = _scan(body, graph, settings, own)
        batches.append(
            outputs[:count] + [np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in outputs[count:]]
        )
    if not batches:
        rows = (empty_scan_output(graph, index, ()) for index in range(count, graph.output_count))
        return [*operands[:count], *(np.empty((0, longest, *y.shape[1:]), y.dtype) for y in rows)]
    return _stacked(batches)


def _sequence_map(body: Kernel, output_count: int, inputs: Sequence[Any]) -> list[Any]:
    columns = (value if isinstance(value, list) else [value] * len(inputs[0]) for value in inputs)
    rows = [body(*arguments) for arguments in zip(*columns, strict=True)]
    return [[row[index] for row in rows] for index in range(output_count)]


def _stacked(rows: Sequence[Sequence[Any]]) -> list[Any]:
    return [np.stack(column) for column in zip(*rows, strict=True)]
