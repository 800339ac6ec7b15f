"""Finding large constants that are equal, while reading as little of them as possible."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import onnx_ir as ir
import xxhash

from fnopt.graph.nodes import Graph, Value
from fnopt.model.framing import RAW_FIELDS
from fnopt.model.sources import COPY_CHUNK, Stored
from fnopt.model.weights import LARGE, Weight

_SAMPLE = 256


def duplicate_weights(graph: Graph) -> dict[Value, Value]:
    """Map each repeated large constant to the first equal one. An unknown operator's subgraph keeps its own."""
    read = {value: node.graph for node in graph.walk() for value in node.inputs if value.tensor is not None}
    groups = [[value for value in read if value.dtype != ir.DataType.STRING]]
    for key in (lambda value: (value.dtype, value.shape, read[value].sealed_scope()), _sample, _digest):
        groups = [alike for group in groups for alike in _group(group, key) if alike[0].nbytes >= LARGE]
    return {value: first for first, *others in groups for value in others}


def _group(values: Iterable[Value], key: Callable[[Value], Hashable]) -> list[list[Value]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return [group for group in groups.values() if len(group) > 1]


def _sample(value: Value) -> bytes:
    # From the middle, as tables often start with a row of zeros.
    return bytes(_reader(value)(value.nbytes // 2, _SAMPLE))


def _digest(value: Value) -> bytes:
    digest, read, size = xxhash.xxh3_128(), _reader(value), value.nbytes
    for start in range(0, size, COPY_CHUNK):
        digest.update(read(start, min(COPY_CHUNK, size - start)))
    return digest.digest()


def _reader(value: Value) -> Callable[[int, int], memoryview]:
    tensor = value.tensor
    assert tensor is not None
    if isinstance(tensor, Weight) and isinstance(data := tensor.data, Stored) and data.field in RAW_FIELDS:
        return lambda start, length: data.source.read(data.offset + start, length)
    content = memoryview(tensor.tobytes())
    return lambda start, length: content[start : start + length]
