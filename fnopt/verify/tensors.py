"""The difference at every tensor that two models compute under one name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from fnopt.errors import CompileError
from fnopt.graph.nodes import Node
from fnopt.outcome import TensorDifference
from fnopt.runtime.host import HostKernel, Operator
from fnopt.runtime.interface import Interface
from fnopt.verify.inputs.ordinary import sample_feeds
from fnopt.verify.pair import Pair
from fnopt.verify.runs import UNKNOWN, PlannedModel, Run
from fnopt.verify.tolerance import Tolerance


def tensor_differences(
    reference: ir.Model, candidate: ir.Model, feed: Mapping[str, Any] | None, kernels: Mapping[Operator, HostKernel]
) -> list[TensorDifference]:
    """Run both models on `feed`, or on a generated input, and list the tensors in the candidate's order.

    Each model goes on from its own values, so the list shows how a difference grows or fades.
    """
    try:
        pair = Pair(reference, candidate, kernels, is_bitwise=True)
    except CompileError:  # The verdict names the cause.
        return []
    feeds = [Interface.of(pair.reference.graph).checked(feed)] if feed else (g[0] for g in sample_feeds(reference))
    with np.errstate(all="ignore"):
        accepted = next((each for each in feeds if Run(pair.reference, [each], [0]).finish().live), None)
        return [] if accepted is None else list(_differences(pair, accepted))


def _differences(pair: Pair, feed: Mapping[str, Any]) -> Iterator[TensorDifference]:
    expected, waiting = _tensors(pair.reference, feed, pair.names), dict[str, Any]()
    for name, op, actual in _tensors(pair.candidate, feed, pair.names):
        while name not in waiting and (found := next(expected, None)):
            waiting[found[0]] = found[2]
        if name in waiting:
            yield _difference(name, op, actual, waiting.pop(name))


def _tensors(model: PlannedModel, feed: Mapping[str, Any], names: frozenset[str]) -> Iterator[tuple[str, str, Any]]:
    run = Run(model, [dict(feed)], [0])
    for step in run.advance():
        for value, (array,) in zip(step.outputs, run.produced, strict=True):
            if value.name and value.name in names and array is not UNKNOWN and isinstance(step.subject, Node):
                yield value.name, step.subject.op_type, array


def _difference(name: str, op: str, actual: Any, expected: Any) -> TensorDifference:
    found = Tolerance().difference(actual, expected)
    fault = found.description if found else None
    is_numeric = all(isinstance(each, np.ndarray) and each.dtype.kind not in "OSU" for each in (actual, expected))
    if not is_numeric or actual.shape != expected.shape:
        return TensorDifference(name, op, None, None, fault)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    counts = np.isfinite(actual) & np.isfinite(expected)
    gaps, norm = np.abs(actual[counts] - expected[counts]), np.linalg.norm(expected[counts])
    relative = float(np.linalg.norm(gaps) / norm) if norm else None if gaps.any() else 0.0
    return TensorDifference(name, op, float(gaps.max(initial=0)), relative, fault)
