"""Describing a model without reading its weights."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from fnopt.edits.analysis import analyze
from fnopt.edits.changes import Changes, InputShape
from fnopt.edits.prepare import prepare
from fnopt.graph.costs import bytes_touched, multiply_adds
from fnopt.graph.from_ir import Promises
from fnopt.graph.nodes import Graph, Node
from fnopt.graph.spelling import UNKNOWN, Speller
from fnopt.jobs.report import NodeCounts
from fnopt.model.extra_fields import EXTRA_FIELDS
from fnopt.model.load import ModelLike, load
from fnopt.model.memory import collection_paused
from fnopt.model.walk import Contents
from fnopt.runtime.interface import NodeArg

_MOST_WEIGHTS = 10
_FACTS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str | None
    shape: list[int | str] | None
    """None if the rank is unknown. A dynamic size is a name, an expression such as `2*n+1`, or `?`."""
    op: str | None = None
    """For a tensor that the model computes, its operator."""
    node: str | None = None
    bytes: int | None = None
    """For a weight, its size."""


@dataclass(frozen=True)
class OperatorInfo:
    """All the nodes of one operator. A sum is None if one of its terms depends on a dynamic size."""

    op: str
    nodes: int
    multiply_adds: int | None
    bytes: int | None
    """The size of the operands, weights included, and of the results."""


@dataclass(frozen=True)
class ModelInfo:
    source: str
    source_bytes: int | None
    ir_version: int
    opsets: dict[str, int]
    metadata: dict[str, str]
    inputs: list[TensorInfo]
    defaults: list[TensorInfo]
    """The inputs that a caller may leave out."""
    outputs: list[TensorInfo]
    nodes: int
    operators: list[OperatorInfo]
    parameters: int
    weight_bytes: int
    weights: list[TensorInfo]
    """The largest ten."""
    tensors: list[TensorInfo]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def inspect(
    model: ModelLike,
    *,
    tensors: bool | str = False,
    input_shapes: Mapping[str, InputShape] | None = None,
    dims: Mapping[str, int] | None = None,
) -> ModelInfo:
    """Describe a model, at the given shapes if there are any.

    `tensors` asks for the tensors that it computes: all, or those whose name, node or operator matches a pattern.
    """
    with collection_paused():
        source, changes = load(model), Changes.of({"input_shapes": input_shapes, "dims": dims})
        loaded = source.to_model()
        counts, weights = NodeCounts.of(loaded), list(_weights(loaded))
        edited = prepare(loaded, changes, (), []).model
        # The shapes are those on ordinary inputs, which are not empty and keep to their names.
        graph = analyze(edited, promises=Promises(nonempty=True, one_size_per_name=True)).working.graph
    facts = {name: str(value) for name in _FACTS if (value := getattr(loaded, name))}
    return ModelInfo(
        source.label,
        sum(file.size for file in source.files) if source.file else None,
        loaded.ir_version,
        {domain or "ai.onnx": version for domain, version in loaded.opset_imports.items()},
        facts | {key: value for key, value in loaded.metadata_props.items() if key != EXTRA_FIELDS},
        [_declared(value) for value in edited.graph.inputs if not value.is_initializer()],
        [_declared(value.origin) for value in graph.inputs if value.origin and value.origin.is_initializer()],
        list(map(_declared, edited.graph.outputs)),
        counts.nodes,
        _operators(counts, graph),
        sum(math.prod(size for size in each.shape or () if isinstance(size, int)) for each in weights),
        sum(each.bytes or 0 for each in weights),
        sorted(weights, key=lambda each: -(each.bytes or 0))[:_MOST_WEIGHTS],
        list(_tensors(graph, "*" if tensors is True else tensors)) if tensors else [],
    )


def _declared(value: ir.Value) -> TensorInfo:
    argument = NodeArg.of(value)
    shape = None if value.shape is None else [UNKNOWN if size in (None, "") else size for size in argument.shape]
    is_tensor = isinstance(value.type, ir.TensorType)
    return TensorInfo(argument.name, _type_name(value.dtype) if is_tensor else value.type and argument.type, shape)  # type: ignore[arg-type]


def _type_name(dtype: ir.DataType | None) -> str | None:
    return {"FLOAT": "float32", "DOUBLE": "float64"}.get(dtype.name, dtype.name.lower()) if dtype else None


def _weights(model: ir.Model) -> Iterator[TensorInfo]:
    contents = Contents(model)
    held = [(value.name, value.const_value) for value in contents.initializers]
    for owner, attribute in contents.tensor_attributes:
        if isinstance(owner, ir.Node) and owner.op_type == "Constant":
            held.append((owner.outputs[0].name, attribute.value))
    for name, tensor in held:
        if tensor is not None:
            yield TensorInfo(name or "", _type_name(tensor.dtype), list(tensor.shape.numpy()), bytes=tensor.nbytes)


def _operators(counts: NodeCounts, graph: Graph) -> list[OperatorInfo]:
    """Count the nodes as the file has them, and the work as it is after local functions are inlined."""
    by_op: dict[str, list[Node]] = {op: [] for op in counts.operators}
    for node in graph.walk():
        by_op.setdefault(node.full_op_type, []).append(node)
    nodes = Counter(counts.operators)

    def total(terms: Iterator[int | None]) -> int | None:
        return None if None in (known := list(terms)) else sum(filter(None, known))

    return [
        OperatorInfo(op, nodes[op], total(map(multiply_adds, each)), total(map(bytes_touched, each)))
        for op, each in by_op.items()
    ]


def _tensors(graph: Graph, pattern: str) -> Iterator[TensorInfo]:
    speller = Speller(graph.inputs)
    for node in graph.walk():
        for value in node.named_outputs:
            texts = [text.lower() for text in (value.name or "", node.label, node.op_type)]
            if any(pattern.lower() in text or fnmatch.fnmatchcase(text, pattern.lower()) for text in texts):
                yield TensorInfo(
                    value.name or "", _type_name(value.dtype), speller.shape(value), node.full_op_type, node.name
                )
