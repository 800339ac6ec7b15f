"""The operators of `onnx.reference`, for everything that fnopt has no kernel of its own for."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from fnopt.kernels.signature import node_proto, signature
from fnopt.kernels.table import Kernel


def reference_kernel(op: str, opset: int, attributes: Mapping[str, Any], output_count: int, domain: str = "") -> Kernel:
    known = signature(op, opset, domain)
    assert known is not None

    @functools.cache
    def for_inputs(present: tuple[bool, ...]) -> Kernel:
        names = [f"input{index}" if is_present else "" for index, is_present in enumerate(present)]
        # Left to itself, the evaluator would take the defaults of the newest version.
        node = node_proto(known, names, output_count, {**known.defaults, **attributes})
        # Given a lone node, the evaluator takes the newest opset whatever it is told.
        graph = onnx.GraphProto(node=[node], output=[onnx.ValueInfoProto(name=name) for name in node.output])
        return evaluator(graph, names, {domain: opset})

    return lambda *inputs: for_inputs(tuple(value is not None for value in inputs))(*inputs)


def evaluator(proto: onnx.GraphProto, input_names: Sequence[str], opsets: dict[str, int]) -> Kernel:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models need none of it

    prepared = ReferenceEvaluator(proto, opsets=opsets)

    def run(*inputs: Any) -> Sequence[Any]:
        results = prepared.run(None, {name: value for name, value in zip(input_names, inputs, strict=True) if name})
        return list(map(_as_value, results))

    return run


def _as_value(result: Any) -> Any:
    """Convert a result of `onnx.reference`: a scalar becomes an array, and strings become objects."""
    if not isinstance(result, np.ndarray | np.generic):
        return result
    return np.asarray(result, object if result.dtype.kind == "U" else None)
